"""One PPO step: play a batch of problems, assign credit, update."""

import copy
import time
from dataclasses import fields
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator

from ..actor import Actor
from ..episode import Episode
from ..errors import TextEnvError
from ..models.policy import Policy
from ..seeds import keyed_seed
from ..settings import Settings
from . import credit
from .advantages import RunningMoments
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
        self.scores = RunningMoments()
        self.kl = KLController(settings.kl_coef, settings.kl_target, settings.kl_horizon)
        self.reference = None
        if settings.kl_coef:  # the policy as RL began
            frozen = policy if fresh_adapter else copy.deepcopy(policy).requires_grad_(False)
            self.reference = Reference(frozen, adapter_off=fresh_adapter)
        self._problems = actor.task.problems("train", settings.seed)
        self.accelerator = accelerator
        self._empty_steps = 0
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trainable, lr=settings.rate, fused=True)
        options = UpdateOptions(**settings.model_dump(include={f.name for f in fields(UpdateOptions)}))
        prepared, optimizer = accelerator.prepare(policy, optimizer)
        self.update = Update(prepared, optimizer, accelerator, options)

    def step(self) -> tuple[list[Episode], dict[str, Any]]:
        """The episodes that were played, and the step's metrics."""
        step, started = self.steps_done + 1, time.perf_counter()
        problems = list(islice(self._problems, self.settings.batch_size))
        with self.accelerator.autocast():
            episodes = list(self.actor.play(problems, noise=step))
        played = time.perf_counter()
        learnt = self.learn(episodes)
        self.steps_done = step
        times = {"time/rollout": played - started, "time/update": time.perf_counter() - played}
        return episodes, {"step": step} | episode_metrics(episodes) | learnt | times

    def learn(self, episodes: list[Episode]) -> dict[str, Any]:
        """Update on the episodes that have a score and a token to credit it to."""
        settings = self.settings
        usable = [episode for episode in episodes if episode.score is not None and episode.model_segments]
        self._empty_steps = 0 if usable else self._empty_steps + 1
        if self._empty_steps == _MOST_EMPTY_STEPS:
            reason = episodes[0].unscored or "its prompt fills the context"
            raise TextEnvError(
                f"{_MOST_EMPTY_STEPS} steps in a row had no episode to train on. One reason: {reason}"
            )
        if not usable:
            return {"replay_gap": None}
        self.scores.update([episode.score for episode in usable if episode.score is not None])
        rate = settings.rate
        if settings.lr_scheduler_type == "linear":
            rate *= 1 - self.steps_done / settings.max_steps
        for group in self.update.optimizer.param_groups:
            group["lr"] = rate

        metrics = {"learning_rate": rate, "kl/coef": self.kl.value}
        if self.reference is not None:
            metrics["kl/reference"] = self._measure_kl(self.reference, usable)
        like = self.policy.value_head.bias.detach()
        examples = credit.make_examples(
            usable, self.scores, self.kl.value, settings.gamma, settings.lam, like
        )
        metrics |= update_metrics(
            self.update(examples, keyed_seed(settings.seed, "minibatches", self.steps_done))
        )
        if self.reference is not None:
            self.kl.update(metrics["kl/reference"], len(usable))
        return metrics

    def _measure_kl(self, reference: Reference, episodes: list[Episode]) -> float:
        contexts = [credit.contexts_of(episode) for episode in episodes]
        flat = [context for own in contexts for context in own]
        with self.accelerator.autocast():
            logprobs = iter(reference.logprobs(flat, self.settings.temperature, self.settings.pack_tokens))
        return fmean(
            credit.record_kl(episode, torch.cat(list(islice(logprobs, len(own)))))
            for episode, own in zip(episodes, contexts, strict=True)
        )
