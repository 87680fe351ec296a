"""PPO and GRPO with a turn as the unit of time. The tokens of a turn share its advantage."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from ..errors import TextEnvError
from ..records.episode import Episode
from .actions import read_column, rounding_error
from .advantages import RunningMoments
from .algorithm import Advantages, Group
from .decisions import Decisions, relative_to_group
from .grpo import GRPO, total_kls, varies
from .ppo import OTHER_CREDIT, PPO


@dataclass
class TurnPPO(PPO):
    """`gamma` and `lam` count turns. A turn's value is that of its first action."""

    episodes_per_problem: int = 1
    """Above 1, a group's mean advantage is a further baseline. It removes luck that the critic cannot see."""
    returns: RunningMoments = field(default_factory=RunningMoments)
    """The statistics of all discounted returns so far. The critic predicts a return's standard score."""

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[Advantages]:
        """Subtract the KL penalty, run GAE, and standardise the result over all decisions."""
        timelines = [[Decisions.of(episode, self.gamma) for episode in group] for group in groups]
        # The critic's predictions are in the units that it was last trained in.
        trained_in = replace(self.returns) if self.returns.count else self.returns
        self.returns.update([value for group in timelines for d in group for value in d.returns()])
        moments, estimates = RunningMoments(), list[tuple[Decisions, list[float], list[float]]]()
        for group, decisions in zip(groups, timelines, strict=True):
            pairs = (self._estimate(e, d, trained_in, kl_coef) for e, d in zip(group, decisions, strict=True))
            rows, targets = zip(*pairs, strict=True)
            advantages = relative_to_group(decisions, rows) if len(group) > 1 else rows
            moments.update([advantage for row in advantages for advantage in row])
            estimates += zip(decisions, advantages, targets, strict=True)
        rounding = max(rounding_error(episode) for group in groups for episode in group)
        std = moments.std if moments.std > rounding else math.inf
        return [
            Advantages(d.per_action([(a - moments.mean) / std for a in row]), d.per_action(returns))
            for d, row, returns in estimates
        ]

    def _estimate(
        self, episode: Episode, decisions: Decisions, trained_in: RunningMoments, kl_coef: float
    ) -> tuple[list[float], list[float]]:
        """Return each decision's advantage in the units of the reward, and the critic's target."""
        mean, scale = self.returns.mean, self.returns.scale
        if kl_coef:
            kls = read_column(episode, "kls").tolist()
            penalties = (kl_coef * scale * sum(kls[span.start : span.stop]) for span in decisions.actions)
            decisions.rewards[:] = [r - p for r, p in zip(decisions.rewards, penalties, strict=True)]
        predicted = read_column(episode, "values").tolist()
        values = [trained_in.mean + trained_in.scale * predicted[span.start] for span in decisions.actions]
        advantages = decisions.gae(values, self.lam)
        return advantages, [(value + a - mean) / scale for value, a in zip(values, advantages, strict=True)]

    def state(self) -> Any:
        return {"turn_returns": asdict(self.returns)}

    def load_state(self, state: Any) -> None:
        if "turn_returns" not in state:
            raise TextEnvError(OTHER_CREDIT)
        self.returns = RunningMoments(**state["turn_returns"])


@dataclass
class TurnGRPO(GRPO):
    """Compares the discounted return from each decision with the group's at the same place."""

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
        timelines = [Decisions.of(episode, self.gamma) for episode in group]
        return relative_to_group(timelines, [decisions.returns() for decisions in timelines])
