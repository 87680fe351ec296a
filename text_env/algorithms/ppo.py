"""Proximal policy optimisation (Schulman et al. 2017), with a critic and GAE over the model's tokens."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

import torch
from pydantic import TypeAdapter

from ..errors import TextEnvError
from ..models.policy import PolicyOutputs
from ..records.episode import Episode
from .actions import read_column, rewards_by_action, rounding_error
from .advantages import RunningMoments, gae
from .algorithm import Advantages, Algorithm, Group, Loss, Targets
from .losses import value_loss

OTHER_CREDIT = (
    "A resumed run cannot switch between credit by token and by turn, because its critic was trained for one "
    "of them. Start a new run from its model."
)


@dataclass
class RewardNormaliser:
    """Scales rewards and subtracts a baseline, using statistics of all episodes so far.

    An episode is cut into stages. A stage ends at each turn that has a reward, even a reward of 0, and at
    the episode's last action. An episode with only a final reward therefore has one stage.
    """

    stages: list[RunningMoments] = field(default_factory=lambda: [RunningMoments()])
    """For each stage, the statistics of the reward-to-go: the sum of the rewards that are still to come.

    In stage 0 that is the episode's whole score.
    """

    rounding: float = 0.0
    """The largest rounding error that a score may have had."""

    @property
    def scale(self) -> float:
        """The divisor of rewards. It is the standard deviation of the scores, unless that is misleading.

        Rewards can cancel, and leave scores that vary far less than the rewards-to-go of later stages.
        Dividing by that would inflate the advantages. Scores that never varied are divided by their size.
        """
        scores, widest = self.stages[0], max(moments.std for moments in self.stages)
        if scores.std > self.rounding:
            return max(scores.scale, widest / 10)
        return size if (size := max(abs(scores.mean), widest)) > self.rounding else 1.0

    def update(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self.rounding = max(self.rounding, rounding_error(episode))
            rewards_to_go = list(accumulate(reversed(rewards_by_action(episode).values())))[::-1]
            self.stages += [RunningMoments() for _ in rewards_to_go[len(self.stages) :]]
            for moments, reward_to_go in zip(self.stages, rewards_to_go, strict=False):
                moments.update([reward_to_go])

    def normalise(self, episode: Episode, subtract_baseline: bool) -> list[float]:
        """Return one reward per action, divided by `scale`.

        The baseline of an action is the mean reward-to-go of its stage. Without it, rewards that every
        episode collects would make early actions look good and late ones bad, until the critic caught up.

        GAE takes rewards and not returns, so the reward that ends stage k is shifted by
        `baseline[k + 1] - baseline[k]`, where the baseline after the last stage is 0. These shifts cancel
        in a sum, so that the return of an action in stage k is lowered by exactly `baseline[k]`.
        """
        rewarded = rewards_by_action(episode)
        baselines = [moments.mean * subtract_baseline for moments in self.stages[: len(rewarded)]]
        baselines += [0.0] * (len(rewarded) + 1 - len(baselines))
        rewards, scale = [0.0] * (max(rewarded) + 1), self.scale
        for stage, (action, reward) in enumerate(rewarded.items()):
            rewards[action] = (reward - baselines[stage] + baselines[stage + 1]) / scale
        return rewards


@dataclass
class PPO(Algorithm):
    gamma: float = 1.0
    lam: float = 1.0
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    epsilon_high: float | None = None
    entropy_coef: float = 0.0
    normaliser: RewardNormaliser = field(default_factory=RewardNormaliser)
    needs_critic = True

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        """Normalise the rewards, subtract the KL penalty, run GAE, and centre the result over all actions.

        The advantages are not divided by their standard deviation. Once nearly every episode succeeds, that
        would magnify the critic's errors to the size of a real signal.
        """
        episodes = [episode for group in groups for episode in group]
        self.normaliser.update(episodes)
        estimates = []
        for episode in episodes:
            # With a discount the baseline's shifts would not cancel, and would favour long or short episodes.
            rewards_T = torch.tensor(self.normaliser.normalise(episode, subtract_baseline=self.gamma == 1))
            if kl_coef:
                rewards_T -= kl_coef * read_column(episode, "kls")
            values_T = read_column(episode, "values")
            advantages_T = gae(rewards_T, values_T, self.gamma, self.lam)
            estimates.append(Advantages(advantages_T, returns=advantages_T + values_T))
        mean = torch.cat([estimate.advantages for estimate in estimates]).mean()
        return [Advantages(estimate.advantages - mean, estimate.returns) for estimate in estimates]

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Loss:
        """Add the critic's loss to the clipped surrogate."""
        surrogate = super().loss(outputs, targets)
        loss_T, clipped_T = value_loss(
            outputs.values, targets.old_values, targets.returns, self.cliprange_value
        )
        metrics = surrogate.metrics | {"loss/value": loss_T, "clipped/value": clipped_T}
        return Loss(surrogate.per_action + self.vf_coef * loss_T, metrics)

    def state(self) -> Any:
        return asdict(self.normaliser)

    def load_state(self, state: Any) -> None:
        if "turn_returns" in state:
            raise TextEnvError(OTHER_CREDIT)
        self.normaliser = TypeAdapter(RewardNormaliser).validate_python(state)
