"""Numbers in the viewers' sentences."""

from collections.abc import Iterable
from itertools import groupby


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 step` and `1,200 steps`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as in `1 to 3, 5`."""
    groups = groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
