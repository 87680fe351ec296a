"""The rules: how specialists fare, and the clock. They know nothing of text."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .jobs import Job
from .sector import Specialist, words_of

Result = Literal["done", "failed", "timed_out", "unfit", "blocked", "busy"]
_IN_AFFINITY, _OUT_OF_AFFINITY, _TIME_OUT_CHANCE = 0.92, 0.7, 0.05
_LEAST_FIT, _MOST_FIT = 0.2, 0.5  # of anyone but the specialist that a need was made for
_MEDIATION_SECONDS, _TIME_OUT_FACTOR, _RETRY_FACTOR = 2.0, 3.0, 0.5


@dataclass
class Team:
    job: Job
    seed: int
    clock: float = 0.0
    met: set[int] = field(default_factory=set)
    mediated: set[tuple[int, int]] = field(default_factory=set)
    last_given_to: dict[int, Specialist] = field(default_factory=dict)
    attempts: Counter[tuple[int, str]] = field(default_factory=Counter)
    _under_way: dict[int, None] = field(default_factory=dict)
    """Needs met in this turn. Its calls overlap, so their results are not yet there for the others."""
    _longest: float = 0.0
    _asked: set[tuple[int, str]] = field(default_factory=set)
    """In this turn."""
    idle_mediations: int = 0

    def work(self, specialist: Specialist, number: int, retry: bool = False) -> Result:
        need = self.job.needs[number]
        if (number, specialist.id) in self._asked:  # or a turn could buy success with blind retries
            return "busy"
        self._asked.add((number, specialist.id))
        self.last_given_to[number] = specialist
        self.attempts[number, specialist.id] += 1
        # Keyed, so that no other call changes this one's luck.
        draw = random.Random(f"{self.seed} {number} {specialist.id} {self.attempts[number, specialist.id]}")
        seconds = specialist.avg_latency_ms / 1000 * draw.uniform(0.7, 1.3) * (_RETRY_FACTOR if retry else 1)
        skill = _IN_AFFINITY if self.job.level in specialist.complexity_affinity else _OUT_OF_AFFINITY
        result: Result
        if (fit := _fit(specialist, need.specialist)) < _LEAST_FIT:
            result = "unfit"
        elif need.after is not None and not self.is_ready(need.after):
            result = "blocked"
        elif draw.random() < _TIME_OUT_CHANCE:
            result, seconds = "timed_out", seconds * _TIME_OUT_FACTOR
        else:
            result = "done" if draw.random() < fit * skill else "failed"
        if result == "done":
            self.met.add(number)
            self._under_way[number] = None
        self._longest = max(self._longest, seconds)
        return result

    def mediate(self, first: int, second: int) -> bool:
        self._longest = max(self._longest, _MEDIATION_SECONDS)
        pair = min(first, second), max(first, second)
        if settled := pair in self.open_conflicts and all(map(self.is_ready, pair)):
            self.mediated.add(pair)
        self.idle_mediations += not settled
        return settled

    def end_turn(self) -> None:
        self.clock, self._longest, self._under_way = self.clock + self._longest, 0.0, {}
        self._asked = set()

    def is_ready(self, number: int) -> bool:
        return number in self.met and number not in self._under_way

    @property
    def open_conflicts(self) -> list[tuple[int, int]]:
        return [pair for pair in self.job.conflicts if set(pair) <= self.met and pair not in self.mediated]


def _fit(specialist: Specialist, meant: Specialist) -> float:
    if specialist is meant:
        return 1.0
    own, theirs = ({word for word in words_of(s.description) if len(word) > 3} for s in (specialist, meant))
    return min(len(own & theirs) / max(len(own | theirs), 1), _MOST_FIT)
