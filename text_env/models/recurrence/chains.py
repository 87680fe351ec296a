"""Cuts the nodes of one pass into chains, along which a recurrent layer can run. It uses no tensors."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..attention.prefix_tree import ROOT

CHUNK = 64
"""Recurrences compute this many tokens at once, so padding up to it costs little."""


@dataclass(frozen=True)
class Chain:
    """Nodes that follow each other without a fork. They begin from the state after `parent`."""

    parent: int
    nodes: list[int]


def batches_of_chains(
    parents: Sequence[int], start: int, stop: int, ends: Collection[int]
) -> list[list[Chain]]:
    """Return batches that need only the states of earlier batches. Each node in `ends` ends a chain."""
    children = Counter(parents[start:stop])
    batches = defaultdict[tuple[int, int], list[Chain]](list)
    chains: dict[int, tuple[int, Chain]] = {}  # Each chain is here under its last node, with its depth.
    for node in range(start, stop):
        parent = parents[node]
        if parent >= start and children[parent] == 1 and parent not in ends:
            chains[node] = chains.pop(parent)
            chains[node][1].nodes.append(node)
        else:
            chains[node] = chains[parent][0] + 1 if parent >= start else 0, Chain(parent, [node])
    for depth, chain in chains.values():
        # A batch is padded to its longest chain, so only chains of similar length share one.
        batches[depth, ((len(chain.nodes) - 1) // CHUNK).bit_length()].append(chain)
    return [batches[key] for key in sorted(batches)]


def earlier_nodes(parents: Sequence[int], start: int, stop: int) -> list[int]:
    """Return the nodes before `start` whose states the nodes `start` to `stop` continue."""
    return [parent for parent in dict.fromkeys(parents[start:stop]) if ROOT < parent < start]
