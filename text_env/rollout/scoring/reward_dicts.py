"""Reads the reward that a task returns: a number, a dict of parts, or a dict that also holds their total."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import TextEnvError
from ...tasks.simulation import finite

_TOTAL = re.compile(r"score|overall|(total|final|overall)[_ -]?(score|reward)|(score|reward)[_ -]?total")
# These may be a total, but also a part, as in {"reward": 1, "bonus": 0.1}, or a count of tests.
_MAYBE_TOTAL = "reward", "total"


@dataclass(frozen=True)
class ReadReward:
    parts: dict[str, float]
    """The numbers that are added to the score."""
    metrics: dict[str, float]
    notes: dict[str, str]


def read_reward(reward: Any, source: str, adds_totals: bool = False) -> ReadReward:
    """Sort a reward's values. A total, such as the `score` of a verl reward, leaves the others for the log.

    With `adds_totals`, every value is a part, as it is in a run that was stored before totals were read.
    """
    values = {str(k): v for k, v in reward.items()} if isinstance(reward, Mapping) else {"reward": reward}
    what = f"A reward from {source}"
    if len(values) < 2 or adds_totals or (total := _total_of(values, what)) is None:
        return ReadReward({name: finite(value, what) for name, value in values.items()}, {}, {})
    parts = {total: finite(values.pop(total), what)}
    metrics = {name: number for name, value in values.items() if (number := _number(value)) is not None}
    return ReadReward(parts, metrics, {name: str(values[name]) for name in values if name not in metrics})


def _total_of(values: Mapping[str, Any], what: str) -> str | None:
    names = [name for name in values if _TOTAL.fullmatch(name.lower())]
    if len(names) == 1:
        return names[0]
    names = names or [name for name in values if name.lower() in _MAYBE_TOTAL]
    for name in names:
        others = sum(_number(value) or 0 for key, value in values.items() if key != name)
        if math.isclose(finite(values[name], what), others, abs_tol=1e-9):
            return name
    if names:
        raise TextEnvError(
            f"{what} has the keys {', '.join(values)}, and it is unclear whether '{names[0]}' is the total "
            "or a part. Name the total 'score', and the other values are only logged. To add all the values "
            "up, name each after what it rewards."
        )
    return None


def _number(value: Any) -> float | None:
    try:
        return finite(value, "")
    except TextEnvError:
        return None
