"""Which sequences go through the model together. No tensors here."""

from collections.abc import Sequence

from .prefix_tree import PrefixTree


def group(sequences: Sequence[list[int]], budget: int, as_tree: bool, growth: int = 0) -> list[list[int]]:
    """Split the indices of `sequences` into groups of at most `budget` tokens; a longer one goes alone.

    A tree costs its distinct tokens, and a padded batch its rectangle. Each sequence may yet grow by
    `growth` tokens. Sorting puts shared prefixes side by side in the one, and like lengths in the other.
    """
    order = sorted(range(len(sequences)), key=lambda i: sequences[i] if as_tree else [len(sequences[i])])
    groups: list[list[int]] = []
    tree = PrefixTree()
    for index in order:
        sequence = sequences[index]
        rows = len(groups[-1]) + 1 if groups else 1
        tokens = len(tree) + len(sequence) - len(tree.find(sequence)) if as_tree else rows * len(sequence)
        if not groups or tokens + rows * growth > budget:
            groups.append([])
            tree = PrefixTree()
        groups[-1].append(index)
        if as_tree:
            tree.insert(sequence)
    return groups
