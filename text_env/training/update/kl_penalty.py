"""The KL penalty of a run: its reference model, its coefficient, and the KL of each sampled token."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from ...algorithms.actions import contexts_of, read_column, write_column
from ...algorithms.kl import KLController
from ...config.groups import KLSettings
from ...models.policy import Context, Policy
from ...models.shards import is_sharded, local
from ...records.episode import Episode
from .. import signals
from .update import REFERENCE, Update


class Reference:
    """A frozen policy. With `adapter_off`, it is the policy in training with its LoRA adapter disabled.

    `policy` gives the reference's outputs only inside `with reference.active()`.
    """

    def __init__(self, policy: Policy, adapter_off: bool) -> None:
        self.policy = policy
        self.active = policy.model.disable_adapter if adapter_off else nullcontext
        self.frozen: dict[str, Tensor] = {}

    @classmethod
    def snapshot(cls, policy: Policy) -> Self:
        """Freeze the policy as it is now. Only trainable weights are copied, such as a LoRA adapter."""
        reference = cls(policy, adapter_off=False)
        trainable = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        reference.frozen = {name: weight.detach().clone() for name, weight in trainable.items()}
        reference.active = partial(
            _swapped, [(trainable[name], reference.frozen[name]) for name in trainable]
        )
        return reference

    def logprobs(self, contexts: Sequence[Context], temperature: float, pack_tokens: int) -> list[Tensor]:
        with self.active():
            return [outputs.logprobs for outputs in self.policy.evaluate(contexts, temperature, pack_tokens)]

    @torch.no_grad()
    def exact_kl(self, policy: Policy, contexts: Sequence[Context], pack_tokens: int) -> list[Tensor]:
        """Return KL(policy, reference) over the whole vocabulary at each action, at temperature 1."""
        kls: dict[int, Tensor] = {}
        for indices in (self.policy if policy.fast else policy).packs(contexts, pack_tokens):
            pack, parts = [contexts[index] for index in indices], []
            policy_states = policy.states(pack).split(policy.logit_rows)
            with self.active():
                reference_states = self.policy.states(pack).split(policy.logit_rows)
            for policy_TD, reference_TD in zip(policy_states, reference_states, strict=True):
                logprobs_TV = policy.distribution(policy_TD, 1)
                with self.active():
                    reference_TV = self.policy.distribution(reference_TD, 1).to(logprobs_TV)
                parts.append((logprobs_TV.exp() * (logprobs_TV - reference_TV)).nansum(-1))
            kls.update(zip(indices, torch.cat(parts).split([len(c.actions) for c in pack]), strict=True))
        return [kls[index] for index in range(len(contexts))]


class KLPenalty:
    """Keeps the policy near what it was when RL began, which is after any warm start.

    `adapter_is_new` says that RL began with an untrained LoRA adapter. Disabling the adapter then gives the
    reference, and no weights need to be copied.
    """

    def __init__(self, settings: KLSettings, update: Update, adapter_is_new: bool) -> None:
        self.initial_coef, self.adapter_is_new = settings.coef, adapter_is_new
        self.controller = KLController(settings.coef, settings.target, settings.horizon)
        self._update = update

    @cached_property
    def reference(self) -> Reference | None:
        """The reference model, if there is a penalty. It is frozen just before the first RL update."""
        if not self.initial_coef:
            return None
        policy = self._update.policy
        return Reference(policy, adapter_off=True) if self.adapter_is_new else Reference.snapshot(policy)

    def measure(self, episodes: Sequence[Episode]) -> tuple[float, dict[str, float]]:
        """Store each action's KL in the episodes. Return this step's coefficient, and the metrics.

        An adaptive coefficient then moves, for the next step.
        """
        coef, update = self.controller.value, self._update
        if (reference := self.reference) is None:
            return coef, {"kl/coef": coef}
        with reference.active():
            outputs = update.evaluate([contexts_of(episode) for episode in episodes])
        totals = []
        for episode, (logprobs_T, _, _) in zip(episodes, outputs, strict=True):
            kls_T = read_column(episode, "logprobs") - logprobs_T
            write_column(episode, "kls", kls_T)
            totals.append(kls_T.sum().item())
        self.controller.update(fmean(totals), len(episodes))
        return coef, {"kl/coef": coef, "kl/reference": fmean(totals)}

    def state(self) -> dict[str, Any]:
        coefficients = {"initial_coef": self.initial_coef, "coef": self.controller.value}
        return {"kl": coefficients, "adapter_is_new": self.adapter_is_new}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.adapter_is_new = state["adapter_is_new"]
        if state["kl"]["initial_coef"] == self.initial_coef:  # Otherwise the user has changed kl_coef.
            self.controller.value = state["kl"]["coef"]

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights that the reference model has of its own. This freezes it."""
        frozen = self.reference.frozen if self.reference else {}
        return {f"{REFERENCE}/{name}": weight for name, weight in frozen.items()}

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for label, tensor in tensors.items():
            kind, _, name = label.partition("/")
            if kind == REFERENCE and self.reference:
                self.reference.frozen[name].copy_(tensor)


@contextmanager
def _swapped(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Exchange the storage of each pair of tensors until the block ends. Only shards are copied."""

    swapped = False

    @torch.no_grad()
    def swap() -> None:
        nonlocal swapped
        with signals.deferred():  # An interrupt halfway through would save a mixture of both models.
            for first, second in pairs:
                if is_sharded(first):  # FSDP2 keeps its own reference to the storage of a shard.
                    kept = local(first).clone()
                    local(first).copy_(local(second))
                    local(second).copy_(kept)
                else:
                    first.data, second.data = second.data, first.data
            swapped = not swapped

    try:
        swap()
        yield
    finally:
        if swapped:
            swap()
