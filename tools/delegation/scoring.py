"""The share of needs that are met and consistent, less costs. From 0 to 1."""

from .team import Team

_NEEDLESS, _CONFLICT = 0.1, 0.1  # each
_TIME, _MOST_TIME = 0.05, 0.2  # the first is for as long as the needs take one after another


def score(team: Team) -> dict[str, float]:
    needs = team.job.needs
    disputed = {number for pair in team.open_conflicts for number in pair}
    earned = len(team.met - disputed) / len(needs)
    misplaced = {(number, name) for number, name in team.attempts if name != needs[number].specialist.id}
    in_series = sum(need.specialist.avg_latency_ms for need in needs.values()) / 1000
    costs = {
        "needless": _NEEDLESS * (len(misplaced) + team.idle_mediations),
        "conflicts": _CONFLICT * len(team.open_conflicts),
        "time": min(_TIME * team.clock / in_series, _MOST_TIME),
    }
    charged = min(earned / sum(costs.values()), 1) if any(costs.values()) else 0  # no more than was earned
    return {"needs": earned} | {name: 0 - cost * charged for name, cost in costs.items()}
