"""Packs sequences into forward passes, and splits a pass into attention blocks. It uses no tensors."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from .prefix_tree import common_prefix_length

_GATHER_COST = 40  # Copying a key and its value costs about as much as this many queries attending to it.


def group(sequences: Sequence[list[int]], budget: int, as_tree: bool, growth: int = 0) -> list[list[int]]:
    """Split the indices of `sequences` into groups of at most `budget` tokens.

    A sequence that exceeds the budget gets a group to itself. A prefix tree costs its number of nodes, and a
    padded batch costs its rows times its longest row. Each sequence may still grow by `growth` tokens. The
    sequences are sorted by their tokens for a tree, so that shared prefixes are adjacent, and by length for a
    padded batch.
    """
    order = sorted(range(len(sequences)), key=lambda i: sequences[i] if as_tree else [len(sequences[i])])
    groups: list[list[int]] = []
    tokens = 0
    for index in order:
        sequence = sequences[index]
        rows = len(groups[-1]) + 1 if groups else 1
        if as_tree and groups:
            tokens += len(sequence) - common_prefix_length(sequences[groups[-1][-1]], sequence)
        else:
            tokens = rows * len(sequence)
        if not groups or tokens + rows * growth > budget:
            groups.append([])
            tokens = len(sequence)
        groups[-1].append(index)
    return groups


def how_many_fit(sequences: Sequence[list[int]], budget: int, growth: int) -> int:
    """Return how many of the leading sequences fit in one prefix tree within `budget`, but at least one."""
    if sum(map(len, sequences)) + growth * len(sequences) <= budget:
        return len(sequences)
    counts = range(1, len(sequences) + 1)
    return bisect_left(
        counts, True, key=lambda count: len(group(sequences[:count], budget, True, growth)) > 1
    )


def how_many_rows_fit(contexts: Sequence[list[int]], budget: int, growth: int) -> int:
    """Return how many of the leading contexts fit in one padded batch within `budget`, but at least one."""
    longest = accumulate(map(len, contexts), max)
    return max(1, sum(rows * (length + growth) <= budget for rows, length in enumerate(longest, start=1)))


def blocks(visible: NDArray[np.bool_], call_cost: int) -> tuple[list[tuple[slice, NDArray[np.intp]]], int]:
    """Split a tree's attention mask into blocks of consecutive rows, each with the keys that its rows see.

    Return the blocks and their cost. Costs are counted in query-key pairs, and each block adds `call_cost`.
    The list is empty if it is cheapest to run one block over all the keys, which needs no gathering.
    """
    queries, key_count = visible.shape
    whole_cost = call_cost + queries * key_count
    if queries <= _GATHER_COST:
        return [], whole_cost

    def cost(first: int, last: int, keys: NDArray[np.bool_]) -> int:
        return call_cost + int(np.count_nonzero(keys)) * (last - first + _GATHER_COST)

    # A branch begins at a token that does not attend to the token before it. The last token of a branch
    # attends to every key that the branch needs.
    branches = np.flatnonzero(~visible.diagonal(key_count - queries - 1)[-(queries - 1) :]) + 1
    runs: list[tuple[int, int, NDArray[np.bool_]]] = []
    for first, last in pairwise([0, *branches.tolist(), queries]):
        run = first, last, visible[last - 1]
        if runs and (
            cost(*(merged := (runs[-1][0], last, runs[-1][2] | run[2]))) <= cost(*runs[-1]) + cost(*run)
        ):
            runs[-1] = merged
        else:
            runs.append(run)
    if whole_cost <= (blocks_cost := sum(cost(*run) for run in runs)):
        return [], whole_cost
    return [(slice(first, last), np.flatnonzero(keys)) for first, last, keys in runs], blocks_cost
