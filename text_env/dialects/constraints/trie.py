"""A closed list of token sequences as a constraint. Each has one spelling, and so one probability."""

from collections.abc import Iterable, Sequence


class Trie:
    """The sequences must not be prefixes of one another."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self.root: dict[int, dict] = {}  # type: ignore[type-arg]
        self.longest = 0
        for sequence in sequences:
            node, self.longest = self.root, max(self.longest, len(sequence))
            for token in sequence:
                node = node.setdefault(token, {})

    def matcher(self) -> "TrieMatcher":
        return TrieMatcher(self)


class TrieMatcher:
    def __init__(self, trie: Trie) -> None:
        self._node = trie.root

    @property
    def allowed(self) -> tuple[int, ...]:
        return tuple(sorted(self._node))

    def advance(self, token: int) -> bool:
        self._node = self._node[token]
        return not self._node
