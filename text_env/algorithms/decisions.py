"""An episode as a sequence of decisions, for credit by turn. A decision is a turn that has an action."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..records.episode import Episode
from .actions import actions_by_turn


@dataclass(frozen=True)
class Decisions:
    """Each list has one entry per decision. A forced turn counts towards the decision before it."""

    actions: list[range]
    rewards: list[float]
    """The discounted rewards from the decision until the next one."""
    discounts: list[float]
    """The discount from the decision to the next one."""
    is_cut_off: bool
    """Whether only a time limit ended the episode, and no final reward stands for the rest of it."""

    @classmethod
    def of(cls, episode: Episode, gamma: float) -> Self:
        by_turn, final = [0.0] * len(episode.turns), 0.0
        for reward in episode.rewards:
            by_turn[-1 if reward.turn is None else reward.turn] += reward.value
            final += reward.value if reward.turn is None else 0.0
        actions, rewards, discounts = list[range](), list[float](), list[float]()
        for span, value in zip(actions_by_turn(episode), by_turn, strict=True):
            if span:
                actions.append(span)
                rewards.append(value)
                discounts.append(gamma)
            elif actions:
                rewards[-1] += discounts[-1] * value
                discounts[-1] *= gamma
        at_limit = episode.end in ("max_turns", "done") and episode.histories[-1].truncated
        # Without a discount, any value would be consistent for a state that the episode never leaves.
        return cls(actions, rewards, discounts, at_limit and not final and gamma < 1)

    def returns(self) -> list[float]:
        """Return the discounted sum of the rewards from each decision to the end of the episode."""
        return self.gae([0.0] * len(self.rewards), lam=1.0)

    def gae(self, values: Sequence[float], lam: float) -> list[float]:
        """Return the generalised advantage estimates (Schulman et al. 2016, equation 16).

        After a cut-off, the estimate is bootstrapped (Pardo et al. 2018). The model never sees the state
        after its last turn, so the value of the state before that turn stands for it.
        """
        advantages, advantage, next_value = [], 0.0, values[-1] if self.is_cut_off else 0.0
        for reward, discount, value in zip(
            self.rewards[::-1], self.discounts[::-1], values[::-1], strict=True
        ):
            delta = reward + discount * next_value - value
            advantage = delta + discount * lam * advantage
            advantages.append(advantage)
            next_value = value
        return advantages[::-1]

    def per_action(self, numbers: Sequence[float]) -> Tensor:
        """Give each action the number of its decision."""
        result = [0.0] * max(span.stop for span in self.actions)
        for span, number in zip(self.actions, numbers, strict=True):
            result[span.start : span.stop] = [number] * len(span)
        return torch.tensor(result)
