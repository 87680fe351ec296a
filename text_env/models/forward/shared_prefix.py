"""The prompt that all contexts of a minibatch share, computed once however many packs the minibatch takes.

The packs attend to detached keys and values of the prompt, whose gradients add up. One last backward pass
carries that sum through the prompt's own computation, so the gradient is that of a single large pack.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention.grouping import group
from ..attention.interface import Layer
from ..attention.prefix_tree import PrefixTree, common_prefix_length
from ..attention.selection import TreeAttention
from . import passes
from .passes import Model

_MIN_SHARE_OF_PACK = 1 / 8  # A shorter prefix does not repay a pass of its own.
_MIN_ROOM_IN_PACK = 1 / 4  # After a long prefix, packs still get this share, because tiny passes are slow.
_MAX_MASK_ENTRIES = 2**26  # A context that is trained alone needs no mask, however long it is.


def plan_packs(sequences: Sequence[list[int]], limit: int, pack_tokens: int) -> tuple[int, list[list[int]]]:
    """Return the length of the prefix to compute apart, which is at most `limit`, and each pack's indices."""
    packs = group(sequences, pack_tokens, as_tree=True)
    if len(packs) < 2 or max(map(len, sequences)) ** 2 > _MAX_MASK_ENTRIES:
        return 0, packs
    length = min(limit, common_prefix_length(min(sequences), max(sequences)))
    if length < max(1, _MIN_SHARE_OF_PACK * pack_tokens):
        return 0, packs
    budget = max(pack_tokens, length + int(_MIN_ROOM_IN_PACK * pack_tokens))
    return length, group(sequences, budget, as_tree=True)


class SharedPrefix:
    """Runs the model on the prefix, and keeps each layer's keys and values, or its recurrent state."""

    def __init__(self, model: Model, tokens: list[int]) -> None:
        self.model, self.length = model, len(tokens)
        tree = PrefixTree()
        tree.insert(tokens)
        self._attention = TreeAttention(tree, 0, len(tree), model)
        self._computed: dict[Any, tuple[Tensor, ...]] = {}
        self.ends: Sequence[int] = [len(tree) - 1]
        passes.tree_states(model, tree, 0, len(tree), tree_attention=self, states=self)
        self.ends = []
        self._detached = {
            module: [states.detach().requires_grad_(states.requires_grad) for states in pair]
            for module, pair in self._computed.items()
        }

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        # Gradient checkpointing calls each layer again during the backward pass.
        self._computed.setdefault(layer.module, (key_GSD, value_GSD))
        return self._attention(layer, query_HTD, key_GSD, value_GSD)

    def write(self, key: Hashable, states: Tensor) -> None:
        self._computed.setdefault(key, (states,))

    def read(self, key: Hashable) -> Tensor:
        return self._detached[key][0]

    def states_after(self, tree: PrefixTree) -> Tensor:
        """Return the hidden states of the later nodes of a tree whose first nodes are the prefix."""
        attention = _AfterPrefix(TreeAttention(tree, self.length, len(tree), self.model), self._detached)
        return passes.tree_states(
            self.model, tree, self.length, len(tree), tree_attention=attention, states=self
        )

    def backward(self) -> None:
        """Pass on the gradients that the packs have left in the keys and values. Call it once, last."""
        pairs = [
            (computed, detached.grad)
            for module, pair in self._computed.items()
            for computed, detached in zip(pair, self._detached[module], strict=True)
            if detached.grad is not None
        ]
        if pairs:
            torch.autograd.backward([states for states, _ in pairs], [grad for _, grad in pairs])
        self._computed = {}  # The last layer's graph refers to this object, and would otherwise stay alive.


class _AfterPrefix:
    def __init__(self, attention: TreeAttention, prefix: dict[Any, list[Tensor]]) -> None:
        self.model, self._attention, self._prefix = attention.model, attention, prefix

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        # Joined token by token, they already have the layout that gathering needs.
        key_GSD, value_GSD = (
            torch.cat([earlier.transpose(0, 1), states.transpose(0, 1)]).transpose(0, 1)
            for earlier, states in zip(self._prefix[layer.module], (key_GSD, value_GSD), strict=True)
        )
        return self._attention(layer, query_HTD, key_GSD, value_GSD)
