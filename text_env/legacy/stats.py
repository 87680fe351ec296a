"""The statistics that `step` returns, under trl 0.11.4's keys."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.policy import Context
from ..training.update.update import LossRecord, MinibatchReport
from .advantages import variance

_BINS = 32  # wandb logs an array of up to this size as a list, and a larger one as a histogram.
_MIN_RELATIVE_WIDTH = 1e-6


def rollout_stats(
    episodes: Sequence[Sequence[Context]],
    scores_B: Tensor,
    logprobs_T: Tensor,
    reference_T: Tensor,
    kls_T: Tensor,
    kl_coef: float,
) -> dict[str, Any]:
    sizes = [sum(len(context.actions) for context in contexts) for contexts in episodes]
    kls_B = torch.stack([part.sum() for part in kls_T.split(sizes)])
    return {
        "objective/kl": kls_B.mean().item(),
        "objective/kl_dist": kls_B.cpu().numpy(),
        "objective/logprobs": _by_position(episodes, logprobs_T),
        "objective/ref_logprobs": _by_position(episodes, reference_T),
        "objective/kl_coef": kl_coef,
        "objective/entropy": -logprobs_T.sum().item() / len(episodes),
        "ppo/mean_non_score_reward": -kl_coef * kls_T.mean().item(),
        "ppo/mean_scores": scores_B.mean().item(),
        "ppo/std_scores": variance(scores_B).sqrt().item(),
    }


def length_stats(name: str, rows: Sequence[Tensor]) -> dict[str, Any]:
    lengths = torch.tensor([torch.as_tensor(row).numel() for row in rows], dtype=torch.float32)
    return {
        f"tokens/{name}_len_mean": lengths.mean().item(),
        f"tokens/{name}_len_std": variance(lengths).sqrt().item(),
        f"tokens/{name}_dist": lengths.numpy(),
    }


def update_stats(reports: Sequence[MinibatchReport], vf_coef: float) -> dict[str, Any]:
    """Return means over the minibatches, and the advantage and ratio of every token in every minibatch."""
    rows = [_minibatch_stats(report.record, vf_coef) for report in reports]
    stats: dict[str, Any] = {f"ppo/{key}": fmean(row[key].item() for row in rows) for key in rows[0]}
    returns_var = stats["ppo/returns/var"]
    stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / returns_var if returns_var else 0.0
    stats["ppo/policy/advantages"] = torch.cat([r.record.targets.advantages for r in reports]).cpu().numpy()
    stats["ppo/policy/ratio"] = torch.cat([r.record.log_ratios for r in reports]).exp().cpu().numpy()
    return stats


def _minibatch_stats(record: LossRecord, vf_coef: float) -> dict[str, Tensor]:
    outputs, targets, metrics = record.outputs, record.targets, record.metrics
    return {
        "loss/policy": metrics["loss/policy"].mean(),
        "loss/value": metrics["loss/value"].mean(),
        "loss/total": (metrics["loss/policy"] + vf_coef * metrics["loss/value"]).mean(),
        "policy/entropy": outputs.entropies.mean(),
        "policy/approxkl": record.log_ratios.square().mean() / 2,
        "policy/policykl": -record.log_ratios.mean(),
        "policy/clipfrac": metrics["clipped/policy"].mean(),
        "policy/advantages_mean": targets.advantages.mean(),
        "returns/mean": targets.returns.mean(),
        "returns/var": variance(targets.returns),
        "val/vpred": outputs.values.mean(),
        "val/error": (outputs.values - targets.returns).square().mean(),
        "val/clipfrac": metrics["clipped/value"].mean(),
        "val/mean": targets.old_values.mean(),
        "val/var": variance(targets.old_values),
    }


def _by_position(episodes: Sequence[Sequence[Context]], numbers_T: Tensor) -> Any:
    """Return a table with one row per episode, in which column `i` is for token `i + 1`.

    Tokens that are not trained get 0.
    """
    cells = [(row, i - 1) for row, contexts in enumerate(episodes) for c in contexts for i in c.actions]
    table = torch.zeros(len(episodes), max(len(c.token_ids) for contexts in episodes for c in contexts) - 1)
    table[tuple(torch.tensor(cells).T)] = numbers_T.to(table)
    return table.numpy()


def for_wandb(value: Any) -> Any:
    """Return a large array as a histogram of its finite entries, and any other value as it is.

    wandb's own conversion raises if an entry is not finite, or if all entries are equal but for rounding.
    """
    import wandb

    array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
    if not isinstance(array, np.ndarray) or array.size <= _BINS or array.dtype.kind not in "biuf":
        return value
    finite = array[np.isfinite(array)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    high = max(high, low + _MIN_RELATIVE_WIDTH * (abs(low) or 1))
    return wandb.Histogram(np_histogram=np.histogram(finite, np.linspace(low, high, _BINS + 1)))
