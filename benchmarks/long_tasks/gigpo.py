"""Group-in-group policy optimisation (Feng et al. 2025, arXiv 2505.10978): GRPO with credit for each turn."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

import torch

from text_env.algorithms.actions import rewards_by_action
from text_env.algorithms.algorithm import Advantages, Group
from text_env.algorithms.grpo import GRPO, varies
from text_env.records.episode import Episode


@dataclass(frozen=True)
class _Turn:
    state: Hashable
    """What the model saw before the turn: the tokens of its context."""
    actions: int
    earned_before: float
    stage: int
    """The number of earlier turns that had a reward."""
    discounted_return: float


@dataclass
class GiGPO(GRPO):
    """Adds two terms to GRPO's advantage, which compare turns instead of episodes.

    The first compares a turn with the group's other turns from the same state, by their discounted returns.
    The second takes back the credit for rewards that came before the turn, which it cannot have caused.
    """

    context_discount: float = 0.95
    """The discount at each context reset. It tells an early visit to a state from a later one.

    A state cannot recur within one context, and a discount for each turn would only punish look-ups there.
    """

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        credits = [credit for group in groups for credit in self._credits(group)]
        return [
            Advantages(estimate.advantages + credit_T, masked=estimate.masked)
            for estimate, credit_T in zip(super().advantages(groups, kl_coef), credits, strict=True)
        ]

    def _credits(self, group: Group) -> list[torch.Tensor]:
        scores = [episode.score or 0.0 for episode in group]
        scale = self._scale(scores) if varies(group) else math.inf
        episodes = [_turns(episode, self.context_discount) for episode in group]
        returns_by_state, earned_by_stage = defaultdict(list), defaultdict(list)
        for turns in episodes:
            for turn in turns:
                returns_by_state[turn.state].append(turn.discounted_return)
            for stage, earned in {turn.stage: turn.earned_before for turn in turns}.items():
                earned_by_stage[stage].append(earned)

        def credit(turn: _Turn) -> float:
            from_state = turn.discounted_return - fmean(returns_by_state[turn.state])
            return (from_state - (turn.earned_before - fmean(earned_by_stage[turn.stage]))) / scale

        return [
            torch.tensor([c for turn in turns for c in [credit(turn)] * turn.actions]) for turns in episodes
        ]


def _turns(episode: Episode, discount: float) -> list[_Turn]:
    """Return the turns in which the model acted. A forced token splits a turn in two."""
    states, sizes, contexts = [], [], []
    for context, history in enumerate(episode.histories):
        seen: tuple[int, ...] = ()
        for segment in history.segments:
            if segment.source == "model" and segment.token_ids:
                states.append(seen)
                sizes.append(len(segment.token_ids))
                contexts.append(context)
            seen += tuple(segment.token_ids)
    by_action = rewards_by_action(episode)
    last_actions = [end - 1 for end in accumulate(sizes)]
    rewards = [by_action.get(action, 0.0) for action in last_actions]
    returns = rewards[:]
    for index in reversed(range(len(returns) - 1)):
        returns[index] += discount ** (contexts[index + 1] - contexts[index]) * returns[index + 1]
    stages = accumulate((action in by_action for action in last_actions), initial=0)
    return list(map(_Turn, states, sizes, accumulate(rewards, initial=0.0), stages, returns))
