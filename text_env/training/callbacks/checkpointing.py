"""Decides when to save a checkpoint."""

import time
from typing import Any

from ...config.groups import CUSTOM, CheckpointSettings
from ...console.display import Display
from ...console.training import show_how_to_resume
from ...errors import explained
from ...records.episode import Episode
from ...runs.folder import Run
from .. import signals
from ..run import checkpoints
from ..state import RunState
from ..trainer import Trainer
from .callback import Callback


class Checkpointing(Callback):
    """Saves by step, by time, at a new best validation score, at the end, and when the run fails.

    It must come after `Validation`, whose score it reads. It must come before `RunLog`, so that a step that
    has its line of metrics also has its checkpoint. A warm start is saved as step 0.
    """

    def __init__(self, settings: CheckpointSettings, run: Run, display: Display, state: RunState) -> None:
        self._settings, self._run, self._display = settings, run, display
        self._saved_at, self._saved_position = time.monotonic(), _position(state)

    def on_warm_start_begin(self, trainer: Trainer, batches_left: int) -> None:
        self._saved_at = time.monotonic()

    def on_warm_start_batch_end(self, trainer: Trainer, batches_left: int) -> None:
        trainer.processes.on_main(lambda: self._save(trainer) if self._is_overdue() else None)

    def on_warm_start_end(self, trainer: Trainer) -> None:
        trainer.processes.on_main(lambda: self._save(trainer, state_changed=True))

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        state, score, interval = trainer.state, metrics.get("validation/mean"), self._settings.save_steps
        is_best = score is not None and (state.best is None or score > state.best[0])
        is_kept = bool(interval) and state.step % interval == 0

        def save_if_due() -> None:
            if is_best or is_kept or self._is_overdue():
                self._save(trainer, state_changed=is_best or is_kept)

        with signals.deferred():
            if is_best:
                state.best = metrics["validation/mean"], state.step
            if is_kept:
                state.kept_steps.append(state.step)
            trainer.processes.on_main(save_if_due)

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.processes.on_main(lambda: self._save(trainer, state_changed=True))

    def on_failure(self, trainer: Trainer) -> None:
        processes = trainer.processes
        try:
            # Unless the model is sharded, the main process saves alone, as another process may have died.
            if trainer.weights_match_state and trainer.policy.is_sharded:
                processes.on_main(lambda: self._save(trainer))
            elif trainer.weights_match_state and processes.is_main:
                self._save(trainer)
        except Exception as error:  # The original failure is the one to raise.
            self._display.say(f"No checkpoint could be saved. {explained(error) or error}", "yellow")
        if processes.is_main and self._run.checkpoints:
            from_python = trainer.task.origin is None or self._run.config["algorithm"].startswith(CUSTOM)
            show_how_to_resume(self._display, self._run, from_python)

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._settings.save_minutes

    def _save(self, trainer: Trainer, state_changed: bool = False) -> None:
        """Save and prune. It runs in the main process."""
        run, state = self._run, trainer.state
        if not any(position := _position(state)):
            return
        with signals.deferred():
            if position != self._saved_position:
                checkpoints.save(run.checkpoint(state.step), trainer, run, with_state=True)
                self._saved_position = position
            elif state_changed:
                checkpoints.write_state(run.checkpoint(state.step), state)
            best_step = state.best[1] if state.best else None
            checkpoints.prune(run, state.kept_steps, self._settings.save_total_limit, best_step)
        self._saved_at = time.monotonic()


def _position(state: RunState) -> tuple[int, int, bool]:
    """How far training has come. It changes whenever the weights or the optimiser do."""
    return state.step, len(state.sft_losses), state.warm_start is not None
