"""Corrects for a sampler that is not the policy in training, with truncated importance sampling.

A vLLM server rounds differently, and with overlap it has older weights. So one pass of the trainer supplies
the old log-probabilities and the values, and each action's advantage is weighted by the ratio of the
trainer's probability to the sampler's (Yao et al. 2025). For a clipped surrogate, that weights the loss.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...algorithms.actions import contexts_of, read_column, write_column
from ...config.groups import OffPolicySettings
from ...records.episode import Episode
from .update import Update


class Correction:
    """The local engine samples from the policy itself, so this base class changes nothing."""

    def measure(self, episodes: Sequence[Episode], version: int) -> dict[str, float | None]:
        """Give the episodes the log-probabilities and values of the policy, which has `version`."""
        return {}

    def weights(self, episode: Episode) -> Tensor | float:
        return 1.0


class ImportanceSampling(Correction):
    def __init__(self, settings: OffPolicySettings, update: Update, is_exact: bool) -> None:
        """`is_exact` says that the sampler and the trainer both compute in float32."""
        self._settings, self._update, self._is_exact = settings, update, is_exact

    def measure(self, episodes: Sequence[Episode], version: int) -> dict[str, float | None]:
        outputs = self._update.evaluate([contexts_of(episode) for episode in episodes])
        for episode, (logprobs_T, values_T, _) in zip(episodes, outputs, strict=True):
            write_column(episode, "sampler_logprobs", read_column(episode, "logprobs"))
            write_column(episode, "logprobs", logprobs_T)
            write_column(episode, "values", values_T)
        gaps = [_log_ratios(episode).abs().nan_to_num(torch.finfo().max).double() for episode in episodes]
        ratios_T = torch.cat([self.weights(episode) for episode in episodes])
        staleness = [version - (episode.policy_version or 0) for episode in episodes]
        metrics: dict[str, float | None] = {
            "sampling/sampling_logp_difference/mean": torch.cat(gaps).mean().item(),
            "sampling/sampling_logp_difference/max": torch.cat(gaps).max().item(),
            "sampling/importance_sampling_ratio/min": ratios_T.min().item(),
            "sampling/importance_sampling_ratio/mean": ratios_T.mean().item(),
            "sampling/importance_sampling_ratio/max": ratios_T.max().item(),
            "sampling/staleness": max(staleness),
        }
        # Only an episode from the current weights should replay exactly.
        fresh = [gap for gap, age in zip(gaps, staleness, strict=True) if not age]
        metrics["replay_gap"] = torch.cat(fresh).max().item() if fresh else None
        if not self._is_exact:
            metrics["replay_gap/mean"] = torch.cat(fresh).mean().item() if fresh else None
        return metrics

    def weights(self, episode: Episode) -> Tensor:
        settings, log_ratios_T = self._settings, _log_ratios(episode)
        if not settings.correction:
            return torch.ones_like(log_ratios_T)
        if settings.mode.startswith("sequence"):
            log_ratios_T = log_ratios_T.sum().expand_as(log_ratios_T)
        ratios_T, low, high = log_ratios_T.exp(), settings.clip_min or 0.0, settings.clip_max or math.inf
        if settings.mode.endswith("mask"):
            return ratios_T.where((low <= ratios_T) & (ratios_T <= high), 0.0)
        return ratios_T.clamp(low, high)


def _log_ratios(episode: Episode) -> Tensor:
    return read_column(episode, "logprobs") - read_column(episode, "sampler_logprobs")
