"""Showing a training run: its header, the progress of its steps, and its results."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress import TextColumn
from rich.table import Table
from rich.text import Text

from ..config.algorithm_options import algorithm_label
from ..config.secrets import without_secrets
from ..config.settings import TrainSettings
from ..formatting import (
    counted,
    format_command,
    format_counts,
    format_duration,
    format_estimate,
    format_tool_use,
    format_trend,
)
from ..records.episode import Episode
from ..runs.folder import Run
from ..runs.gains import comparable_evaluations
from .display import Display
from .evaluation import sample_size, task_scores, task_statistics

Metrics = Mapping[str, Any]
_NOTEBOOK_LINES = 10


def show_header(
    display: Display,
    settings: TrainSettings,
    folder: Path,
    hardware: str,
    why_padded: str | None,
    call_format: str,
    group_size: int,
) -> None:
    steps, judge = settings.steps, settings.judge
    lora = f"{'Q' * settings.model.load_in_4bit}LoRA, rank {settings.lora.rank}"
    lora += ", bfloat16" * (settings.model.dtype == "bfloat16")
    plan = counted(steps.max_steps, f"{algorithm_label(settings.algorithm.name)} step")
    plan += (
        f" of about {steps.batch_turns:,} turns"
        if steps.batch_turns
        else f" of {counted(steps.batch_size, 'episode')}"
    )
    plan += f" in groups of {group_size}" * (group_size > 1)
    if settings.warm_start.source:
        plan = f"a warm start from {settings.warm_start.source}" + f", then {plan}" * bool(steps.max_steps)
    options = "".join(f" {key}={value}" for key, value in without_secrets(settings.task_args).items())
    path = "the fast path" if why_padded is None else f"the padded path, because {why_padded}"
    servers = " ".join(without_secrets(settings.vllm.urls or []))
    servers += ", one step ahead of the update" * settings.off_policy.overlap
    display.fields(
        {
            "task": f"{settings.task or 'from Python'}{options}",
            "model": f"{settings.model.name_or_path} ({lora if settings.lora.enabled else 'all weights'})",
            **({"teacher": settings.teacher.model} if settings.teacher.model else {}),
            "calls": call_format,
            "plan": f"{plan}, seed {settings.seed}",
            "device": f"{hardware}, on {path}",
            **({"vLLM": servers} if settings.vllm.enabled else {}),
            **({"judge": f"{judge.model}, weight {judge.weight:g}"} if judge.model else {}),
            "folder": str(display.path(folder)),
        }
    )


@contextmanager
def step_progress(display: Display, total: int, done: int = 0) -> Iterator[Callable[[Metrics], None]]:
    """Yield a function that shows the metrics of a step. A resumed run has already taken `done` steps."""
    started, rewards, is_live = time.monotonic(), [], display.console.is_interactive
    last_validation: dict[str, str] = {}
    progress = display.progress_bar(TextColumn("{task.fields[left]}"))
    bar = progress.add_task("Training", total=total, completed=done, left="")
    live = Live(progress, console=display.console, refresh_per_second=1)

    def show(metrics: Metrics) -> None:
        step, fields = metrics["step"], _step_fields(metrics)
        if metrics["reward/mean"] is not None:
            rewards.append(metrics["reward/mean"])
        left = f"{format_duration((time.monotonic() - started) / max(step - done, 1) * (total - step))} left"
        if "validation/mean" in metrics:
            interval = metrics["validation/low"], metrics["validation/high"]
            score = {"mean": metrics["validation/mean"], "ci95": None if None in interval else interval}
            fields["validation"] = last_validation["validation"] = f"{format_estimate(score)} at step {step}"
        if is_live:
            progress.update(bar, completed=step, left=left)
            fields["reward"] += f"  {format_trend(rewards)}" if len(rewards) > 1 else ""
            live.update(Group(progress, _grid(fields | last_validation)), refresh=True)
        elif not display.in_notebook or step == total or step % math.ceil(total / _NOTEBOOK_LINES) == 0:
            line = " | ".join(f"{name} {text}" for name, text in fields.items())
            display.say(f"step {step}/{total} | {line} | {left}")

    with live if is_live else nullcontext():
        yield show


def show_warm_start(display: Display, summary: Metrics) -> None:
    losses, left_out = summary["losses"], f" ({summary['left_out']} left out)" * bool(summary["left_out"])
    scores = ""
    if summary["score"] is not None:
        scores = (
            f" with a mean score of {summary['score']:z.3f}, which ended: {format_counts(summary['ends'])}"
        )
    display.say(
        f"Fine-tuned on {summary['episodes']} demonstrations{left_out}{scores}. "
        f"The loss went from {losses[0]:z.3f} to {fmean(losses[-len(losses) // 10 :]):z.3f} nats per token."
    )


def show_results(
    display: Display, settings: TrainSettings, run: Run, summary: Metrics, example: Episode | None
) -> None:
    """Show a finished run. `example` is the episode to show if the run has no final evaluation."""
    is_evaluated, shown = "after" in summary, Run(display.path(run.path))
    example = next(run.episodes("after")) if is_evaluated else example
    if example and not display.in_notebook:
        display.say(
            f"\n{'A held-out episode after training' if is_evaluated else 'An episode of the last step'}",
            "bold",
        )
        transcript = example.transcript()
        display.console.print(transcript, transcript.legend(), "", sep="\n")
    duration = format_duration(summary["seconds"])
    if "warm_start" in summary:
        duration += f", after a warm start of {format_duration(summary['warm_start']['seconds'])}"
    display.say(f"Trained for {counted(summary['steps'], 'step')} in {duration}.", "bold")
    if is_evaluated:
        fields = {name: format_estimate(summary[name]) for name in comparable_evaluations(summary)}
        gains = {"gain": "difference", "by RL": "rl_difference"}
        fields |= {name: format_estimate(summary[key], "+") for name, key in gains.items() if key in summary}
        fields["over"] = f"{sample_size(summary['after'])} of the {settings.held_out.split} split"
        fields |= task_scores(summary["after"], summary.get("difference"))
        display.fields(fields | task_statistics(summary["after"]))
    if "final_step" in summary:
        display.say(f"The final model is that of step {summary['final_step']}, where validation was best.")
    elif summary.get("best_step", summary["steps"]) != summary["steps"]:
        display.say(f"Validation was best at {shown.checkpoint(summary['best_step'])}")
    view = format_command("view", str(shown.path))
    for finding in run.findings():
        display.say(f"\n{finding.text}", "yellow")
        for entry in finding.examples[:1]:
            display.say(f"  {view} {entry}")
    compare = format_command("eval", "--run", str(shown.path), "--against", "start")
    display.say(f"\nThe model is in {shown.final}. To browse the run, or compare it with the starting model:")
    display.say(f"  {view}", "bold")
    display.say(f"  {compare}{'' if settings.task else ' --task YOUR_TASK.py'}", "bold")


def show_how_to_resume(display: Display, run: Run, from_python: bool) -> None:
    when = f"step {step}" if (step := run.checkpoints[-1]) else "its warm start"
    run = Run(display.path(run.path))
    display.say(f"The run is saved as of {when}, in {run.checkpoint(step)}. To resume it:")
    if from_python:
        display.say(f"  Call train again, and add resume_from_checkpoint={str(run.path)!r}", "bold")
    else:
        display.say(f"  {format_command('train', '--resume_from_checkpoint', str(run.path))}", "bold")


def _step_fields(metrics: Metrics) -> dict[str, str]:
    unscored = f" ({metrics['unscored']} unscored)" if metrics["unscored"] else ""
    fields = {
        "reward": ("none" if metrics["reward/mean"] is None else f"{metrics['reward/mean']:z.3f}") + unscored
    }
    if tasks := _with_prefix("tasks/", metrics):
        fields["tasks"] = ", ".join(f"{name} {mean:z.3f}" for name, mean in tasks.items())
    if metrics.keys() >= {"groups", "groups/equal"}:
        fields["groups"] = f"{metrics['groups/equal']} of {metrics['groups']} equal"
    if "curriculum/phase" in metrics:
        fields["phase"] = str(metrics["curriculum/phase"])
    fields["KL"] = f"{metrics.get('kl/step', 0):z.4f} per token in this step"
    if "kl/reference" in metrics:
        fields["KL"] = f"{metrics['kl/reference']:z.2f} from the reference"
    fields["ends"] = format_counts(_with_prefix("ends/", metrics))
    fields["tools"] = format_tool_use(
        metrics["tool/calls"], _with_prefix("tool/errors/", metrics), metrics.get("tool/cut", 0)
    )
    return fields


def _with_prefix(prefix: str, metrics: Metrics) -> dict[str, float]:
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def _grid(fields: Mapping[str, str]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", style="bold", min_width=8)
    for name, text in fields.items():
        grid.add_row(name, Text(text))
    return grid
