"""What a batch of episodes adds to a line of `metrics.jsonl`."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from ..episode import Episode
from ..scoring import Tally


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    tally = Tally.of(episodes)
    return {
        "episodes": len(episodes),
        "unscored": tally.unscored,
        "reward/mean": fmean(tally.scores) if tally.scores else None,
        "reward/std": pstdev(tally.scores) if tally.scores else None,
        **{f"components/{name}": mean for name, mean in tally.components.items()},
        **{f"metrics/{name}": mean for name, mean in tally.metrics.items()},
        **{f"ends/{end}": count for end, count in tally.ends.items()},
        "tool/calls": tally.calls,
        "tool/errors": sum(tally.errors.values()),
        **{f"tool/errors/{kind}": count for kind, count in tally.errors.items()},
        "tokens/model": fmean(sum(len(s.token_ids) for s in episode.model_segments) for episode in episodes),
        "tokens/total": fmean(sum(h.token_count for h in episode.histories) for episode in episodes),
    }
