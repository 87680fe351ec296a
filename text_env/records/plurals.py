"""Counts in sentences."""


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 step` and `1,200 steps`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
