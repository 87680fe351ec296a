"""Group relative policy optimisation (Shao et al. 2024). An episode's baseline is the mean of its group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev, stdev
from typing import Literal

import torch

from ..models.policy import PolicyOutputs
from ..records.episode import Episode
from .actions import read_column, rounding_error
from .algorithm import Advantages, Algorithm, Group, Loss, PackLayout, Targets
from .losses import cispo_loss

_LOGPROB_ROUNDING = 1e-4
_STD_EPSILON = 1e-4
_TRUNCATIONS = "max_new_tokens", "max_length"


@dataclass
class GRPO(Algorithm):
    episodes_per_problem: int = 4
    cliprange: float = 0.2
    keeps_equal_groups: bool = False
    """A group with equal scores teaches nothing about the task. It has only a KL penalty and an entropy."""
    epsilon_high: float | None = None
    entropy_coef: float = 0.0
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    mask_truncated_completions: bool = False
    max_rounds: int = 1
    """Above 1, groups with equal scores are replaced, as in DAPO's dynamic sampling (Yu et al. 2025)."""
    groups_per_step: int = 1
    episodes_per_minibatch: int = 1
    max_actions: int = 1
    """The most actions that an episode can have."""
    _batch_std: float = 1.0

    def more_problems(self, groups: Sequence[Group], rounds: int) -> int:
        return self.groups_per_step - sum(map(self.varies, groups)) if rounds < self.max_rounds else 0

    def select(self, groups: Sequence[Group]) -> tuple[list[Group], dict[str, float]]:
        comparable = [group for group in groups if len(group) > 1]
        varied = list(filter(self.varies, comparable))
        if varied:  # The groups that are about to be left out count towards this too.
            self._batch_std = stdev(episode.score or 0.0 for group in groups for episode in group)
        metrics: dict[str, float] = {"groups": len(groups), "groups/equal": len(comparable) - len(varied)}
        return comparable if self.keeps_equal_groups else varied, metrics

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        """Give every action of an episode the same advantage.

        It is the scaled score, minus the KL penalty of the whole episode, and then centred within the group.
        """
        advantages = []
        for group in groups:
            scores = [episode.score or 0.0 for episode in group]
            std = self.divisor(pstdev(scores)) if varies(group) else math.inf
            penalties = [kl_coef * kl for kl in total_kls(group)] if kl_coef else [0.0] * len(group)
            rewards = [score / std - penalty for score, penalty in zip(scores, penalties, strict=True)]
            for episode, reward in zip(group, rewards, strict=True):
                advantages_T = torch.full_like(read_column(episode, "logprobs"), reward - fmean(rewards))
                advantages.append(Advantages(advantages_T, masked=self.masks(episode)))
        return advantages

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Loss:
        if self.loss_type != "cispo":
            return super().loss(outputs, targets)
        assert self.epsilon_high is not None
        loss_T, capped_T = cispo_loss(
            outputs.logprobs, targets.old_logprobs, targets.advantages, self.epsilon_high
        )
        return Loss(loss_T, {"loss/policy": loss_T, "clipped/policy": capped_T})

    def pack_loss(self, outputs: PolicyOutputs, targets: Targets, layout: PackLayout) -> Loss:
        """Apply `importance_sampling_level`, and weight the actions as `loss_type` says."""
        if self.importance_sampling_level == "sequence":
            # Each action gets the geometric mean of its context's ratios, as in GSPO (Zheng et al. 2025).
            log_ratios = (outputs.logprobs - targets.old_logprobs).split(layout.context_actions)
            mean_T = torch.cat([part.mean().expand_as(part) for part in log_ratios])
            targets = targets._replace(old_logprobs=outputs.logprobs - mean_T)
        loss = self.loss(outputs, targets)
        if self.loss_type in ("dapo", "cispo"):
            return loss
        # An episode's sum is divided by its own length, or by a constant in Dr. GRPO (Liu et al. 2025).
        lengths = [n if self.loss_type == "grpo" else self.max_actions for n in layout.episode_actions]
        weights = [layout.minibatch_actions / (self.episodes_per_minibatch * length) for length in lengths]
        parts = zip(weights, loss.per_action.split(layout.context_actions), strict=True)
        loss_T = torch.cat([weight * part for weight, part in parts])
        return Loss(loss_T, loss.metrics | {"loss/policy": loss_T})

    def varies(self, group: Group) -> bool:
        return varies(group)

    def masks(self, episode: Episode) -> bool:
        return self.mask_truncated_completions and episode.end in _TRUNCATIONS

    def divisor(self, group_std: float) -> float:
        if self.scale_rewards == "group":
            return group_std
        return self._batch_std + _STD_EPSILON if self.scale_rewards == "batch" else 1.0


def total_kls(group: Group) -> list[float]:
    """Return each episode's KL, or zeros while that is only rounding error, which Adam would magnify."""
    kls = [read_column(episode, "kls") for episode in group]
    is_rounding = all(kls_T.abs().max() < _LOGPROB_ROUNDING for kls_T in kls)
    return [0.0 if is_rounding else kls_T.sum().item() for kls_T in kls]


def varies(group: Group) -> bool:
    """Whether a group's scores differ by more than rounding."""
    scores = [episode.score or 0.0 for episode in group]
    return len(group) > 1 and max(scores) - min(scores) > max(map(rounding_error, group))
