"""The fast path's decoder: prefill and decoding for a batch of contexts, over one prefix tree.

Every decoder, here and in `padded_decoder.py`, returns next-token logits and hidden states. This one returns
None for the logits, so that its caller computes only those that it needs. `start` prefills the contexts, and
returns one output for each. `advance` continues from the previous outputs that `rows` selects. It appends a
chain of tokens to each, and returns one output for every appended token. On the padded path, a chain is one
token. `cached_tokens` is the size of the cache, and `known_length` is the length of a context's cached
prefix, after which a prefill in parts can go on.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import Cache

from ...records.picture import outside_pictures
from ..attention.prefix_tree import PrefixTree
from ..forward import passes
from ..forward.head import Head
from ..forward.passes import Model
from ..kernels.fused_layers import FusedLayers
from ..pictures.in_tree import shifts_after
from ..recurrence.tree_pass import States
from .fixed_passes import FixedPasses
from .tree_cache import GrowingTensor, TreeLayer

_PREFILL_TOKENS = 512  # This limit per forward pass bounds the activations and the attention mask.
_GPU_PREFILL_FACTOR = 8  # A GPU computes fewer tokens faster than Python launches their kernels.


def prefill_tokens(model: Model) -> int:
    """Return how many tokens one forward pass of a prefill takes."""
    return _PREFILL_TOKENS * (_GPU_PREFILL_FACTOR if model.device.type == "cuda" else 1)


class TreeDecoder:
    """All rows share one KV cache, keyed by token prefix, which outlasts a turn."""

    def __init__(self, head: Head, budget: int) -> None:
        self._model, self.head = head.model, head
        self._budget = budget
        self._tree = PrefixTree()
        self._cache = Cache(layer_class_to_replicate=TreeLayer)
        self._hidden = GrowingTensor()
        self._tips: list[int] = []  # Each output of the last call belongs to one of these nodes.
        self._fixed: FixedPasses | None = None
        self.fused: FusedLayers | None = None
        """If it is set before the first `run_ahead`, those passes use it."""

    @property
    def cached_tokens(self) -> int:
        return len(self._tree)

    def known_length(self, context: list[int]) -> int:
        return len(self._tree.find(context))

    def start(
        self, contexts: list[list[int]], room: int, keep_cached: Sequence[list[int]] = ()
    ) -> tuple[None, Tensor]:
        """Prefill the tokens of `contexts` that are not cached.

        `room` is how many tokens `advance` may add over all rows. The cached tokens of `keep_cached` are
        evicted only if the budget requires it.
        """
        cached = len(self._tree)
        paths = self._tree.insert_all(contexts)
        needed = set().union(*paths)
        # A decoded token attends over the whole cache, so finished rows cost time as well as memory.
        over_budget = len(self._tree) + room > self._budget
        if not over_budget and len(self._tree) > 2 * len(needed):
            needed = needed.union(*map(self._tree.find, keep_cached))
        unneeded = len(self._tree) - len(needed)
        if unneeded and (unneeded > len(needed) or over_budget):
            cached = self._keep(sorted(needed), cached)
            paths = self._tree.insert_all(contexts)
        self._tips = [path[-1] for path in paths]
        return self._compute(cached)

    def advance(self, rows: Sequence[int], chains: Sequence[list[int]]) -> tuple[None, Tensor]:
        cached, pairs = len(self._tree), zip(rows, chains, strict=True)
        self._tips = [node for row, chain in pairs for node in self._tree.insert(chain, self._tips[row])]
        return self._compute(cached)

    def run_ahead(
        self,
        rows: Sequence[int],
        tokens: list[int],
        steps: int,
        choose: Callable[[int, Tensor, Tensor], Tensor],
    ) -> list[list[int]]:
        """Feed each row its token, and then the tokens that `choose(step, logits, hidden)` returns.

        Return each row's `steps` chosen tokens, which reach the host only after the last pass. The outputs
        are numbered step by step, and within a step row by row.
        """
        tree, tips = self._tree, [self._tips[row] for row in rows]
        fixed = self._begin_fixed_passes(tips, steps)
        self._tips = list(map(tree.append, tips, tokens))
        chosen = [torch.tensor(tokens, device=self._model.device)]
        for step in range(steps):
            self._hidden.append(hidden := fixed.feed(chosen[-1]))
            chosen.append(choose(step, self.head(hidden), hidden))
        by_step = torch.stack(chosen[1:]).tolist()
        for fed in by_step[:-1]:
            self._tips += list(map(tree.append, self._tips[-len(rows) :], fed))
        return list(map(list, zip(*by_step, strict=True)))

    def _keep(self, nodes: list[int], cached: int) -> int:
        """Keep only these nodes, which are in order. Return how many of them were among the `cached`."""
        retained = [node for node in nodes if node < cached]
        self._hidden.keep(retained)
        for layer in self._layers:
            layer.keep(retained)
        self._tree = self._tree.subtree(nodes)
        return len(retained)

    def _begin_fixed_passes(self, tips: list[int], steps: int) -> FixedPasses:
        paths = self._tree.paths(tips)
        shape = len(paths), max(map(len, paths)) + steps
        for layer in self._layers:
            layer.extend(len(paths) * steps)
        all_layers = cast(list[TreeLayer], self._cache.layers)
        if self._fixed is None or not self._fixed.fits(all_layers, *shape):
            self._fixed = FixedPasses(self._model, all_layers, *shape, self.fused)
        self._fixed.begin(paths, shifts_after(self._model, self._tree, tips), len(self._tree), steps)
        return self._fixed

    @property
    def _layers(self) -> list[TreeLayer]:
        """The layers that have keys and values."""
        return [layer for layer in cast(list[TreeLayer], self._cache.layers) if layer.is_initialized]

    @property
    def slot_bytes(self) -> int:
        """The cache's size in bytes per token. It is defined only when the cache is not empty."""
        stores = (kv for layer in self._layers for kv in (layer.keys, layer.values))
        return sum(t.nbytes for t in (self._hidden.tensor, *stores) if t is not None) // len(self._tree)

    def _compute(self, cached: int) -> tuple[None, Tensor]:
        stop = cached
        while (start := stop) < len(self._tree):
            stop = outside_pictures(
                self._tree.tokens, min(start + prefill_tokens(self._model), len(self._tree))
            )
            states = self._states_for(start, stop)
            hidden = passes.tree_states(self._model, self._tree, start, stop, self._cache, states=states)
            self._hidden.append(hidden)
        return None, self._hidden.tensor[self._tips]

    def _states_for(self, start: int, stop: int) -> States | None:
        """Return the recurrent states of a pass over these nodes, if the model has any."""
        return None
