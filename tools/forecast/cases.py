"""A case: what the forecaster may see, and what only the scorer and the judge may."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from text_env import TextEnvError

from .formats import Report

_SHARES = {"test": 0.2, "validation": 0.3}  # cumulative; the rest is for training


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    day: str
    """Cases of one day share their weather, and so their split."""
    reports: Sequence[Report]
    """In order of time. The forecast rests on the last."""
    outcome: bool | None = None
    products: Mapping[str, str] = field(default_factory=dict)
    """Texts under `radar` and `satellite`."""
    discussions: Sequence[str] = ()
    target: datetime | None = None
    """When the forecast is valid, if later than the last report."""
    verification: Report | None = None
    """The sounding at that time."""


def split_by_day(cases: Sequence[Case]) -> dict[str, list[int]]:
    """Each split's places in `cases`. A hash of the day decides, so a new case moves no old one."""
    days = sorted({case.day for case in cases}, key=_draw)
    if len(days) < 2:
        raise TextEnvError(
            "The forecast task needs cases from two days or more, so that one can be held out."
        )
    splits = {day: next((name for name, end in _SHARES.items() if _draw(day) < end), "train") for day in days}
    splits[days[0]], splits[days[-1]] = "test", "train"  # a handful may all fall on one side
    places = sorted(range(len(cases)), key=lambda place: _draw(cases[place].name))
    return {name: [at for at in places if splits[cases[at].day] == name] for name in (*_SHARES, "train")}


def _draw(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48
