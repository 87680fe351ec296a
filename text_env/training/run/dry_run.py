"""Estimates what a run would cost, from two steps that are thrown away."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import torch

from ...config.settings import TrainSettings
from ...console.display import Display
from ...errors import explaining
from ...formatting import format_duration
from ...models import machine
from ...records.episode import Episode, Reward
from ...tasks.task import Task
from ..callbacks.callback import Callback
from ..trainer import Trainer
from .setup import build_trainer
from .supplied import Supplied

_STEPS = 2  # Only the last is timed, because the first makes allocations that later steps reuse.


class _VaryRewards(Callback):
    """Makes the scores differ, because an algorithm may skip a group whose scores are equal."""

    def on_rollout_end(self, trainer: Trainer, episodes: list[Episode]) -> None:
        for index, episode in enumerate(episodes):
            episode.rewards.append(Reward("dry run", index % 2))


@explaining()
def dry_run(task: Task, settings: TrainSettings, supplied: Supplied) -> None:
    if supplied.model is not None:  # Its two steps must not change the caller's model.
        supplied = replace(supplied, model=deepcopy(supplied.model))
    trainer, _ = build_trainer(
        task, settings, supplied=replace(supplied, algorithm=deepcopy(supplied.algorithm))
    )
    trainer.callbacks = [_VaryRewards()]
    display, steps = Display(quiet=not trainer.processes.is_main), settings.steps.max_steps
    with closing(trainer):
        for _step in display.track(range(_STEPS), _STEPS, "A dry run", "steps"):
            _, metrics = trainer.step()
    rollout, update = metrics["time/rollout"], metrics["time/update"]
    on_gpu = trainer.update.accelerator.device.type == "cuda"
    peaks = trainer.processes.gather(
        lambda: [(machine.peak_memory(), torch.cuda.max_memory_reserved() if on_gpu else 0)]
    )
    memory, gpu = (max(column) / 1e9 for column in zip(*peaks, strict=True))
    display.say(
        f"A step takes {rollout + update:.2f} s: {rollout:.2f} s to play and {update:.2f} s to update."
    )
    display.say(f"{steps} steps would take {format_duration(steps * (rollout + update))}.")
    display.say(f"Peak memory was {memory:.2f} GB per process{f', and {gpu:.2f} GB on its GPU' * on_gpu}.")
    display.say(
        "Evaluation and any warm start take extra time, and episodes change in length as a model learns.",
        "dim",
    )
