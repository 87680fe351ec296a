"""Summaries of stored episodes, which are enough to list, sort and filter them."""

import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..records.episode import Problem
from .serialization import from_fields

_CONTEXTS_KEY = b',"contexts":['
CallCounts = tuple[tuple[tuple[str, str | None], int], ...]


@dataclass(frozen=True, slots=True)
class Entry:
    """The summary of one stored episode."""

    name: str
    """The name of its file, such as `step-000012` or `after`."""
    number: int
    """Its position in that file, counting from 1."""
    offset: int
    """The byte at which its line begins."""
    problem: Problem | None
    score: float | None
    end: str
    turns: int
    calls: CallCounts
    """The number of calls for each pair of a tool and an error."""

    @property
    def errors(self) -> Counter[str]:
        counts = Counter[str]()
        for (_, error), count in self.calls:
            counts.update({error: count} if error else {})
        return counts

    @property
    def label(self) -> str:
        return label_of(self.name)

    def __str__(self) -> str:
        return f"--step {self.label} --episode {self.number}"


def step_name(step: int, kind: str = "step") -> str:
    return f"{kind}-{step:06d}"


def label_of(name: str) -> str:
    """Return the short name of a file of episodes, which `text-env view --step` accepts."""
    kind, _, step = name.rpartition("-")
    short = {"step": "", "validation": "val-"}
    return f"{short[kind]}{int(step)}" if kind in short and step.isdecimal() else name


def step_of(name: str) -> float:
    """Return the position of a file of episodes in its run. A file with no step, such as `after`, is last."""
    step = name.rpartition("-")[2]
    return {"before": -2, "warm": -1}.get(name, int(step) if step.isdecimal() else math.inf)


def summarise(line: bytes) -> tuple[Problem | None, float | None, str, int, CallCounts]:
    """Return the last five fields of an episode's entry."""
    record = _parse_without_tokens(line)
    calls = Counter((call["name"], call["error"]) for turn in record["turns"] for call in turn["calls"])
    problem = from_fields(Problem, record["problem"] | {"text": None}) if record["problem"] else None
    score = None if record["score"] is None else float(record["score"])
    return problem, score, _shared(str(record["end"])), len(record["turns"]), _shared(tuple(calls.items()))


def _parse_without_tokens(line: bytes) -> Any:
    """Parse a record up to its contexts. The viewer needs this shortcut: see docs/measurements.md.

    We write the contexts last. A record with another layout, or an unfinished one, is parsed whole.
    """
    if line.endswith(b"]}]}\n") and (cut := line.rfind(_CONTEXTS_KEY)) > 0:
        with suppress(ValueError):
            if (record := json.loads(line[:cut] + b"}")).keys() >= {"problem", "score", "end", "turns"}:
                return record
    return json.loads(line)


@lru_cache(4096)
def _shared(value: Any) -> Any:
    """Return one object for equal values, which saves memory in a list of 100,000 episodes."""
    return value
