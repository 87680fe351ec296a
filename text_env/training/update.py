"""The one update: epochs of minibatches, each split into packs that fit in memory."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from accelerate import Accelerator
from torch import Tensor

from ..errors import TextEnvError
from ..models.policy import Context, Policy
from . import losses


@dataclass(frozen=True)
class Example:
    """One context, with an entry for each of its actions."""

    context: Context
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class UpdateOptions:
    mini_batch_size: int
    ppo_epochs: int
    temperature: float
    cliprange: float
    cliprange_value: float
    vf_coef: float
    max_grad_norm: float | None
    pack_tokens: int


class Update:
    def __init__(
        self,
        policy: Policy,
        optimizer: torch.optim.Optimizer,
        accelerator: Accelerator,
        options: UpdateOptions,
    ) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.accelerator = accelerator
        self.options = options

    def __call__(self, episodes: Sequence[Sequence[Example]], seed: int) -> dict[str, float]:
        """Train on episodes, each a list of its contexts. Returns means over the minibatches."""
        self.policy.eval()  # dropout would make the ratio differ from 1 before any weight has moved
        shuffler, size = random.Random(seed), self.options.mini_batch_size
        history = []
        for _ in range(self.options.ppo_epochs):
            order = shuffler.sample(episodes, len(episodes))
            for start in range(0, len(order), size):
                stats = self.backward(
                    [example for episode in order[start : start + size] for example in episode]
                )
                history.append(stats | {"grad_norm": self._apply()})
        applied = [stats for stats in history if stats["grad_norm"] < float("inf")]
        # With float16 the scaler finds its scale by overflowing, so there a lost step is no fault.
        if not applied and self.accelerator.scaler is None:
            raise TextEnvError(
                "No gradient of this step was finite, so none was applied. Try a lower learning rate."
            )
        keys = applied[0] if applied else {}
        means = {key: fmean(stats[key] for stats in applied) for key in keys}
        skipped = len(history) - len(applied)
        return means | {"replay_gap": history[0]["replay_gap"], "skipped_updates": skipped}

    def backward(self, minibatch: Sequence[Example]) -> dict[str, float]:
        """Accumulate the gradient of a minibatch's mean loss. How it is packed makes no difference."""
        options = self.options
        tokens = sum(len(example.context.actions) for example in minibatch)
        stats: dict[str, float] = defaultdict(float)
        for indices in self.policy.packs([example.context for example in minibatch], options.pack_tokens):
            pack = [minibatch[index] for index in indices]
            old_logprobs, old_values, advantages, returns = (
                torch.cat([getattr(example, column) for example in pack])
                for column in ("logprobs", "values", "advantages", "returns")
            )
            logprobs, values, entropies = self.policy(
                [example.context for example in pack], options.temperature
            )
            policy_loss, clipped = losses.policy_loss(logprobs, old_logprobs, advantages, options.cliprange)
            value_loss, value_clipped = losses.value_loss(
                values, old_values, returns, options.cliprange_value
            )
            self.accelerator.backward((policy_loss + options.vf_coef * value_loss).sum() / tokens)

            by_token = {
                "loss/policy": policy_loss,
                "loss/value": value_loss,
                "clipped/policy": clipped,
                "clipped/value": value_clipped,
                "entropy": entropies,
                "kl/step": losses.approximate_kl(logprobs, old_logprobs),
            }
            for key, column in by_token.items():
                stats[key] += column.sum().item() / tokens
            gap = (logprobs - old_logprobs).abs().max().nan_to_num(nan=torch.finfo(logprobs.dtype).max)
            stats["replay_gap"] = max(stats["replay_gap"], gap.item())
        return dict(stats)

    def _apply(self) -> float:
        """Step the optimiser, unless the gradient is not finite. Returns its norm before clipping."""
        limit = self.options.max_grad_norm or float("inf")
        norm = float(self.accelerator.clip_grad_norm_(self.policy.parameters(), limit))
        if norm < float("inf") or self.accelerator.scaler is not None:  # a scaler does its own skipping
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
