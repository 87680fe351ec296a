"""An episode as a sequence of decisions, for credit by turn. A decision is a turn that has an action."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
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
    places: list[tuple[int, int]]
    """How many earlier turns had a reward, even one of 0, and how many turns have passed since the last."""
    is_cut_off: bool
    """Whether only a time limit ended the episode, and no final reward stands for the rest of it."""

    @classmethod
    def of(cls, episode: Episode, gamma: float) -> Self:
        by_turn, final = [0.0] * len(episode.turns), 0.0
        for reward in episode.rewards:
            by_turn[-1 if reward.turn is None else reward.turn] += reward.value
            final += reward.value if reward.turn is None else 0.0
        actions, rewards, discounts = list[range](), list[float](), list[float]()
        rewarded = {reward.turn for reward in episode.rewards}
        places, stage, stage_start = [], 0, 0
        for turn, (span, value) in enumerate(zip(actions_by_turn(episode), by_turn, strict=True)):
            if turn - 1 in rewarded:
                stage, stage_start = stage + 1, turn
            if span:
                actions.append(span)
                rewards.append(value)
                discounts.append(gamma)
                places.append((stage, turn - stage_start))
            elif actions:
                rewards[-1] += discounts[-1] * value
                discounts[-1] *= gamma
        at_limit = episode.end in ("max_turns", "done") and episode.histories[-1].truncated
        # Without a discount, any value would be consistent for a state that the episode never leaves.
        return cls(actions, rewards, discounts, places, at_limit and not final and gamma < 1)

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


def relative_to_group(group: Sequence[Decisions], numbers: Sequence[Sequence[float]]) -> list[list[float]]:
    """From each decision's number, subtract the mean that the group's episodes had at the same place.

    An episode with no decision there gives its last one before it. So an extra look-up does not shift the
    comparison, and with only a final reward and no discount, the baseline is that of plain GRPO.
    """
    rows = list(zip(group, numbers, strict=True))
    baselines = {
        place: fmean(row[max(bisect_right(decisions.places, place) - 1, 0)] for decisions, row in rows)
        for place in {place for decisions in group for place in decisions.places}
    }
    return [[n - baselines[place] for n, place in zip(row, d.places, strict=True)] for d, row in rows]
