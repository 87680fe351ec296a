"""The problems of a fixed list of rows, and how they follow the splits that a run has recorded."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from heapq import nlargest
from itertools import count
from typing import Any, Self

from ...errors import TextEnvError
from ...records.episode import Problem, Split
from ..data.cells import BadCell, as_text
from ..data.identity import cells_of, digest, identifying_columns
from ..data.rows import Row, RowReader, place_of
from .first_splits import first_splits
from .splits import assign_splits, declared_splits, mark_of

_SAMPLED_ROWS, _SHARED_ROWS = 5000, 0.1


@dataclass(frozen=True)
class SplitRecord:
    """The splits of a data set when a run used it. It holds hashes, and none of the data."""

    columns: list[str]
    """The columns that identified a problem."""
    rows: list[tuple[str, str, Split | None]]
    """For each seed: the identity, a hash of the whole row if the identity has several, and the split."""

    def identities(self, *splits: Split | None) -> set[str]:
        return {identity for identity, _, split in self.rows if split in splits}


class ListedQuestions:
    """Problems from a fixed list of rows. A problem's seed is the index that its row had when the run began.

    A row whose split is None is not played, because the model may have been trained on it and yet the data
    holds it out.
    """

    def __init__(self, rows: Sequence[Any], reader: RowReader, levels: Sequence[str]) -> None:
        self.rows, self.reader = reader.read_all(rows), reader
        places = (place_of(row, index) for index, row in enumerate(rows))
        self._declared = declared_splits(list(map(mark_of, self.rows)), places)
        sample = self.rows[:: len(rows) // _SAMPLED_ROWS + 1]
        self._identify(identifying_columns([cells_of(reader.shown(row)) for row in sample]))
        self._number(range(len(rows)))
        self.has_first_splits = False
        self._vanished: dict[int, tuple[str, str, Split | None]] = {}
        numbered = enumerate(zip(self.rows, rows, strict=True))
        self._levels = (
            [_level(row, levels, place_of(raw, n)) for n, (row, raw) in numbered] if levels else None
        )

    def row(self, problem: Problem) -> Row:
        if (index := self._index(problem)) is None:
            raise TextEnvError(
                f"The data no longer has row {problem.seed + 1}. Has it changed since the run?"
            )
        return self.rows[index]

    def find(self, problem: Problem, opening: str | None = None) -> Problem | None:
        """Return a stored problem with the split that it has now, or None if it has none.

        An episode that was stored without an identity is recognised by its `opening`, if that is a question.
        """
        index = self._index(problem)
        if problem.identity is None and opening is not None and self.reader.shows_question:
            if index is None or self.rows[index]["question"] != opening:
                index = next((i for i, row in enumerate(self.rows) if row["question"] == opening), None)
            problem = problem if index is None else Problem(problem.split, self._seeds[index])
        if index is None or (split := self.splits[index]) is None:
            return None
        level = self._levels[index] if self._levels else None
        return Problem(split, problem.seed, level, identity=self.identities[index])

    def problems(self, split: Split, order: int, level: str | None) -> Iterator[Problem]:
        """The order does not depend on that of the rows. Held-out problems all come once before any copy."""
        indices = [index for index, row_split in enumerate(self.splits) if row_split == split]
        if not self.has_first_splits:
            indices.sort(key=lambda index: (self.identities[index], self._seeds[index]))
        indices = random.Random(order).sample(indices, len(indices))
        if split != "train" and not self.has_first_splits:
            copies: dict[str, Iterator[int]] = defaultdict(count)
            indices.sort(key=lambda index: next(copies[self.identities[index]]))
        return (problem for problem in map(self._problem, indices) if level in (None, problem.level))

    def why_empty(self, split: Split) -> str:
        """Return a sentence to follow the news that a split is empty, if there is more to say."""
        if None in self.splits:
            return (
                f" {self.splits.count(None)} rows are left out, as the model may have been trained on them."
            )
        if self._declared and split not in self._declared:
            return f" The data's `split` column marks no row as {split}."
        return ""

    def longest(self, number: int) -> list[Problem]:
        def length(index: int) -> int:
            return sum(len(str(cell)) for cell in self.reader.shown(self.rows[index]).values())

        return list(map(self._problem, nlargest(number, range(len(self.rows)), key=length)))

    def record(self) -> SplitRecord:
        lines = zip(self.identities, self._variants(), self.splits, strict=True)
        by_seed = self._vanished | dict(zip(self._seeds, lines, strict=True))
        return SplitRecord(self.columns, [by_seed[seed] for seed in range(len(by_seed))])

    def with_first_splits(self) -> Self:
        changed = copy(self)
        changed.splits, changed.has_first_splits = list(first_splits(self.reader, self.rows)), True
        return changed

    def without(self, identities: Collection[str], splits: Collection[Split]) -> Self:
        """Return these problems without those that have one of the identities and one of the splits."""
        changed, pairs = copy(self), zip(self.identities, self.splits, strict=True)
        changed.splits = [None if split in splits and name in identities else split for name, split in pairs]
        return changed

    def unseen_by(self, other: Self) -> Self:
        """Hold out only the rows that `other`, which has the same rows, holds out too."""
        pairs = zip(self.identities, other.splits, strict=True)
        return self.without(
            {name for name, split in pairs if split in ("train", None)}, ("validation", "test")
        )

    def following(self, record: SplitRecord, is_own: bool) -> Self | None:
        """Return these problems with the splits of a record, or None if it has none of them.

        If the record `is_own` of the run in hand, and not of an earlier one, the rows also get their seeds.
        """
        changed = copy(self)
        if record.columns != self.columns and any(
            cells_of(self.reader.shown(row), record.columns) for row in self.rows[:_SAMPLED_ROWS]
        ):
            with suppress(TextEnvError):  # Those columns may not tell this data's rows apart.
                changed._identify(record.columns)
        earlier: dict[str, Split | None] = {}
        for identity, _, split in record.rows:
            earlier[identity] = split if earlier.get(identity) != "train" else "train"
        if not (known := sum(identity in earlier for identity in changed.identities)):
            return None
        gone = earlier.keys() - set(changed.identities)
        # If training rows have gone from what looks like the same data, a new row may be one of them, edited.
        is_same_data = is_own or known > _SHARED_ROWS * len(self.rows)
        may_be_edited = is_same_data and any(earlier[name] == "train" for name in gone)

        def split_of(index: int) -> Split | None:
            identity, now = changed.identities[index], changed.splits[index]
            if identity not in earlier:
                return None if may_be_edited and now != "train" else now
            is_marked = self._declared is not None and self._declared[index] == now
            if earlier[identity] == "train":
                return None if is_marked and now != "train" else "train"
            return now if is_marked and not is_own and earlier[identity] else earlier[identity]

        changed.splits = list(map(split_of, range(len(self.rows))))
        changed.has_first_splits = False
        if is_own:
            changed._take_seeds(record)
        else:
            changed._vanished = dict(enumerate((r for r in record.rows if r[0] in gone), len(self.rows)))
        return changed

    def _identify(self, columns: list[str]) -> None:
        identities = [self.reader.identity(row, columns) for row in self.rows]
        self.splits: list[Split | None] = list(assign_splits(identities, self._declared))
        self.columns, self.identities = columns, identities

    def _number(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._index_of_seed = None if isinstance(seeds, range) else {s: i for i, s in enumerate(seeds)}

    def _take_seeds(self, record: SplitRecord) -> None:
        """Give each row its recorded seed: that of the same row, or else of another copy of its problem."""
        unused, seeds, variants = dict(enumerate(record.rows)), dict[int, int](), self._variants()
        for length in 2, 1:
            waiting = defaultdict(list)
            for seed, line in reversed(unused.items()):
                waiting[line[:length]].append(seed)
            for index, key in enumerate(zip(self.identities, variants, strict=True)):
                if index not in seeds and (free := waiting.get(key[:length])):
                    del unused[seeds.setdefault(index, free.pop())]
        fresh = count(len(record.rows))
        self._number([seeds[index] if index in seeds else next(fresh) for index in range(len(self.rows))])
        self._vanished = unused

    def _variants(self) -> list[str]:
        copies = Counter(self.identities)
        return [
            digest(repr(sorted(cells_of(row).items()))) if copies[identity] > 1 else ""
            for row, identity in zip(self.rows, self.identities, strict=True)
        ]

    def _index(self, problem: Problem) -> int | None:
        if self._index_of_seed is not None:
            index = self._index_of_seed.get(problem.seed)
        else:
            index = problem.seed if 0 <= problem.seed < len(self.rows) else None
        if problem.identity is None or (index is not None and self.identities[index] == problem.identity):
            return index
        with suppress(ValueError):
            return self.identities.index(problem.identity)
        return None

    def _problem(self, index: int) -> Problem:
        level, identity = self._levels[index] if self._levels else None, self.identities[index]
        return Problem(self.splits[index] or "train", self._seeds[index], level, identity=identity)


def _level(row: Row, levels: Sequence[str], place: str) -> str:
    with suppress(BadCell):
        if (level := as_text(row.get("level"))) in levels:
            return level
    raise TextEnvError(f"{place} must have a level among {', '.join(levels)}, not {row.get('level')!r:.40}.")
