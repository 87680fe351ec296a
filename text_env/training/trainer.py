"""One RL step: play a batch of problems, assign credit, update."""

import time
from dataclasses import fields, replace
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator

from ..actor import Actor
from ..episode import Episode, Problem
from ..errors import TextEnvError
from ..models.policy import Policy
from ..seeds import keyed_seed
from ..settings import Settings
from . import credit, groups
from .bank import Bank
from .curriculum import Curriculum
from .kl import KLController, Reference
from .metrics import episode_metrics, update_metrics
from .update import Update, UpdateOptions

_MOST_EMPTY_STEPS = 5


class Trainer:
    def __init__(
        self, actor: Actor, policy: Policy, settings: Settings, accelerator: Accelerator, fresh_adapter: bool
    ) -> None:
        self.actor = actor
        self.policy = policy
        self.settings = settings
        self.steps_done = 0
        self.returns = credit.Returns()
        self.kl = KLController(settings.kl_coef, settings.kl_target, settings.kl_horizon)
        self._unchanged_adapter = fresh_adapter and settings.warm_start is None
        self._group_size = settings.num_generations if settings.algorithm == "grpo" else 1
        task = actor.task
        self.curriculum = Curriculum(task, settings)
        self._bank = task.writer and Bank(task.writer, task.bank_size, self.curriculum.draw)
        self.accelerator = accelerator
        self._empty_steps = 0
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trainable, lr=settings.rate, fused=True)
        options = UpdateOptions(**settings.model_dump(include={f.name for f in fields(UpdateOptions)}))
        if settings.algorithm == "grpo":
            options = replace(options, vf_coef=0)
        prepared, optimizer = accelerator.prepare(policy, optimizer)
        self.update = Update(prepared, optimizer, accelerator, options)

    @cached_property
    def reference(self) -> Reference | None:
        """The policy as RL began: first asked for before the first update, and so after any warm start."""
        if not self.settings.kl_coef:
            return None
        if self._unchanged_adapter:
            return Reference(self.policy, adapter_off=True)
        return Reference.snapshot(self.policy)

    def step(self) -> tuple[list[Episode], dict[str, Any]]:
        """The episodes that were played, and the step's metrics."""
        step, started = self.steps_done + 1, time.perf_counter()
        drawn = self._draw(self.settings.batch_size // self._group_size)
        problems = [problem for problem in drawn for _ in range(self._group_size)]
        with self.accelerator.autocast():
            episodes = list(self.actor.play(problems, noise=step))
        played = time.perf_counter()
        learnt = self.learn(episodes)
        learnt |= self.curriculum.record(episodes)
        if self._bank:
            learnt["bank/unwritten"] = fmean(problem.text is None for problem in drawn)
        self.steps_done = step
        times = {"time/rollout": played - started, "time/update": time.perf_counter() - played}
        return episodes, {"step": step} | episode_metrics(episodes) | learnt | times

    def learn(self, episodes: list[Episode]) -> dict[str, Any]:
        """Update on the episodes that have a score and a token to credit it to."""
        settings = self.settings
        usable = credit.trainable(episodes)
        self._empty_steps = 0 if usable else self._empty_steps + 1
        if self._empty_steps == _MOST_EMPTY_STEPS:
            reason = episodes[0].unscored or "its prompt fills the context"
            raise TextEnvError(
                f"{_MOST_EMPTY_STEPS} steps in a row had no episode to train on. One reason: {reason}"
            )
        metrics: dict[str, Any] = {"replay_gap": None}
        if settings.algorithm == "grpo":
            varied, metrics["groups/equal"] = groups.split_groups(episodes, self._group_size)
            metrics["groups"] = len(episodes) // self._group_size
            usable = [episode for group in varied for episode in group]
        if not usable:
            return metrics
        rate = settings.rate
        if settings.lr_scheduler_type == "linear":
            rate *= 1 - self.steps_done / settings.max_steps
        for group in self.update.optimizer.param_groups:
            group["lr"] = rate

        metrics |= {"learning_rate": rate, "kl/coef": self.kl.value}
        if self.reference is not None:
            metrics["kl/reference"] = self._measure_kl(self.reference, usable)
        like = self.policy.value_head.bias.detach()
        if settings.algorithm == "grpo":
            examples = groups.make_examples(varied, self.kl.value, like)
        else:
            self.returns.update(usable)
            examples = credit.make_examples(
                usable, self.returns, self.kl.value, settings.gamma, settings.lam, like
            )
        metrics |= update_metrics(
            self.update(examples, keyed_seed(settings.seed, "minibatches", self.steps_done))
        )
        if settings.algorithm == "grpo":  # it has no critic
            metrics = {key: value for key, value in metrics.items() if not key.endswith("/value")}
        if self.reference is not None:
            self.kl.update(metrics["kl/reference"], len(usable))
        return metrics

    def _draw(self, count: int) -> list[Problem]:
        if self._bank:
            return self._bank.take(count, self.curriculum.progress.phase)
        return [self.curriculum.draw() for _ in range(count)]

    def _measure_kl(self, reference: Reference, episodes: list[Episode]) -> float:
        contexts = [credit.contexts_of(episode) for episode in episodes]
        flat = [context for own in contexts for context in own]
        with self.accelerator.autocast():
            logprobs = iter(reference.logprobs(flat, self.settings.temperature, self.settings.pack_tokens))
        return fmean(
            credit.record_kl(episode, torch.cat(list(islice(logprobs, len(own)))))
            for episode, own in zip(episodes, contexts, strict=True)
        )
