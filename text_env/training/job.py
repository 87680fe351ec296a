"""A whole training run: check, load, evaluate, train, save, evaluate."""

import time
from pathlib import Path
from typing import Any

import torch

from ..actor import Actor, open_model
from ..display import Display
from ..episode import Episode
from ..errors import TextEnvError
from ..models import machine
from ..models.policy import Policy
from ..runs.folder import Run, step_name
from ..scoring import Tally
from ..settings import Settings
from ..tasks.task import Task
from .lora import adopt_adapter, with_lora
from .saving import save_model
from .trainer import Trainer


def build_trainer(task: Task, settings: Settings) -> Trainer:
    accelerator = machine.set_up(settings.device, settings.num_threads)
    source = open_model(settings.model_name_or_path, task, settings)
    torch.manual_seed(settings.seed)
    model = source.load(settings.dtype, accelerator.device, keep_adapter=settings.use_peft)
    fresh_adapter = settings.use_peft and not source.is_adapter
    if settings.use_peft and source.is_adapter:
        settings = adopt_adapter(model, settings)
    policy = Policy(with_lora(model, settings) if fresh_adapter else model, settings.fast_path)
    actor = Actor.of_model(task, settings, policy, source.tokenizer)
    return Trainer(actor, policy, settings, accelerator, fresh_adapter)


def run_job(task: Task, settings: Settings) -> Run:
    display = Display()
    display.say(f"Loading {settings.model_name_or_path} ...", "dim")
    trainer = build_trainer(task, settings)
    settings = trainer.settings
    stored = settings.model_dump(mode="json") | {"learning_rate": settings.rate}
    run = Run.create(settings.output_dir, Path(settings.task or "task").stem, stored)
    device = f"{trainer.policy.model.device}, {torch.get_num_threads()} threads"
    display.begin(settings, run.path, device, trainer.policy.why_padded)

    before = _evaluate(trainer, run, "before", display) if settings.eval_episodes else None
    started = time.perf_counter()
    example = _train(trainer, run, display)
    summary: dict[str, Any] = {"steps": settings.max_steps, "seconds": time.perf_counter() - started}
    _save(trainer, run, run.final)
    if before is not None:
        after = _evaluate(trainer, run, "after", display)
        summary |= {
            "before": before.summary(),
            "after": after.summary(),
            "difference": after.difference(before),
        }
        example = next(run.episodes("after"))
    run.write_summary(summary)
    display.end(settings, run.path, summary, example)
    return run


def _train(trainer: Trainer, run: Run, display: Display) -> Episode:
    """Take every step. Returns an episode of the last."""
    settings = trainer.settings
    try:
        with display.training(settings.max_steps) as show:
            for step in range(1, settings.max_steps + 1):
                episodes, metrics = trainer.step()
                run.add_episodes(step_name(step), episodes)
                run.add_metrics(metrics)
                if settings.save_steps and step % settings.save_steps == 0:
                    _save(trainer, run, run.checkpoint(step))
                display.notice(episodes)
                show(metrics)
    except BaseException as error:
        if trainer.steps_done:
            folder = run.checkpoint(trainer.steps_done)
            if not folder.exists():
                _save(trainer, run, folder)
            display.say(f"Stopped after step {trainer.steps_done}. The model so far is in {folder}")
        if isinstance(error, torch.OutOfMemoryError):
            raise TextEnvError(
                "Out of memory. Lower --pack_tokens, --cache_tokens or --max_length."
            ) from error
        raise
    return episodes[0]


def _evaluate(trainer: Trainer, run: Run, name: str, display: Display) -> Tally:
    tally, count = Tally(), trainer.settings.eval_episodes
    with trainer.accelerator.autocast():
        for episode in display.track(trainer.actor.evaluate(), count, f"Evaluating {name} training"):
            run.add_episodes(name, [episode])
            tally.add(episode)
    if name == "before":
        display.score("Before training", tally.summary())
    return tally


def _save(trainer: Trainer, run: Run, folder: Path) -> None:
    save_model(folder, trainer.policy, trainer.actor.environment.tokenizer, run.path / "config.yaml")
