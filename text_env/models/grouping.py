"""Which sequences go through the model together, and which tokens through attention. No tensors here."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .prefix_tree import shared_length

_GATHERING = 40  # to copy a key and its value costs about as much as so many queries that attend to it


def group(sequences: Sequence[list[int]], budget: int, as_tree: bool, growth: int = 0) -> list[list[int]]:
    """Split the indices of `sequences` into groups of at most `budget` tokens; a longer one goes alone.

    A tree costs its distinct tokens, and a padded batch its rectangle. Each sequence may yet grow by
    `growth` tokens. Sorting puts shared prefixes side by side in the one, and like lengths in the other.
    """
    order = sorted(range(len(sequences)), key=lambda i: sequences[i] if as_tree else [len(sequences[i])])
    groups: list[list[int]] = []
    tokens = 0
    for index in order:
        sequence = sequences[index]
        rows = len(groups[-1]) + 1 if groups else 1
        if as_tree and groups:
            tokens += len(sequence) - shared_length(sequences[groups[-1][-1]], sequence)
        else:
            tokens = rows * len(sequence)
        if not groups or tokens + rows * growth > budget:
            groups.append([])
            tokens = len(sequence)
        groups[-1].append(index)
    return groups


def how_many_fit(sequences: Sequence[list[int]], budget: int, growth: int) -> int:
    """How many of the first sequences make one tree within the budget; at least one."""
    if sum(map(len, sequences)) + growth * len(sequences) <= budget:
        return len(sequences)
    counts = range(1, len(sequences) + 1)
    return bisect_left(
        counts, True, key=lambda count: len(group(sequences[:count], budget, True, growth)) > 1
    )


def blocks(seen: NDArray[np.bool_], call: int) -> list[tuple[slice, NDArray[np.intp]]]:
    """Split the rows of a tree's visibility into runs, each with the keys that any of its rows sees.

    Costs are in pairs of a query and a key, and a block costs `call` more. Where one block over all the
    keys is cheapest, as it gathers nothing, the list is empty.
    """
    queries, size = seen.shape
    if queries <= _GATHERING:
        return []

    def cost(first: int, last: int, keys: NDArray[np.bool_]) -> int:
        return call + int(np.count_nonzero(keys)) * (last - first + _GATHERING)

    # A branch begins at a token that does not see the one before it. Its last token sees all that it does.
    branches = np.flatnonzero(~seen.diagonal(size - queries - 1)[-(queries - 1) :]) + 1
    runs: list[tuple[int, int, NDArray[np.bool_]]] = []
    for first, last in pairwise([0, *branches.tolist(), queries]):
        run = first, last, seen[last - 1]
        if runs and cost(*(both := (runs[-1][0], last, runs[-1][2] | run[2]))) <= cost(*runs[-1]) + cost(
            *run
        ):
            runs[-1] = both
        else:
            runs.append(run)
    if call + queries * size <= sum(cost(*run) for run in runs):
        return []
    return [(slice(first, last), np.flatnonzero(keys)) for first, last, keys in runs]
