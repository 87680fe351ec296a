"""A whole training run: check, load, evaluate, warm start, train, save, evaluate."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..actor import Actor, open_model
from ..display import Display
from ..episode import Episode
from ..errors import TextEnvError
from ..judging.judge import judge_for
from ..models import machine
from ..models.policy import Policy
from ..runs.entries import step_name
from ..runs.folder import Run
from ..scoring import Tally
from ..settings import Settings
from ..tasks.task import Task
from . import trackers, warm_start
from .curriculum import read_phases
from .demonstrations import Demonstrations, Lesson
from .lora import adopt_adapter, with_lora
from .saving import save_model
from .trainer import Trainer

_MOMENTS = {"before": "before training", "warm": "after the warm start", "after": "after training"}


def build_trainer(task: Task, settings: Settings) -> Trainer:
    accelerator = machine.set_up(settings.device, settings.num_threads)
    source = open_model(settings.model_name_or_path, task, settings)
    judge = judge_for(task, settings)
    torch.manual_seed(settings.seed)
    model = source.load(
        settings.dtype if settings.use_peft else "float32",
        accelerator.device,
        settings.load_in_4bit,
        settings.use_peft,
    )
    if settings.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise TextEnvError(f"{model.config.model_type} models have no gradient checkpointing.")
        model.gradient_checkpointing_enable()
    fresh_adapter = settings.use_peft and not source.is_adapter
    if settings.use_peft and source.is_adapter:
        settings = adopt_adapter(model, settings)
    policy = Policy(with_lora(model, settings) if fresh_adapter else model, settings.fast_path)
    actor = replace(Actor.of_model(task, settings, policy, source.tokenizer), judge=judge)
    return Trainer(actor, policy, settings, accelerator, fresh_adapter)


def run_job(task: Task, settings: Settings) -> Run:
    display = Display()
    trackers.check_installed(settings)
    if settings.eval_steps:
        next(task.problems("validation"))  # raises where the split is empty
    read_phases(settings.curriculum or (), task.levels)
    demonstrations = Demonstrations(task, settings) if settings.warm_start else None
    display.say(f"Loading {settings.model_name_or_path} ...", "dim")
    trainer = build_trainer(task, settings)
    settings = trainer.settings
    started = time.perf_counter()
    # Before the folder is claimed and the model evaluated, as it may yet be refused.
    lesson = demonstrations and _collect(demonstrations, trainer, display)
    collecting = time.perf_counter() - started
    stored = settings.model_dump(mode="json") | {"learning_rate": settings.rate, "tools": task.tool_names}
    stored["wording"] = task.wording
    run = Run.create(settings.output_dir, Path(settings.task or "task").stem, stored)
    device = f"{trainer.policy.model.device}, {torch.get_num_threads()} threads"
    display.begin(settings, run.path, device, trainer.policy.why_padded, trainer.actor.dialect)

    tallies = {"before": _evaluate(trainer, run, "before", display)}
    summary: dict[str, Any] = {"steps": settings.max_steps}
    if lesson:
        started, example = time.perf_counter(), lesson.example
        learnt = _imitate(lesson, trainer, display)
        summary["warm_start"] = learnt | {"seconds": collecting + time.perf_counter() - started}
        _save(trainer, run, run.checkpoint(0))
        if settings.max_steps:
            tallies["warm"] = _evaluate(trainer, run, "warm", display)
    started = time.perf_counter()
    if settings.max_steps:
        example = _train(trainer, run, display)
    summary["seconds"] = time.perf_counter() - started
    _save(trainer, run, run.final)
    if settings.eval_episodes:
        after = tallies["after"] = _evaluate(trainer, run, "after", display)
        summary |= {name: tally.summary() for name, tally in tallies.items()}
        summary["difference"] = after.difference(tallies["before"])
        if "warm" in tallies:
            summary["rl_difference"] = after.difference(tallies["warm"])
        example = next(run.episodes("after"))
    run.write_summary(summary)
    display.end(settings, run, summary, example)
    return run


def _collect(demonstrations: Demonstrations, trainer: Trainer, display: Display) -> Lesson:
    played = demonstrations.play(trainer.actor.environment.tokenizer, trainer.policy.window)
    return demonstrations.lesson(display.track(played, len(demonstrations), "Playing", "episodes to imitate"))


def _imitate(lesson: Lesson, trainer: Trainer, display: Display) -> dict[str, Any]:
    steps = warm_start.steps_of(len(lesson.contexts), trainer.settings)
    training = warm_start.imitate(trainer.update, lesson.contexts, trainer.settings)
    learnt = {
        "episodes": len(lesson.contexts),
        "left_out": lesson.left_out,
        "score": fmean(lesson.tally.scores),
        "ends": dict(lesson.tally.ends),
        "losses": list(display.track(training, steps, "Imitating", "batches")),
    }
    display.warm_start(learnt)
    return learnt


def _train(trainer: Trainer, run: Run, display: Display) -> Episode:
    """Take every step. Returns an episode of the last."""
    settings = trainer.settings
    try:
        with trackers.reporting(settings, run) as report, display.training(settings.max_steps) as show:
            for step in range(1, settings.max_steps + 1):
                episodes, metrics = trainer.step()
                run.add_episodes(step_name(step), episodes)
                if settings.eval_steps and (step % settings.eval_steps == 0 or step == settings.max_steps):
                    metrics |= _validate(trainer, run, step)
                run.add_metrics(metrics)
                report(metrics, episodes)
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


def _validate(trainer: Trainer, run: Run, step: int) -> dict[str, float | None]:
    with trainer.accelerator.autocast():
        episodes = list(trainer.actor.evaluate("validation", trainer.settings.validation_episodes))
    run.add_episodes(step_name(step, "validation"), episodes)
    if not (tally := Tally.of(episodes)).scores:
        return {}
    summary = tally.summary()
    low, high = summary["ci95"] or (None, None)
    return {"validation/mean": summary["mean"], "validation/low": low, "validation/high": high}


def _evaluate(trainer: Trainer, run: Run, name: str, display: Display) -> Tally:
    tally, count = Tally(statistics=trainer.actor.task.statistics), trainer.settings.eval_episodes
    if not count:
        return tally
    with trainer.accelerator.autocast():
        for episode in display.track(trainer.actor.evaluate(), count, f"Evaluating {_MOMENTS[name]}"):
            run.add_episodes(name, [episode])
            tally.add(episode)
    if name != "after":
        display.score(_MOMENTS[name].capitalize(), tally.summary())
    return tally


def _save(trainer: Trainer, run: Run, folder: Path) -> None:
    save_model(folder, trainer.policy, trainer.actor.environment.tokenizer, run.path / "config.yaml")
