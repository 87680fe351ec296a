"""Converts a run's metrics to curves, which the browser, printed text, HTML report and plots all draw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from text_env import printable

MetricLines = Sequence[Mapping[str, Any]]
"""The lines of a run's `metrics.jsonl`: one mapping of metric names to values for each step."""
MAX_POINTS = 500
# The titles of the main metrics, in the order in which they are shown.
_MAIN_TITLES = {
    "reward/mean": "reward",
    "entropy": "entropy, nats per token",
    "kl/reference": "KL from the reference",
    "kl/step": "KL per update",
    "tokens/model": "model tokens per episode",
    "tool/errors": "tool errors per episode",
    "loss/value": "value loss",
}
_INTERVAL_KEYS = "validation/low", "validation/high"
_COUNT_PREFIXES = "ends/", "tool/errors/"  # a step omits these metrics when the count is 0
# Counts are shown as rates, so that runs with different batch sizes compare.
_PER_EPISODE = "ends/", "tool/", "unscored", "turns"


@dataclass(frozen=True)
class Curve:
    """One metric of one run, as (step, value) points."""

    title: str
    points: list[tuple[float, float]]
    latest: float | None
    """The exact value at the last step. It differs from the last point if the points were averaged."""
    validation: list[tuple[float, float, float, float]] = field(default_factory=list)
    """Validation scores as (step, mean, low, high), where low and high bound the 95% interval."""
    band: list[tuple[float, float, float]] = field(default_factory=list)
    """For the mean of several seeds: (step, lowest, highest). `validation` then has that range too."""

    @property
    def steps(self) -> list[float]:
        return sorted({point[0] for point in (*self.points, *self.validation)})

    @property
    def extent(self) -> tuple[float, float]:
        values = [value for point in (*self.points, *self.validation) for value in point[1:]]
        return min(values), max(values)

    def nearest(self, step: float | None) -> float:
        """Return the closest step that has a point. None stands for the last."""
        return self.steps[-1] if step is None else min(self.steps, key=lambda other: abs(other - step))


def metric_keys(lines: MetricLines) -> list[str]:
    """Return the names of the metrics that have a curve: the main ones, then the rest alphabetically."""
    keys = {key for line in lines for key, value in line.items() if value is not None}
    rest = (key for key in keys - _MAIN_TITLES.keys() if key != "step" and not key.startswith("validation/"))
    return [*(key for key in _MAIN_TITLES if key in keys), *sorted(rest)]


def main_keys(runs: Sequence[MetricLines]) -> list[str]:
    """Return the metrics that a report or a plot shows by default: up to six of the main ones."""
    keys = {key for lines in runs for key in metric_keys(lines)}
    return [key for key in _MAIN_TITLES if key in keys][:6]


def curve(lines: MetricLines, key: str, max_points: int = MAX_POINTS) -> Curve:
    """Build the curve of one metric. The reward's curve also includes the validation scores.

    If there are more than `max_points` steps, they are split into equal spans, and each point is the mean of
    one span.
    """
    pairs = ((line["step"], _value(line, key)) for line in lines)
    points = [(step, value) for step, value in pairs if value is not None]
    latest = points[-1][1] if points else None
    if (count := len(points)) > max_points:
        spans = (points[i * count // max_points : (i + 1) * count // max_points] for i in range(max_points))
        means = [fmean(value for _, value in span) for span in spans]
        # The points are spread from the first step to the last, so that the x axis covers the whole run.
        points = [(points[i * (count - 1) // (max_points - 1)][0], mean) for i, mean in enumerate(means)]
    validated = [line for line in lines if key == "reward/mean" and line.get("validation/mean") is not None]
    validation = [
        (line["step"], mean, *(mean if line.get(bound) is None else line[bound] for bound in _INTERVAL_KEYS))
        for line in validated[:: len(validated) // max_points + 1]
        for mean in [line["validation/mean"]]
    ]
    per = {"episodes": " per episode", "groups": " per group"}.get(_divisor(key), "")
    return Curve(printable(_MAIN_TITLES.get(key, key + per)), points, latest, validation)


def _divisor(key: str) -> str:
    return "episodes" if key.startswith(_PER_EPISODE) else "groups" if key == "groups/equal" else ""


def _value(line: Mapping[str, Any], key: str) -> float | None:
    value: float | None = line.get(key, 0 if key.startswith(_COUNT_PREFIXES) else None)
    return value / total if value and (total := line.get(_divisor(key))) else value


def mean_curve(runs: Sequence[MetricLines], key: str) -> Curve:
    """Build the mean curve of several seeds. At each step, it is the mean of those that have reached it."""
    if len(runs := [lines for lines in runs if lines] or runs[:1]) == 1:
        return curve(runs[0], key)
    by_step = [{line["step"]: line for line in lines} for lines in runs]

    def combined(combine: Callable[[list[float]], float]) -> Curve:
        lines = []
        for step in sorted(set().union(*by_step)):
            present = [run[step] for run in by_step if step in run]
            columns = {
                name: [value for line in present if (value := _value(line, name)) is not None]
                for name in (key, "validation/mean")
            }
            lines.append({"step": step} | {name: combine(v) for name, v in columns.items() if v})
        return curve(lines, key)

    mean, low, high = combined(fmean), combined(min), combined(max)
    validation = zip(mean.validation, low.validation, high.validation, strict=True)
    return replace(
        mean,
        band=[(step, a, b) for (step, a), (_, b) in zip(low.points, high.points, strict=True)],
        validation=[(middle[0], middle[1], a[1], b[1]) for middle, a, b in validation],
    )
