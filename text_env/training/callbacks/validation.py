"""Scores the policy on the validation split during training."""

from typing import Any

from ...config.groups import ValidationSettings
from ...config.seeds import HELD_OUT_KEY
from ...evaluation.statistics import Tally
from ...records.episode import Episode
from ...runs.entries import step_name
from ...tasks.task import held_out_problems
from ..trainer import Trainer
from .callback import Callback
from .run_log import RunLog


class Validation(Callback):
    """Adds `validation/mean` and its interval to the metrics, every `eval_steps` steps and at the last."""

    def __init__(self, settings: ValidationSettings, log: RunLog) -> None:
        self._settings, self._log = settings, log

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        step, interval = metrics["step"], self._settings.steps
        if interval and (step % interval == 0 or step == trainer.settings.max_steps):
            metrics |= self._validate(trainer, step)

    def _validate(self, trainer: Trainer, step: int) -> dict[str, float | None]:
        problems = held_out_problems(trainer.task, "validation", self._settings.episodes, trainer.seed)
        episodes = list(trainer.play(problems, HELD_OUT_KEY))
        self._log.write(lambda writer: writer.add_episodes(step_name(step, "validation"), episodes))
        if not (tally := Tally.of(episodes)).scores:
            return {}
        summary = tally.summary()
        low, high = summary["ci95"] or (None, None)
        tasks = {f"validation/tasks/{name}": part["mean"] for name, part in summary.get("tasks", {}).items()}
        return {"validation/mean": summary["mean"], "validation/low": low, "validation/high": high} | tasks
