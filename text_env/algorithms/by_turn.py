"""PPO and GRPO with a turn as the unit of time. The tokens of a turn share its advantage."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from ..errors import TextEnvError
from .actions import read_column, rounding_error
from .advantages import RunningMoments
from .algorithm import Advantages, Group
from .decisions import Decisions
from .grpo import GRPO, total_kls, varies
from .ppo import OTHER_CREDIT, PPO


@dataclass
class TurnPPO(PPO):
    """`gamma` and `lam` count turns. A turn's value is that of its first action."""

    returns: RunningMoments = field(default_factory=RunningMoments)
    """The statistics of all discounted returns so far. The critic predicts a return's standard score."""

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        """Subtract the KL penalty, run GAE, and standardise the result over all decisions."""
        episodes = [episode for group in groups for episode in group]
        timelines = [Decisions.of(episode, self.gamma) for episode in episodes]
        # The critic's predictions are in the units that it was last trained in.
        trained_in = replace(self.returns) if self.returns.count else self.returns
        self.returns.update([value for decisions in timelines for value in decisions.returns()])
        mean, scale, moments, estimates = self.returns.mean, self.returns.scale, RunningMoments(), []
        for episode, decisions in zip(episodes, timelines, strict=True):
            if kl_coef:
                kls = read_column(episode, "kls").tolist()
                penalties = (kl_coef * scale * sum(kls[s.start : s.stop]) for s in decisions.actions)
                decisions.rewards[:] = [r - p for r, p in zip(decisions.rewards, penalties, strict=True)]
            predicted, old_mean, old_scale = (
                read_column(episode, "values").tolist(),
                trained_in.mean,
                trained_in.scale,
            )
            values = [old_mean + old_scale * predicted[span.start] for span in decisions.actions]
            moments.update(advantages := decisions.gae(values, self.lam))
            targets = [(value + a - mean) / scale for value, a in zip(values, advantages, strict=True)]
            estimates.append((decisions, advantages, targets))
        std = moments.std if moments.std > max(map(rounding_error, episodes)) else math.inf
        return [
            Advantages(d.per_action([(a - moments.mean) / std for a in advantages]), d.per_action(targets))
            for d, advantages, targets in estimates
        ]

    def state(self) -> Any:
        return {"turn_returns": asdict(self.returns)}

    def load_state(self, state: Any) -> None:
        if "turn_returns" not in state:
            raise TextEnvError(OTHER_CREDIT)
        self.returns = RunningMoments(**state["turn_returns"])


@dataclass
class TurnGRPO(GRPO):
    """Compares the discounted return from each decision with the group's, after equally many decisions."""

    gamma: float = 1.0

    def varies(self, group: Group) -> bool:
        """Equal scores may have come sooner or later."""
        if len(group) < 2:
            return False
        return varies(group) or max(abs(x) for row in self._gaps(group) for x in row) > max(
            map(rounding_error, group)
        )

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        advantages = []
        for group in groups:
            gaps = self._gaps(group)
            spread = math.sqrt(fmean(fmean(gap**2 for gap in row) for row in gaps))
            std = self.divisor(spread) if self.varies(group) else math.inf
            kls = total_kls(group) if kl_coef else [0.0] * len(group)
            for episode, row, kl in zip(group, gaps, kls, strict=True):
                numbers = [gap / std - kl_coef * (kl - fmean(kls)) for gap in row]
                advantages_T = Decisions.of(episode, self.gamma).per_action(numbers)
                advantages.append(Advantages(advantages_T, masked=self.masks(episode)))
        return advantages

    def _gaps(self, group: Group) -> list[list[float]]:
        """Return each decision's return minus the baseline. An episode that has ended keeps its last return.

        With only a final reward and no discount, every decision therefore has the baseline of plain GRPO.
        """
        returns = [Decisions.of(episode, self.gamma).returns() for episode in group]
        steps = range(max(map(len, returns)))
        baselines = [fmean(row[min(step, len(row) - 1)] for row in returns) for step in steps]
        return [
            [value - baseline for value, baseline in zip(row, baselines, strict=False)] for row in returns
        ]
