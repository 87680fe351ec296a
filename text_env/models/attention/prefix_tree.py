"""A prefix tree of token sequences, which lets the model compute each shared prefix only once."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

ROOT = -1


class PrefixTree:
    """A tree in which each node is one token after a given prefix.

    Nodes are numbered in the order of insertion, so a parent always comes before its children.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        # This holds the sequences of the last `insert_all` call, sorted, each with its nodes.
        self._recent: list[tuple[list[int], list[int]]] = [([], [])]
        self._recent_rows: dict[int, NDArray[np.bool_]] = {}
        self._recent_paths: dict[int, NDArray[np.intp]] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """Return the node for `token` after `parent`, and add it if it is new."""
        node = self._children.get((parent, token))
        return self.append(parent, token) if node is None else node

    def append(self, parent: int, token: int) -> int:
        """Like `child`, but the tree always grows. If the node exists, the new one is an unused duplicate."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        return self._children.setdefault((parent, token), len(self.tokens) - 1)

    def forget_children(self) -> None:
        """From now on, an insertion shares only the nodes that are added after this call."""
        self._children.clear()

    def insert(self, sequence: Sequence[int], node: int = ROOT) -> list[int]:
        """Insert `sequence` after `node`, and return the node of each token."""
        return [node := self.child(node, token) for token in sequence]

    def find(self, sequence: Sequence[int]) -> list[int]:
        """Return the nodes of the longest prefix of `sequence` that is in the tree."""
        path: list[int] = []
        for token in sequence:
            if (node := self._children.get((path[-1] if path else ROOT, token))) is None:
                break
            path.append(node)
        return path

    def insert_all(self, sequences: Sequence[list[int]]) -> list[list[int]]:
        """Insert the sequences, and return the nodes of each.

        Contexts grow turn by turn, so prefixes from the previous call are reused and not walked again.
        """
        paths = []
        for sequence in sequences:
            neighbour, path = self._recent[bisect_right(self._recent, sequence, key=itemgetter(0)) - 1]
            path = path[: common_prefix_length(neighbour, sequence)]
            paths.append(path + self.insert(sequence[len(path) :], path[-1] if path else ROOT))
        self._recent = sorted([([], []), *zip(sequences, paths, strict=True)])
        return paths

    def subtree(self, nodes: Sequence[int]) -> "PrefixTree":
        """Return a tree of `nodes`, renumbered in that order. A node's parent must come before it."""
        tree, renumbered = PrefixTree(), {ROOT: ROOT}
        for number, node in enumerate(nodes):
            tree.append(renumbered[self.parents[node]], self.tokens[node])
            renumbered[node] = number
        return tree

    def paths(self, nodes: Sequence[int]) -> list[NDArray[np.intp]]:
        """Return the path from the root to each node. Paths of the previous call are not walked again."""
        known, paths = {ROOT: np.empty(0, dtype=np.intp)} | self._recent_paths, []
        for node in nodes:
            walked = []
            while node not in known:
                walked.append(node)
                node = self.parents[node]
            paths.append(path := np.concatenate([known[node], np.array(walked[::-1], dtype=np.intp)]))
            # Later nodes may branch off this path anywhere, so some of its prefixes are noted too.
            known.update((int(path[end - 1]), path[:end]) for end in range(len(path), len(known[node]), -64))
        self._recent_paths = dict(zip(nodes, paths, strict=True))
        return paths

    def visibility(self, start: int, stop: int, ahead: Sequence[tuple[int, int]] = ()) -> NDArray[np.bool_]:
        """Return the attention mask of nodes `start` to `stop`. Each attends to itself and its ancestors.

        `ahead` has the nodes that also attend to the next few, with their number.
        """
        rows = np.zeros((stop - start, stop), dtype=np.bool_)
        # A node's row is its parent's row plus the node itself. The rows of the previous call are cached,
        # because decoding extends exactly those nodes.
        known_rows = self._recent_rows
        for node, row in enumerate(rows, start):
            row[node] = True
            ancestor = self.parents[node]
            while ancestor != ROOT and ancestor not in known_rows:
                row[ancestor] = True
                ancestor = self.parents[ancestor]
            if ancestor != ROOT:
                row[: ancestor + 1] = known_rows[ancestor][: ancestor + 1]
            known_rows[node] = row
        self._recent_rows = dict(enumerate(rows, start))
        rows = rows.copy() if ahead else rows
        for node, count in ahead:
            rows[node - start, node : node + count + 1] = True
        return rows


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return the length of the common prefix of two token sequences."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
