"""The fast path's decoder for a model with recurrent layers. `tree_decoder.py` describes its methods.

A recurrent state is as large as the keys and values of about a thousand tokens, so only a few nodes keep
one: the end of each context, and the end of a prefix that several contexts share. A context continues from
its last such node. Any tokens after that become new nodes, even if the tree has them already.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..attention.prefix_tree import ROOT, common_prefix_length
from ..forward.head import Head
from ..recurrence.chains import earlier_nodes
from .fixed_passes import FixedPasses
from .fixed_recurrence import FixedRecurrence
from .state_cache import PassStates, StateCache
from .tree_decoder import TreeDecoder

_MIN_SHARED_TOKENS = 32  # A shared prefix keeps a state of its own if that saves at least this many tokens.


class HybridDecoder(TreeDecoder):
    def __init__(self, head: Head, budget: int) -> None:
        super().__init__(head, budget)
        self._states = StateCache(self._model.device)
        self._ends = Counter[int]()  # For each node, how many contexts end there.
        self._shared: set[int] = set()
        # For each output, these are the ends that its row lets go if it goes on.
        self._held: list[tuple[int, ...]] = []
        self._last_slots: list[int] = []  # The slots that the last of the fixed passes writes.

    def known_length(self, context: list[int]) -> int:
        return max(len(tokens) for tokens in self._contexts().values() if _begins(context, tokens))

    def start(
        self, contexts: list[list[int]], room: int, keep_cached: Sequence[list[int]] = ()
    ) -> tuple[None, Tensor]:
        known = self._contexts()
        prefixes = [
            [n for n, tokens in known.items() if _begins(c, tokens)] for c in [*contexts, *keep_cached]
        ]
        bases = [max(nodes, key=lambda node: len(known[node])) for nodes in prefixes]
        self._shared &= {node for nodes in prefixes for node in nodes}
        self._ends = Counter(bases[len(contexts) :])
        self._tree.forget_children()
        cached, self._tips = len(self._tree), []
        neighbours = sorted([*contexts, *known.values()])
        for context, base in zip(contexts, bases, strict=False):
            path = [base, *self._tree.insert(context[(skipped := len(known[base])) :], base)]
            self._tips.append(path[-1])
            lengths = (length - skipped for length in _shared_lengths(context, neighbours))
            self._shared.update(path[length] for length in lengths if length >= _MIN_SHARED_TOKENS)
        self._ends.update(self._tips)
        cached = self._evict(cached, room)
        self._held = [(tip,) for tip in self._tips]
        return self._compute(cached)

    def advance(self, rows: Sequence[int], chains: Sequence[list[int]]) -> tuple[None, Tensor]:
        tree, cached, tips, held = self._tree, len(self._tree), self._tips, self._held
        self._tips, self._held = [], []
        tree.forget_children()
        for row, chain in zip(rows, chains, strict=True):
            base, repeated = tips[row], list[int]()
            while base not in self._states.slots:  # The row went on from the middle of the last call.
                repeated.insert(0, tree.tokens[base])
                base = tree.parents[base]
            self._tips += tree.insert(repeated + chain, base)[len(repeated) :]
            self._held += [(self._tips[-1],)] * len(chain)
            self._ends.subtract(held[row])
            self._ends[self._tips[-1]] += 1
        self._ends = +self._ends
        return self._compute(cached)

    def run_ahead(
        self,
        rows: Sequence[int],
        tokens: list[int],
        steps: int,
        choose: Callable[[int, Tensor, Tensor], Tensor],
    ) -> list[list[int]]:
        firsts = [self._tips[row] for row in rows]
        self._ends = self._ends + Counter(firsts) - Counter(node for row in rows for node in self._held[row])
        chosen = super().run_ahead(rows, tokens, steps, choose)
        lasts = self._tips[-len(rows) :]
        self._states.slots.update(zip(lasts, self._last_slots, strict=False))
        self._ends.update(lasts)
        self._held = [pair for _ in range(steps) for pair in zip(firsts, lasts, strict=True)]
        return chosen

    def _begin_fixed_passes(self, tips: list[int], steps: int) -> FixedPasses:
        states = self._states
        states.keep({*self._ends, *self._shared})
        free = states.free_slots(2 * len(tips) + 2)
        if self._fixed and self._fixed.recurrence and self._fixed.recurrence.capacity != states.capacity:
            self._fixed = None  # The states have moved.
        fixed = super()._begin_fixed_passes(tips, steps)
        if fixed.recurrence is None:
            fixed.recurrence = FixedRecurrence(states, fixed.rows, self._model.device, self.fused is not None)
        fixed.recurrence.begin([states.slots[tip] for tip in tips], free)
        self._last_slots = free[(steps - 1) % 2 :: 2]
        return fixed

    def _contexts(self) -> dict[int, list[int]]:
        """Return the tokens up to each node that has a state."""
        nodes, tokens = [ROOT, *self._states.slots], np.array(self._tree.tokens, dtype=np.intp)
        return {
            node: tokens[path].tolist() for node, path in zip(nodes, self._tree.paths(nodes), strict=True)
        }

    def _evict(self, cached: int, room: int) -> int:
        """Drop the nodes that no context needs, if they are many. Return how many cached ones remain."""
        needed = self._ancestors([*self._ends])
        if len(needed) + room > self._budget:  # The contexts that wait for their tools must go too.
            self._ends, needed = Counter(self._tips), self._ancestors(self._tips)
        unneeded = len(self._tree) - len(needed)
        if not unneeded or (unneeded <= len(needed) and len(self._tree) + room <= self._budget):
            return cached
        numbers, cached = {node: number for number, node in enumerate(needed)}, self._keep(needed, cached)
        self._tips = [numbers[node] for node in self._tips]
        self._ends = Counter({numbers[node]: n for node, n in self._ends.items() if node in numbers})
        self._shared = {numbers[node] for node in self._shared if node in numbers}
        self._states.slots = {
            numbers[node]: slot for node, slot in self._states.slots.items() if node in numbers
        }
        return cached

    def _ancestors(self, nodes: Sequence[int]) -> list[int]:
        ancestors: list[int] = np.unique(np.concatenate(self._tree.paths(nodes))).tolist()
        return ancestors

    def _states_for(self, start: int, stop: int) -> PassStates:
        parents = self._tree.parents
        kept = {*self._ends, *self._shared, *parents[stop:]}
        ends = sorted(node for node in kept if start <= node < stop)
        return self._states.for_pass(earlier_nodes(parents, start, stop), ends, kept)


def _begins(context: list[int], prefix: list[int]) -> bool:
    return context[len(prefix) - 1 : len(prefix)] == prefix[-1:] and context[: len(prefix)] == prefix


def _shared_lengths(context: list[int], ordered: list[list[int]]) -> list[int]:
    """Return what a context shares with its two neighbours in a sorted list that holds it."""
    place = bisect_left(ordered, context)
    neighbours = [*ordered[max(place - 1, 0) : place], *ordered[place + 1 : place + 2]]
    return [common_prefix_length(context, other) for other in neighbours]
