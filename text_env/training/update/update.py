"""The update: epochs of minibatches, each of which is split into packs that fit in memory."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor

from ...algorithms.actions import actions_by_turn, contexts_of, read_column, write_column
from ...algorithms.algorithm import Advantages, Algorithm, Group, Loss, Objective, PackLayout, Targets
from ...errors import TextEnvError
from ...models.distributed.processes import SINGLE_PROCESS, Processes
from ...models.kernels.onednn import bfloat16_gradients
from ...models.policy import Context, Policy, PolicyOutputs, allowed_tokens
from ...models.shards import is_sharded, local
from ...records.episode import Episode
from .memory import MemorySaver
from .minibatches import Example, by_episodes, by_turns, examples_of
from .teacher import Teacher

REFERENCE = "reference"
"""In a checkpoint, the kind of the tensors that belong to the reference model and not to the optimiser."""


@dataclass(frozen=True)
class LossRecord:
    """The inputs and the metrics of a loss, with one entry per action."""

    outputs: PolicyOutputs
    targets: Targets
    metrics: dict[str, Tensor]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            PolicyOutputs(*map(torch.cat, zip(*(part.outputs for part in parts), strict=True))),
            Targets(*map(torch.cat, zip(*(part.targets for part in parts), strict=True))),
            {name: torch.cat([part.metrics[name] for part in parts]) for name in parts[0].metrics},
        )

    def on_cpu(self) -> Self:
        dtype = self.outputs.logprobs.dtype
        return type(self)(
            PolicyOutputs(*(column.to("cpu", dtype) for column in self.outputs)),
            Targets(*(column.cpu() for column in self.targets)),
            {name: column.to("cpu", dtype) for name, column in self.metrics.items()},
        )

    @property
    def log_ratios(self) -> Tensor:
        return self.outputs.logprobs - self.targets.old_logprobs


@dataclass(frozen=True)
class MinibatchReport:
    record: LossRecord
    grad_norm: float
    """The norm before clipping."""
    applied: bool
    """Whether the optimiser took the step."""


@dataclass(frozen=True)
class UpdateOptions:
    mini_batch_size: int
    epochs: int
    temperature: float
    """The temperature that the actions were sampled at."""
    max_grad_norm: float | None
    pack_tokens: int
    mini_batch_turns: int | None = None
    """If this is set, it replaces `mini_batch_size`."""
    bf16_gradients: bool = False
    # Only the TRL-style trainer sets the last two options.
    max_ratio: float = math.inf
    """A minibatch is skipped if its mean probability ratio is above this."""
    stop_kl: float = math.inf
    """The update stops if an epoch's last minibatch has a KL per token from the rollout policy above this."""


@dataclass(frozen=True)
class Update:
    """Trains a policy on examples. PPO, GRPO and SFT differ only in the `objective` that they pass."""

    policy: Policy
    optimizer: torch.optim.Optimizer
    accelerator: Accelerator
    options: UpdateOptions
    processes: Processes = SINGLE_PROCESS
    memory: MemorySaver = field(default_factory=MemorySaver)
    teacher: Teacher | None = None

    def __call__(
        self, objective: Objective, episodes: Sequence[Sequence[Example]], seed: int
    ) -> list[MinibatchReport]:
        """Train on episodes, each given as the examples of its contexts. `seed` decides the minibatches."""
        self.policy.eval()  # Dropout would make the ratio differ from 1 before any weight has changed.
        shuffler, turns = random.Random(seed), self.options.mini_batch_turns
        divide, size = (by_turns, turns) if turns else (by_episodes, self.options.mini_batch_size)
        reports = []
        for _ in range(self.options.epochs):
            for minibatch in divide(episodes, size, shuffler):
                reports.append(self._apply(self.backward(objective, minibatch)))
            if -reports[-1].record.log_ratios.mean() > self.options.stop_kl:
                break
        # In float16 the gradient scaler finds its scale by overflowing, so lost steps are expected there.
        if not any(math.isfinite(report.grad_norm) for report in reports) and self.accelerator.scaler is None:
            raise TextEnvError(
                "No gradient of this step was finite, so none was applied. Try a lower learning rate."
            )
        return reports

    def evaluate(self, episodes: Sequence[Sequence[Context]]) -> list[PolicyOutputs]:
        """Return the policy's outputs for each episode, on the CPU. The processes share the work."""
        share = self.processes.share([context for contexts in episodes for context in contexts])

        def work() -> Iterator[PolicyOutputs]:
            for outputs in self.policy.evaluate(share, self.options.temperature, self.options.pack_tokens):
                yield PolicyOutputs(*(column.cpu() for column in outputs))

        with self.accelerator.autocast():
            gathered = iter(self.processes.gather(work))
        parts = (zip(*islice(gathered, len(contexts)), strict=True) for contexts in episodes)
        return [PolicyOutputs(*map(torch.cat, columns)) for columns in parts]

    def backward(self, objective: Objective, minibatch: Sequence[Example]) -> LossRecord:
        """Accumulate the gradient of a minibatch's mean loss, over all packs and all processes.

        Each pack's loss is divided by the action count of the whole minibatch, so the way that the
        minibatch is split does not change the gradient.
        """
        action_count = sum(len(example.context.actions) for example in minibatch)
        if self.accelerator.scaler is not None:  # It must be initialised even in a process with no examples.
            self.accelerator.scaler.scale(torch.zeros((), device=self.accelerator.device))
        share = self.processes.share(sorted(minibatch, key=lambda example: example.context.token_ids))
        records = self.processes.gather(lambda: self._backward_within_memory(objective, share, action_count))
        self.processes.sum_gradients([weight for weight in self.policy.parameters() if weight.requires_grad])
        return LossRecord.join(records)

    def state(self) -> dict[str, Any]:
        return {"scaler": self.accelerator.scaler and self.accelerator.scaler.state_dict()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimiser's state. A label is the kind of tensor and the name of its weight."""
        return {
            f"{kind}/{name}": tensor
            for name, weight in self.policy.named_parameters()
            for kind, tensor in self.optimizer.state.get(weight, {}).items()
        }

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        weights = dict(self.policy.named_parameters())
        for label, tensor in tensors.items():
            kind, _, name = label.partition("/")
            # A checkpoint may have state for an unused critic.
            if kind != REFERENCE and (weight := weights[name]).requires_grad:
                self.optimizer.state[weight][kind] = tensor.to(weight.device, copy=not is_sharded(tensor))

    def _backward_within_memory(
        self, objective: Objective, examples: Sequence[Example], action_count: int
    ) -> list[LossRecord]:
        """If the GPU runs out of memory, start the minibatch again in a way that needs less."""
        while True:
            # Leaving this block frees the failed pass's tensors.
            with (
                suppress(torch.OutOfMemoryError),
                self.policy.fused_norms(),
                bfloat16_gradients(self.options.bf16_gradients),
            ):
                # Copying a record waits for the device, so no pack is copied before the last has begun.
                records = list(self._backward_packs(objective, examples, action_count))
                return [record.on_cpu() for record in records]
            self.policy.zero_grad()
            longest = max((len(example.context.inputs) for example in examples), default=0)
            self.memory.save_more(self.policy, self.options.pack_tokens, longest)

    def _backward_packs(
        self, objective: Objective, examples: Sequence[Example], action_count: int
    ) -> Iterator[LossRecord]:
        with self.accelerator.autocast():
            contexts = [example.context for example in examples]
            prefix, packs = self.policy.prefix_and_packs(
                contexts, self.memory.limit(self.options.pack_tokens)
            )
        entropy_coef = objective.entropy_coef
        for indices in packs:
            pack = [examples[index] for index in indices]
            with self.accelerator.autocast():
                hidden_TD = self.policy.states(own := [contexts[index] for index in indices], prefix)
                outputs = self.policy.outputs(hidden_TD, own, self.options.temperature, bool(entropy_coef))
                imitation = self._imitation(hidden_TD, pack)
            columns = zip(*(example.targets for example in pack), strict=True)
            targets = Targets(*(torch.cat(column).to(outputs.logprobs) for column in columns))
            sizes = [len(example.context.actions) for example in pack]
            layout = PackLayout(sizes, [example.episode_actions for example in pack], action_count)
            loss = _checked(objective.pack_loss(outputs, targets, layout), objective, sum(sizes))
            loss_T = loss.per_action - entropy_coef * outputs.entropies if entropy_coef else loss.per_action
            with self.processes.backward_pass():
                self.accelerator.backward((loss_T + imitation.per_action).sum() / action_count)
            yield LossRecord(
                PolicyOutputs(*(column.detach() for column in outputs)),
                targets,
                {name: column.detach() for name, column in (loss.metrics | imitation.metrics).items()},
            )
        if prefix:
            prefix.backward()

    def _imitation(self, hidden_TD: Tensor, pack: Sequence[Example]) -> Loss:
        """Return the teacher's term of the loss. It is 0 without a teacher, and in a warm start."""
        states = [example.teacher_states for example in pack if example.teacher_states is not None]
        if not (self.teacher and states):
            return Loss(hidden_TD.new_zeros(len(hidden_TD)))
        allowed = allowed_tokens([example.context for example in pack])
        kls_T = self.teacher.divergences(self.policy, hidden_TD, torch.cat(states), allowed)
        return Loss(self.teacher.coef * kls_T, {"kl/teacher": kls_T})

    def _apply(self, record: LossRecord) -> MinibatchReport:
        """Step the optimiser, unless the gradient is not finite or the policy has moved too far."""
        self.accelerator.unscale_gradients(self.optimizer)
        gradients = [weight.grad for weight in self.policy.parameters() if weight.grad is not None]
        total = self.processes.gradient_norm(gradients)
        if (norm := float(total)) > (limit := self.options.max_grad_norm or math.inf):
            factor = (limit / (total + 1e-6)).clamp(max=1)  # This is the factor of torch's clip_grad_norm_.
            for gradient in gradients:
                local(gradient).mul_(factor.to(gradient.device))
        applied = math.isfinite(norm) and not record.log_ratios.exp().mean() > self.options.max_ratio
        if applied:
            self.processes.on_all(self.optimizer.step)  # If it fails in one, no other may save its shard.
        elif self.accelerator.scaler is not None:
            self.accelerator.scaler.update()
        self.optimizer.zero_grad()
        return MinibatchReport(record, norm, applied)


def _checked(loss: object, objective: Objective, action_count: int) -> Loss:
    """A loss that is already a mean would be divided twice, and would depend on the packing."""
    loss = Loss(loss) if isinstance(loss, Tensor) else loss
    if not isinstance(loss, Loss) or any(
        getattr(column, "shape", None) != (action_count,)
        for column in (loss.per_action, *loss.metrics.values())
    ):
        raise TextEnvError(
            f"The loss of {type(objective).__name__}, and each of its metrics, must be a tensor with one "
            "entry per action. The update takes their mean."
        )
    return loss


def examples_for(
    algorithm: Algorithm,
    groups: Sequence[Group],
    kl_coef: float,
    weights: Callable[[Episode], Tensor | float] = lambda _: 1.0,
    teacher_states: Mapping[int, Tensor] | None = None,
) -> list[list[Example]]:
    """Return each episode's examples. The advantages are also stored in the episodes, for the viewer."""
    episodes, name = [episode for group in groups for episode in group], type(algorithm).__name__
    returned = algorithm.advantages(groups, kl_coef)
    estimates = list(returned) if isinstance(returned, Iterable) else []
    if len(estimates) != len(episodes):
        raise TextEnvError(
            f"{name}.advantages returned {len(estimates)} results for {len(episodes)} episodes. It must "
            "return one flat list, with an entry for each episode of each group."
        )
    examples = []
    for episode, result in zip(episodes, estimates, strict=True):
        logprobs_T = read_column(episode, "logprobs")
        estimate = result if isinstance(result, Advantages) else Advantages(torch.as_tensor(result))
        if estimate.masked:
            continue
        if algorithm.needs_critic and estimate.returns is None:
            raise TextEnvError(f"{name} needs a critic, so its advantages must come with `returns`.")
        advantages_T = estimate.advantages.detach().to(logprobs_T)
        if advantages_T.shape not in ((), logprobs_T.shape) or not advantages_T.isfinite().all():
            raise TextEnvError(
                f"{name}.advantages must give an episode one finite number, or one for each of its "
                f"{len(logprobs_T)} actions, but gave {advantages_T.tolist()!r:.80}."
            )
        advantages_T = advantages_T.expand_as(logprobs_T)
        write_column(episode, "advantages", advantages_T)
        returns_T = torch.zeros_like(advantages_T) if estimate.returns is None else estimate.returns
        targets = Targets(
            logprobs_T, read_column(episode, "values"), advantages_T * weights(episode), returns_T
        )
        turn_ends = [span.stop for span in actions_by_turn(episode)]
        states = teacher_states[id(episode)] if teacher_states else None
        examples.append(examples_of(contexts_of(episode), targets, turn_ends, states))
    return examples
