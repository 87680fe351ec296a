"""Tells a fault from rounding, when the update's log-probabilities differ from those at sampling."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any, NamedTuple

LARGEST, MEAN = "replay_gap", "replay_gap/mean"
_FLOAT32_LIMIT = 1e-3
_MEAN_LIMIT = 0.1
_LARGEST_LIMIT = 2.0
"""For half-precision steps that have no mean."""
_STEPS = 3

Line = Mapping[str, Any]


class Excess(NamedTuple):
    metric: str
    limit: float
    line: Line
    """The metrics of a step at which the limit was passed."""


def excess(config: Mapping[str, Any], lines: Sequence[Line]) -> Excess | None:
    """Return the gap that is furthest above its limit, or None if rounding explains them all.

    In half precision the largest gap proves nothing. It grows with the number of tokens, and rounding can
    send a token to another expert. So those steps log the mean too, and are judged by that.
    """
    is_float32 = config.get("dtype", "float32") == "float32" and not config.get("load_in_4bit")
    with_mean = [line for line in lines if line.get(MEAN) is not None]
    others = [line for line in lines if line.get(MEAN) is None and line.get(LARGEST) is not None]
    candidates = list(_sustained(with_mean, MEAN, _MEAN_LIMIT))
    if is_float32:
        candidates += [Excess(LARGEST, _FLOAT32_LIMIT, line) for line in others]
    else:
        candidates += _sustained(others, LARGEST, _LARGEST_LIMIT)
    above = [found for found in candidates if found.line[found.metric] > found.limit]
    return max(above, key=lambda found: found.line[found.metric] / found.limit, default=None)


def _sustained(lines: Sequence[Line], metric: str, limit: float) -> Iterator[Excess]:
    """Yield the median of each few steps in a row, because one small minibatch may be unlucky."""
    for start in range(max(len(lines) - _STEPS + 1, bool(lines))):
        span = lines[start : start + _STEPS]
        median = median_low((line[metric], index) for index, line in enumerate(span))
        yield Excess(metric, limit, span[median[1]])
