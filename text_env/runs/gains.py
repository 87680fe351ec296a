"""What training changed in the held-out score, and whether the evaluation can tell that from chance."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..formatting import counted
from .entries import Entry

_DIFFERENCES = {"before": "difference", "warm": "rl_difference"}


@dataclass(frozen=True)
class Gain:
    """The paired difference between the held-out scores after training and in an earlier evaluation."""

    baseline: str
    """The earlier evaluation. It is `before` for the whole gain, and `warm` for RL's share of it."""
    mean: float
    interval: tuple[float, float] | None
    """The 95% confidence interval. A single problem has none."""
    problems: int
    pairs: list[tuple[Entry, Entry]]
    """The earlier and the later episode of each pair in which both were scored, if the run still has them."""

    @property
    def outcome(self) -> Literal["rise", "fall", "unclear"]:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        return "rise" if self.mean > 0 else "fall"

    def __str__(self) -> str:
        actor, since = ("RL", " since the warm start") if self.baseline == "warm" else ("Training", "")
        # Rounding must not make an interval look as if it reached 0.
        nearest = 1 if self.outcome == "unclear" else min(map(abs, self.interval or ()))
        digits = next((digits for digits in range(3, 12) if round(nearest, digits)), 12)
        mean, *bounds = (f"{number:+z.{digits}f}" for number in (self.mean, *(self.interval or ())))
        sample = f"on {counted(self.problems, 'held-out problem')}"
        if not bounds:
            return f"There is too little data to judge: the score changed by {mean}{since}, {sample}."
        estimate = f"{mean}{since} (95% interval {' to '.join(bounds)}), {sample}."
        if self.outcome == "unclear":
            return f"{actor} made no measurable gain: {estimate} The interval includes 0."
        return f"{actor} {'raised' if self.outcome == 'rise' else 'lowered'} the score: {estimate}"


def comparable_evaluations(summary: Mapping[str, Any]) -> list[str]:
    """Return `after`, and the evaluations before it that had its problems. A resumed run may change those."""
    return [*(name for name, key in _DIFFERENCES.items() if key in summary), "after"]


def gains_in(summary: Mapping[str, Any], entries: Callable[[str], list[Entry]]) -> Iterator[Gain]:
    """Yield the gains in a run's summary. A gain is left out if no weight changed between its evaluations."""
    took_steps = summary.get("steps") != 0
    for baseline, key in _DIFFERENCES.items():
        if key in summary and (took_steps or (baseline == "before" and "warm_start" in summary)):
            both = zip(entries(baseline), entries("after"), strict=False)
            pairs = [(a, b) for a, b in both if a.score is not None and b.score is not None]
            mean, interval = summary[key]["mean"], summary[key]["ci95"]
            problems = (
                len({after.problem and after.problem.key for _, after in pairs})
                or summary["after"]["problems"]
            )
            yield Gain(baseline, mean, interval and (interval[0], interval[1]), problems, pairs)
