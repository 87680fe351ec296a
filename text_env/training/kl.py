"""The reference policy, and the weight of the penalty for leaving it."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor

from ..models.policy import Context, Policy


@dataclass
class KLController:
    """Fixed, or with a target adaptive (Ziegler et al. 2019, section 2.2)."""

    value: float
    target: float | None = None
    """Nats an episode."""
    horizon: float = 10_000
    """The weight changes by at most about a fifth over this many episodes."""

    def update(self, current: float, n_steps: int) -> None:
        """`current` is the mean KL of the last `n_steps` episodes."""
        if self.target is not None:
            error = min(max(current / self.target - 1, -0.2), 0.2)
            self.value *= 1 + error * min(n_steps / self.horizon, 1)


class Reference:
    """The policy as RL began. Under a fresh adapter that is the same weights with the adapter off."""

    def __init__(self, policy: Policy, fresh_adapter: bool) -> None:
        self._policy = policy if fresh_adapter else copy.deepcopy(policy).requires_grad_(False)
        self._as_it_began = policy.model.disable_adapter if fresh_adapter else nullcontext

    def logprobs(self, contexts: Sequence[Context], temperature: float, pack_tokens: int) -> list[Tensor]:
        with self._as_it_began():
            return [scores.logprobs for scores in self._policy.score(contexts, temperature, pack_tokens)]
