"""A run's metrics as curves, for every view to draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from text_env import printable

Lines = Sequence[Mapping[str, Any]]
MOST_POINTS = 500
_FIRST = {
    "reward/mean": "reward",
    "entropy": "entropy, nats a token",
    "kl/reference": "KL from the reference",
    "kl/step": "KL of an update",
    "tokens/model": "model tokens an episode",
    "tool/errors": "tool errors a step",
    "loss/value": "value loss",
}
_ENDS = "validation/low", "validation/high"
_COUNTS = "ends/", "tool/errors/"  # absent from a step that had none


@dataclass(frozen=True)
class Curve:
    title: str
    points: list[tuple[float, float]]
    latest: float | None
    """The last step's own figure, however the points were averaged."""
    validation: list[tuple[float, float, float, float]] = field(default_factory=list)
    """The step, the mean, and the ends of its 95% interval."""


def keys_of(lines: Lines) -> list[str]:
    """The most telling first."""
    keys = {key for line in lines for key, value in line.items() if value is not None}
    rest = (key for key in keys - _FIRST.keys() if key != "step" and not key.startswith("validation/"))
    return [*(key for key in _FIRST if key in keys), *sorted(rest)]


def main_keys(runs: Sequence[Lines]) -> list[str]:
    keys = {key for lines in runs for key in keys_of(lines)}
    return [key for key in _FIRST if key in keys][:6]


def curve(lines: Lines, key: str, most: int = MOST_POINTS) -> Curve:
    """With more than `most` steps, each point is the mean of an equal span of them."""
    default = 0 if key.startswith(_COUNTS) else None
    pairs = ((line["step"], line.get(key, default)) for line in lines)
    points = [(step, value) for step, value in pairs if value is not None]
    latest = points[-1][1] if points else None
    if (count := len(points)) > most:
        spans = (points[i * count // most : (i + 1) * count // most] for i in range(most))
        means = [fmean(value for _, value in span) for span in spans]
        # Spread from the first step to the last, so that the axis is the run's.
        points = [(points[i * (count - 1) // (most - 1)][0], mean) for i, mean in enumerate(means)]
    checked = [line for line in lines if key == "reward/mean" and line.get("validation/mean") is not None]
    validation = [
        (line["step"], mean, *(mean if line.get(end) is None else line[end] for end in _ENDS))
        for line in checked[:: len(checked) // most + 1]
        for mean in [line["validation/mean"]]
    ]
    return Curve(printable(_FIRST.get(key, key)), points, latest, validation)
