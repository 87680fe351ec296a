"""pass@k and pass^k: the chance that any of k attempts at a problem passes, and the chance that all do."""

from collections import defaultdict
from collections.abc import Callable
from math import comb
from statistics import fmean
from typing import Any

from .statistics import Tally, t_interval, wilson_interval

_ROUNDING = 1e-9
# These unbiased estimates take a problem's attempts, its passes and k (Chen et al. 2021; Yao et al. 2024).
_ESTIMATES: dict[str, Callable[[int, int, int], float]] = {
    "@": lambda attempts, passes, k: 1 - comb(attempts - passes, k) / comb(attempts, k),
    "^": lambda attempts, passes, k: comb(passes, k) / comb(attempts, k),
}


def pass_rates(tally: Tally, trials: int, pass_score: float) -> dict[str, Any]:
    """Return each rate with its interval over the problems. k is 1, the powers of two, and `trials`."""
    return {
        name: {"mean": fmean(rates.values()), "ci95": wilson_interval(list(rates.values()))}
        for name, rates in _by_problem(tally, trials, pass_score).items()
    }


def pass_differences(tally: Tally, other: Tally, trials: int, pass_score: float) -> dict[str, Any]:
    """Return the paired difference `tally - other` in each rate."""
    ours, theirs = (_by_problem(each, trials, pass_score) for each in (tally, other))
    gaps = {
        name: [rate - theirs[name][key] for key, rate in rates.items() if key in theirs.get(name, ())]
        for name, rates in ours.items()
    }
    return {name: {"mean": fmean(row), "ci95": t_interval(row, [0, 1])} for name, row in gaps.items() if row}


def _by_problem(tally: Tally, trials: int, pass_score: float) -> dict[str, dict[Any, float]]:
    """A problem with fewer than k scored attempts has no estimate for k."""
    outcomes, rates = defaultdict[Any, list[bool]](list), dict[str, dict[Any, float]]()
    for problem, score in tally.results:
        if score is not None:
            outcomes[problem and problem.key].append(score >= pass_score - _ROUNDING)
    sizes = sorted({trials, *(2**power for power in range(trials.bit_length()))})
    for sign, estimate in _ESTIMATES.items():
        for k in sizes:
            if own := {
                key: estimate(len(row), sum(row), k) for key, row in outcomes.items() if len(row) >= k
            }:
                rates[f"pass{sign}{k}"] = own
    return rates
