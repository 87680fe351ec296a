"""Preparing to resume a run: finding its checkpoint, and finding out what has changed since it stopped."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...config.settings import TrainSettings
from ...console.display import Display
from ...errors import TextEnvError
from ...evaluation.replay import scores_have_changed
from ...runs.entries import step_name
from ...runs.folder import Run
from ...runs.stored_settings import changed_settings, describe_changes
from ...tasks.loading import file_hash
from ...tasks.rewards.reward_funcs import TrainerState
from ...tasks.task import Task
from ..update.metrics import episode_metrics

EARLIER_EVALUATIONS = "before", "warm"
# With another value for one of these settings, the same model would get another held-out score.
_SCORE_SETTINGS = (
    *("temperature", "top_", "max_new_tokens", "max_turns", "max_length", "max_tool_response"),
    *("constrain", "history"),
    *("dialect", "thinking_", "chat_template_kwargs", "judge_model", "judge_rubric", "judge_weight"),
    "judge_max_tokens",
)


@dataclass(frozen=True)
class Resumption:
    step: int | None
    """The step of the checkpoint to resume from. It is None if there is no checkpoint."""
    is_finished: bool = False
    scores_are_outdated: bool = False
    """Whether scores from before the stop cannot be compared with later ones."""
    was_complete: bool = False
    """Whether the run had reached its earlier `max_steps`, so that its checkpoint is a result."""


def inspect(run: Run, task: Task, settings: TrainSettings, display: Display) -> Resumption:
    """Tell the user what has changed, and return how to resume."""
    config, changed = run.config, changed_settings(run, settings)
    changes = describe_changes(run, changed)
    if is_reworded := _texts(config["wording"]) != _texts(task.wording):
        changes.append("the task's instructions, prompt or shared tools")
    if is_edited := config.get("task_hash") not in (None, file_hash(settings.task)):
        changes.append("the task's file")
    for change in changes:
        display.say(f"Changed since the run stopped: {change}.", "yellow")
    if not run.checkpoints:
        if run.final.exists() and (run.metrics or config["warm_start"]):
            raise TextEnvError(
                f"{run.path} has a final model but no checkpoint to resume from. To train that model "
                f"further, start a new run with --model_name_or_path {run.final}."
            )
        display.say(f"{display.path(run.path)} has no checkpoint, so it starts again.")
        return Resumption(None)
    step = run.checkpoints[-1]
    # max_time can end a run in the middle of its warm start.
    has_ended = run.finished and (step > 0 or "warm_start" in run.summary)
    if has_ended and max(step, run.summary["steps"]) >= settings.steps.max_steps:
        return Resumption(step, is_finished=True)
    is_outdated = is_reworded or any(name.startswith(_SCORE_SETTINGS) for name in changed)
    if not is_outdated:
        names = [name for name in (*EARLIER_EVALUATIONS, step_name(step)) if name in run.names]
        progress = {step_name(step): TrainerState(step - 1, config["max_steps"])}
        verdicts = [
            scores_have_changed(task, settings, list(run.episodes(name)), progress.get(name))
            for name in names
        ]
        replayed = None if None in verdicts else any(verdicts)
        if is_outdated := (is_edited or "task_args" in changed) if replayed is None else replayed:
            display.say(
                "Changed since the run stopped: the task's problems, tool results or rewards.", "yellow"
            )
    if is_outdated and "before" in run.names:
        display.say(
            "Earlier scores cannot be compared with new ones, so this run will report no gain. To measure "
            "it, use eval with --against start.",
            "yellow",
        )
    return Resumption(step, False, is_outdated, has_ended and step >= config["max_steps"])


def _texts(wording: Any) -> Any:
    """Return a task's wording without the one entry that does not reach a prompt."""
    if not isinstance(wording, dict):
        return wording
    return {key: _texts(value) for key, value in wording.items() if key != "lists_calls"}


def rebuilt_metrics(run: Run, batch_size: int, step: int) -> dict[str, Any] | None:
    """Return what a step's episodes say of its metrics. A step that stored only a sample has none."""
    with suppress(TextEnvError):
        if len(episodes := list(run.episodes(step_name(step)))) >= batch_size:
            return {"step": step, **episode_metrics(episodes), "replay_gap": None}
    return None
