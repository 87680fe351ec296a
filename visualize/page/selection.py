"""Chooses the episodes that fit in a report, and accounts for those that do not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest
from typing import TypeVar

from text_env import Entry, Run, printable
from text_env.formatting import format_ranges

from .. import listing
from ..curves import MetricLines
from ..listing import EVALUATIONS

Item = TypeVar("Item")
_FIRST_HELD_OUT_PROBLEMS = 20
_CACHED_FILES = 256


@dataclass(frozen=True)
class Coverage:
    """How many episodes of one step or evaluation a report contains."""

    label: str
    title: str
    kind: str
    """`step`, `validation`, or the name of an evaluation."""
    kept: int
    played: int


class Selection:
    """Ranks a run's episodes by how much a reader needs them."""

    def __init__(self, run: Run, lines: MetricLines) -> None:
        self._labels, self._entries = run.labels, lru_cache(_CACHED_FILES)(run.entries)
        self.names = list(self._labels)
        self._played = {str(line["step"]): int(line.get("episodes") or 0) for line in lines}
        reader = listing.Reader(run)
        self.pairs = {baseline: reader.pairs(baseline) for baseline in ("before", "warm")}

    def by_priority(self) -> Iterator[Entry]:
        """Yield every episode, some of them twice. Files are opened only as far as the caller reads.

        First come, in turns, the held-out problems whose score changed most, and the worst and the best
        episode of each validation and each step. The other held-out episodes follow, and then the rest.
        """
        steps = _spread(listing.training_files(self.names))
        others = _spread(sorted(set(self.names) - {*steps, *EVALUATIONS}))
        problems = self._held_out_problems()
        extremes = ((self._extremes_first(name)[:2] for name in names) for names in (others, steps))
        for group in zip_longest(problems[:_FIRST_HELD_OUT_PROBLEMS], *extremes, fillvalue=[]):
            yield from chain.from_iterable(group)
        yield from chain.from_iterable(problems)
        for name in chain((name for name in EVALUATIONS if name in self.names), steps, others):
            yield from self._extremes_first(name)

    def coverage(self, kept: Sequence[Entry]) -> list[Coverage]:
        """Count the episodes of each step and evaluation. A step may have played more than the run stored."""
        counts = Counter(entry.name for entry in kept)
        return [
            Coverage(
                printable(label),
                listing.scope([name]),
                name.partition("-")[0],
                counts[name],
                max(counts[name], self._played.get(label) or len(self._entries(name))),
            )
            for name, label in self._labels.items()
        ]

    def _extremes_first(self, name: str) -> list[Entry]:
        entries = sorted(self._entries(name), key=listing.ORDERS["worst first"])
        scored = [entry for entry in entries if entry.score is not None]
        return _from_both_ends(scored) + entries[len(scored) :]

    def _held_out_problems(self) -> list[list[Entry]]:
        """Return each problem's episodes, starting from the largest loss and the largest gain."""
        by_number = [{e.number: e for e in self._entries(name)} for name in EVALUATIONS if name in self.names]
        scored = ([pair for pair in pairs if listing.gain(pair) is not None] for pairs in self.pairs.values())
        rankings = (_from_both_ends(listing.by_gain(pairs, worst_first=True)) for pairs in scored)
        numbers = dict.fromkeys(pair[0].number for pairs in zip_longest(*rankings) for pair in pairs if pair)
        return [[entries[number] for entries in by_number if number in entries] for number in numbers]


def gaps(coverage: Sequence[Coverage]) -> list[str]:
    """Name the steps and evaluations that a report lacks, or has only in part."""
    missing = [file for file in coverage if 0 == file.kept < file.played]
    partial = [file for file in coverage if 0 < file.kept < file.played]
    return [
        f"{word}: {_named(files)}." for word, files in (("Missing", missing), ("Partial", partial)) if files
    ]


def _named(files: Sequence[Coverage]) -> str:
    steps = {file: step for file in files if (step := file.label.removeprefix("val-")).isdecimal()}
    parts = [file.title for file in files if file not in steps]
    for kind, prefix in ("validation", "the validation at "), ("step", ""):
        if numbers := [int(step) for file, step in steps.items() if file.kind == kind]:
            parts.append(f"{prefix}step{'s' * (len(numbers) > 1)} {format_ranges(numbers)}")
    return "; ".join(parts)


def _spread(names: Sequence[str]) -> list[str]:
    """Start from the last name, and go on in bit-reversed order, so that any prefix covers the run evenly."""
    return [names[-1 - index] for index in sorted(range(len(names)), key=lambda i: f"{i:032b}"[::-1])]


def _from_both_ends(items: Sequence[Item]) -> list[Item]:
    """Return the first item, the last, the second, the second last, and so on."""
    return [items[-1 - index // 2 if index % 2 else index // 2] for index in range(len(items))]
