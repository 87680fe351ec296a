"""The numbers in a step's line of `metrics.jsonl`."""

from collections.abc import Sequence
from statistics import fmean, pstdev

import torch

from ...algorithms.kl import approximate_kl
from ...evaluation.statistics import Tally
from ...records.episode import Episode
from .minibatches import Example
from .update import MinibatchReport

_LEAST_VARIANCE = 1e-8


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    tally = Tally.of(episodes)
    return {
        "episodes": len(episodes),
        "unscored": tally.unscored,
        "reward/mean": fmean(tally.scores) if tally.scores else None,
        "reward/std": pstdev(tally.scores) if tally.scores else None,
        **{f"components/{name}": mean for name, mean in tally.components.items()},
        **{f"metrics/{name}": mean for name, mean in tally.metrics.items()},
        **{f"levels/{level}": mean for level, mean in tally.levels.items()},
        **{f"tasks/{name}": fmean(part.scores) for name, part in tally.tasks.items() if part.scores},
        **{f"ends/{end}": count for end, count in tally.ends.items()},
        "tool/calls": tally.calls,
        "tool/errors": sum(tally.errors.values()),
        **{f"tool/errors/{kind}": count for kind, count in tally.errors.items()},
        **({"tool/cut": tally.cut_results} if tally.cut_results else {}),
        "turns": sum(len(episode.turns) for episode in episodes),
        "tokens/model": fmean(sum(len(s.token_ids) for s in episode.model_segments) for episode in episodes),
        "tokens/total": fmean(sum(h.token_count for h in episode.histories) for episode in episodes),
        **_program_metrics([episode for episode in episodes if episode.turns and episode.turns[0].request]),
    }


def _program_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    requests = sum(len(episode.turns) for episode in episodes)
    contexts = sum(len({turn.context for turn in episode.turns}) for episode in episodes)
    return {
        "program/requests": requests / len(episodes),
        "program/new_contexts": (contexts - len(episodes)) / max(requests - len(episodes), 1),
    }


def critic_metrics(episodes: Sequence[Sequence[Example]]) -> dict[str, float]:
    """Return the share of the returns' variance that the critic had predicted, unless they do not vary."""
    targets = [example.targets for examples in episodes for example in examples]
    returns_T, values_T = torch.cat([t.returns for t in targets]), torch.cat([t.old_values for t in targets])
    if (variance := returns_T.var(correction=0).item()) < _LEAST_VARIANCE:
        return {}
    return {"explained_variance": 1 - (returns_T - values_T).var(correction=0).item() / variance}


def update_metrics(reports: Sequence[MinibatchReport], in_half_precision: bool = False) -> dict[str, float]:
    """Return the means over the minibatches that were applied, and `replay_gap`.

    `replay_gap` is the largest difference between a log-probability from the rollout and the same one in the
    first minibatch. No weight has changed by then, so anything above rounding error is a fault. In half
    precision single tokens differ widely, so the mean difference is returned as well.
    """
    applied = [
        {
            **{name: column.mean().item() for name, column in report.record.metrics.items()},
            "entropy": report.record.outputs.entropies.mean().item(),
            "kl/step": approximate_kl(report.record.log_ratios).mean().item(),
            "grad_norm": report.grad_norm,
        }
        for report in reports
        if report.applied
    ]
    means = {key: fmean(metrics[key] for metrics in applied) for key in (applied[0] if applied else ())}
    largest = torch.finfo(torch.float32).max
    gaps = reports[0].record.log_ratios.abs().nan_to_num(nan=largest).double()
    return means | {
        "replay_gap": gaps.max().item(),
        **({"replay_gap/mean": gaps.mean().item()} if in_half_precision else {}),
        "skipped_updates": len(reports) - len(applied),
    }
