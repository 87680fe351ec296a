"""The coefficient of the KL penalty, and the KL estimate that is logged as `kl/step`.

The penalty itself uses the plain log-ratio to the reference model: see `training/update/kl_penalty.py`.
"""

from dataclasses import dataclass

from torch import Tensor


def approximate_kl(log_ratio_T: Tensor) -> Tensor:
    """Estimate KL(old, new) as r - 1 - log r. This "k3" estimator is unbiased and never negative."""
    return log_ratio_T.expm1() - log_ratio_T


@dataclass
class KLController:
    """The coefficient of the KL penalty. With a target it adapts, as in Ziegler et al. 2019, section 2.2."""

    value: float
    target: float | None = None
    """The KL to aim for, in nats per episode."""
    horizon: float = 10_000
    """The coefficient changes by at most about a fifth over this many episodes."""

    def update(self, current: float, n_steps: int) -> None:
        """Adapt the coefficient after `n_steps` episodes with a mean KL of `current`."""
        if self.target is not None:
            error = min(max(current / self.target - 1, -0.2), 0.2)
            self.value *= 1 + error * min(n_steps / self.horizon, 1)
