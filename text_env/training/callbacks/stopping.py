"""Stops a run early: when its validation score no longer improves, or in time for `max_time`."""

import time
from typing import Any

from ...config.groups import ValidationSettings
from ...console.display import Display
from ...records.episode import Episode
from ..trainer import Trainer
from .callback import Callback


class EarlyStopping(Callback):
    """It must come after `Checkpointing`, which records the best step. That is all the state it needs."""

    def __init__(self, patience: int, interval: int, last_step_is_logged: bool, display: Display) -> None:
        self._patience, self._interval, self._display = patience, interval, display
        self._last_step_is_logged = last_step_is_logged

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._last_step_is_logged:  # Otherwise its validation is still to come.
            self._stop_if_stalled(trainer)

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        self._stop_if_stalled(trainer)

    def _stop_if_stalled(self, trainer: Trainer) -> None:
        step, best = trainer.state.step, trainer.state.best
        if best is None or step >= trainer.settings.max_steps:
            return
        if step // self._interval - best[1] // self._interval >= self._patience:
            self._display.say(
                f"Stopping early after step {step}, because validation has not improved since step "
                f"{best[1]}. To train further, resume with a larger --early_stopping_patience."
            )
            trainer.stop()


class TimeLimit(Callback):
    """Stops training when another step and the final evaluation would pass the monotonic `deadline`."""

    def __init__(self, deadline: float, validation: ValidationSettings, display: Display) -> None:
        self._deadline, self._display = deadline, display
        self._validation_episodes = validation.episodes if validation.steps else 0

    def on_warm_start_batch_end(self, trainer: Trainer, batches_left: int) -> None:
        if batches_left:
            self._stop_if_late(trainer)

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.state.step < trainer.settings.max_steps:
            self._stop_if_late(trainer)

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        self.on_train_begin(trainer)

    def _stop_if_late(self, trainer: Trainer) -> None:
        state = trainer.state
        rollout, update = (state.metrics.get(key, 0) for key in ("time/rollout", "time/update"))
        validation = rollout * self._validation_episodes / trainer.settings.batch_size
        finish = time.monotonic() + rollout + update + validation + state.evaluation_seconds
        if trainer.processes.on_main(lambda: finish > self._deadline) and not trainer.stop_requested:
            when = f"after step {state.step}" if state.step else "before the first step"
            self._display.say(f"Stopping {when} because of --max_time. The run can be resumed.")
            state.ran_out_of_time = True
            trainer.stop()
