"""The problems that come from seeds: rows that a function generates, and a simulation's own problems."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, cycle
from typing import Self

from ...config.seeds import keyed_seed
from ...errors import TextEnvError, users_code
from ...records.episode import Problem, Split
from ..data.identity import Identify, cells_of, digest, identifying_columns, text_of
from ..data.rows import Row, RowReader
from .first_splits import first_key, first_split
from .splits import assign_splits, hashed_split, mark_of, named_split

# All seeds fit in 31 bits, so every library accepts them.
SEED_RANGES: dict[Split, range] = {
    "test": range(10**6),
    "validation": range(10**6, 2 * 10**6),
    "train": range(2 * 10**6, 2**31),
}
# A function counts as exhausted after this many draws in a row without a problem for the split.
_MAX_UNUSABLE_DRAWS = 2000
_SAMPLED_ROWS, _SAMPLED_SEEDS = 32, 200


class GeneratedQuestions:
    """Problems from a function that maps a seed to a row.

    The split depends on the row and not on the seed, because two seeds may give the same problem.
    """

    def __init__(self, generate: Callable[..., Row], reader: RowReader, levels: Sequence[str]) -> None:
        self._generate, self.reader, self._levels = generate, reader, levels
        self.has_first_splits = False
        self._other: Self | None = None
        self._skipped: dict[Split, set[str]] = {}

    @cached_property
    def columns(self) -> list[str]:
        pairs = zip(range(_SAMPLED_ROWS), cycle(self._levels or [None]))
        rows = (self.row(Problem("train", keyed_seed(seed) % 2**31, level)) for seed, level in pairs)
        return identifying_columns([cells_of(self.reader.shown(row)) for row in rows])

    def row(self, problem: Problem) -> Row:
        with users_code(place := f"data({problem.seed})"):
            return self.reader.read(self._generate(problem.seed, **problem.extras), place)

    def find(self, problem: Problem, opening: str | None = None) -> Problem | None:
        """Return a stored problem with the split that it has now, or None if its seed gives another."""
        identity = self.reader.identity(row := self.row(problem), self.columns)
        if problem.identity not in (None, identity):
            return None
        return replace(problem, split=self._key_and_split(row)[1], identity=identity)

    def problems(self, split: Split, order: int, level: str | None) -> Iterator[Problem]:
        seen: set[int] = set()
        last_usable_draw = 0
        for draw in count():
            if draw - last_usable_draw > _MAX_UNUSABLE_DRAWS:
                return
            problem = Problem(split, keyed_seed(order, draw) % 2**31, level)
            key, row_split = self._key_and_split(row := self.row(problem))
            if split != "train" and self._other and self._other._key_and_split(row)[1] == "train":
                continue
            if row_split == split and key not in self._skipped.get(split, ()) and keyed_seed(key) not in seen:
                # Held-out questions could otherwise leak into training.
                if self._key_and_split(self.row(problem))[0] != key:
                    raise TextEnvError(
                        f"data({problem.seed}) gave two different questions. It must depend on its seed "
                        "alone. Draw its random numbers from random.Random(seed)."
                    )
                seen.add(keyed_seed(key))
                last_usable_draw = draw
                yield replace(problem, identity=self.reader.identity(row, self.columns))

    def with_first_splits(self) -> Self:
        changed = copy(self)
        changed.has_first_splits = True
        return changed

    def without(self, identities: Collection[str], splits: Collection[Split]) -> Self:
        """Return these problems without those that have one of the identities and one of the splits."""
        changed = copy(self)
        changed._skipped = self._skipped | {
            split: {*identities, *self._skipped.get(split, ())} for split in splits
        }
        return changed

    def unseen_by(self, other: Self) -> Self:
        """Hold out only the problems that `other` holds out too."""
        changed = copy(self)
        changed._other = other
        return changed

    def _key_and_split(self, row: Row) -> tuple[str, Split]:
        if self.has_first_splits:
            return (key := first_key(self.reader, row)), first_split(key)
        identity, marked = self.reader.identity(row, self.columns), named_split(mark_of(row))
        return identity, marked if marked in ("validation", "test") else hashed_split(identity)


@dataclass(frozen=True)
class SeededProblems:
    """A simulation's problems. Its splits are ranges of seeds, unless the task lists their seeds."""

    levels: Sequence[str]
    listed: Mapping[str, Sequence[int]] | None = None
    identify: Identify | None = None
    """With this, a seed is skipped unless its problem's identity belongs to the seed's split."""
    _samples: dict[str | None, dict[str, Split]] = field(default_factory=dict)

    def find(self, problem: Problem) -> Problem | None:
        """Return a stored problem with the split that it has now, or None if it has none."""
        if self.listed is not None:
            splits = (split for split in SEED_RANGES if problem.seed in self.listed.get(split, ()))
            return next((replace(problem, split=split) for split in splits), None)
        if self.identify is None:
            return problem
        identity = self._identity(problem.seed, problem.level)
        split = self._sampled_splits(problem.level).get(identity) or hashed_split(identity)
        return replace(problem, split=split, identity=identity)

    def _identity(self, seed: int, level: str | None) -> str:
        assert self.identify is not None
        with users_code(f"identity({seed})"):
            return digest(text_of(self.identify(seed, **{"level": level} if level else {})))

    def _sampled_splits(self, level: str | None) -> dict[str, Split]:
        """If a level has few problems, their hashes alone could leave it none to train on or to test."""
        if level not in self._samples:
            found = sorted({self._identity(seed, level) for seed in range(_SAMPLED_SEEDS)})
            splits: list[Split] = assign_splits(found, None) if len(found) > 1 else ["train"]
            self._samples[level] = dict(zip(found, splits, strict=True))
        return self._samples[level]

    def problems(self, split: Split, order: int, level: str | None) -> Iterator[Problem]:
        """Yield each seed once. The levels alternate."""
        levels: list[str | None] = list(self.levels) if self.levels and not level else [level]
        seeds: Sequence[int] = SEED_RANGES[split][order % len(SEED_RANGES[split]) :]
        if self.listed is not None:
            seeds = random.Random(order).sample(listed := self.listed.get(split, []), len(listed))
        if self.identify is None:
            yield from (Problem(split, seed, name) for seed, name in zip(seeds, cycle(levels)))
            return
        unusable_draws = 0
        for seed in seeds:
            if (problem := self.find(Problem(split, seed, levels[0]))) and problem.split == split:
                yield problem
                levels, unusable_draws = [*levels[1:], levels[0]], 0
            elif (unusable_draws := unusable_draws + 1) > _MAX_UNUSABLE_DRAWS:
                if not (levels := levels[1:]):
                    return
                unusable_draws = 0
