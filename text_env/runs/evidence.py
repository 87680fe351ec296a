"""The metrics and episodes that the checks of `findings.py` read, and the statistics that they use."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from statistics import fmean, variance
from typing import Any, Protocol

from ..config.groups import CUSTOM
from .entries import Entry, step_name
from .gains import Gain

Lines = Sequence[Mapping[str, Any]]
PHASE = "curriculum/phase"
MIN_SPAN = 3  # steps
_EPISODES_READ = 256  # The maximum for one span of steps.


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    examples: list[Entry]
    baseline: str = "before"
    """The evaluation that a held-out example should be compared with."""


class RunReader(Protocol):
    """The part of `Run` that the checks read."""

    @property
    def config(self) -> dict[str, Any]: ...
    @property
    def metrics(self) -> list[dict[str, Any]]: ...
    @property
    def names(self) -> list[str]: ...
    def entries(self, name: str) -> list[Entry]: ...
    def gains(self) -> list[Gain]: ...


class Evidence:
    """The metrics and episodes of a run that the checks use. A line holds the metrics of one step."""

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self.config = run.config
        lines = run.metrics
        self.steps = {line["step"] for line in lines}
        # A curriculum's phases differ in their rewards, so only the last phase is checked.
        self.lines: Lines = [line for line in lines if line.get(PHASE) == lines[-1].get(PHASE)]
        span = min(max(len(self.lines) // 5, MIN_SPAN), 50)
        self.early, self.late = self.lines[:span], self.lines[-span:]
        first, last = (self.late[index]["step"] if self.late else 0 for index in (0, -1))
        self.late_steps = f"step {last}" if first == last else f"steps {first} to {last}"

    @cached_property
    def recent(self) -> list[Entry]:
        return self.entries(self.late[::-1])

    @property
    def is_sampled(self) -> bool:
        """Whether late steps stored only a few episodes. They include the worst, so they mislead."""
        return bool(numbers_of(self.late, "episodes/stored"))

    def count(self, metric: str, where: Callable[[Entry], bool]) -> int:
        """Count recent episodes: those that `where` selects, or by `metric` if not all are stored."""
        return round(sum(numbers_of(self.late, metric))) if self.is_sampled else sum(map(where, self.recent))

    @property
    def learns_without_rewards(self) -> bool:
        """Whether a teacher, or the user's own algorithm, gave a gradient."""
        has_own_signal = self.config.get("teacher_model") or str(self.config.get("algorithm")).startswith(
            CUSTOM
        )
        return bool(has_own_signal) and any(numbers_of(self.late, "grad_norm"))

    @property
    def warm_start_advice(self) -> str:
        """The advice must not be what the run has already done."""
        return (
            "more or better demonstrations in the warm start"
            if self.config.get("warm_start")
            else "--warm_start"
        )

    @property
    def kl_advice(self) -> str:
        return "raise --kl_coef" if self.config.get("kl_coef") else "add a KL penalty with --kl_coef"

    @cached_property
    def early_best(self) -> float:
        return max(
            (entry.score for entry in self.entries(self.early) if entry.score is not None), default=math.nan
        )

    def entries(self, lines: Lines, kind: str = "step") -> list[Entry]:
        names = (name for line in lines if (name := step_name(line["step"], kind)) in self._names)
        return list(islice(chain.from_iterable(map(self.run.entries, names)), _EPISODES_READ))

    @cached_property
    def _names(self) -> set[str]:
        return set(self.run.names)

    def finding(self, kind: str, text: str, where: Callable[[Entry], object] = bool) -> Finding:
        return Finding(kind, text, list(islice(filter(where, self.recent), 3)))


def mean_reward(lines: Lines) -> float:
    return mean_of(lines, "reward/mean")


def mean_of(lines: Lines, key: str) -> float:
    """Return the mean of a metric. If it has no values, return NaN, which makes every comparison false."""
    return fmean(numbers) if (numbers := numbers_of(lines, key)) else math.nan


def significant_change(before: Lines, after: Lines, key: str) -> float:
    """Return the change in a metric's mean, or 0 if the change is within three standard errors."""
    first, second = numbers_of(before, key), numbers_of(after, key)
    if min(len(first), len(second)) < 2:
        return 0
    error = math.sqrt(variance(first) / len(first) + variance(second) / len(second))
    return change if abs(change := fmean(second) - fmean(first)) > 3 * error else 0


def numbers_of(lines: Lines, key: str) -> list[float]:
    return [line[key] for line in lines if line.get(key) is not None]
