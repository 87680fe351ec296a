"""A forecast's Brier score, and the skill and calibration of many."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from text_env import Episode

from .cases import Case
from .sounding import Column
from .summary import probability_in

_BINS, _RESAMPLES = 5, 2000


def brier(probability: float | None, outcome: bool) -> float:
    """No forecast is as bad as the worst."""
    return 1.0 if probability is None else (probability - outcome) ** 2


def skill(rows: Sequence[tuple[str, float, float]]) -> tuple[float, float, float]:
    """From each forecast's day, Brier score and reference score. The 95% interval resamples whole days."""
    days: dict[str, Column] = defaultdict(lambda: np.zeros(2))
    for day, *scores in rows:
        days[day] += scores
    sums = np.array(list(days.values()))
    draws = np.random.default_rng(0).multinomial(len(sums), [1 / len(sums)] * len(sums), _RESAMPLES) @ sums
    low, high = np.quantile(1 - draws[:, 0] / draws[:, 1], [0.025, 0.975])
    return float(1 - sums[:, 0].sum() / sums[:, 1].sum()), float(low), float(high)


def statistics(
    cases: Sequence[Case], base_rate: float, episodes: Sequence[Episode]
) -> dict[str, float | tuple[float, float, float] | str]:
    """Skill against always forecasting the training cases' rate, and how often each forecast came true."""
    played = ((cases[e.problem.seed], probability_in(e.answer)) for e in episodes if e.problem)
    known = [(case.day, p, case.outcome) for case, p in played if case.outcome is not None]
    figures: dict[str, float | tuple[float, float, float] | str] = {}
    if known and 0 < base_rate < 1:
        rows = [(day, brier(p, outcome), brier(base_rate, outcome)) for day, p, outcome in known]
        figure = skill(rows)
        figures["brier_skill"] = figure if len({day for day, _, _ in known}) > 1 else figure[0]
    bins = defaultdict(list)
    for _, p, outcome in known:
        if p is not None:
            bins[min(int(p * _BINS + 1e-9), _BINS - 1)].append((p, outcome))
    if bins:
        means = {at: np.mean(own, axis=0) for at, own in sorted(bins.items())}
        gaps = [abs(stated - seen) for stated, seen in means.values()]
        figures["calibration_error"] = float(np.average(gaps, weights=[len(bins[at]) for at in means]))
        for at, (stated, seen) in means.items():
            name = f"said {100 * at // _BINS}-{100 * (at + 1) // _BINS}%"
            figures[name] = f"{len(bins[at])} times, {stated:.0%} on average; it happened in {seen:.0%}"
    return figures
