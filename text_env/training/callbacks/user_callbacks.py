"""Runs the callbacks that the user passed to `train`."""

from collections.abc import Sequence
from typing import Any

from ...errors import TextEnvError
from ...records.episode import Episode
from ...runs.entries import step_name
from ...runs.folder import Run
from ...tasks.simulation import finite
from ..state import CallbackState, RunState, storable_state
from ..trainer import Trainer
from .callback import Callback


class UserCallbacks(Callback):
    """Shows each step to the user's callbacks once, even across a resume, and keeps their state.

    It comes after `Validation`, whose score they may read, and before the step is saved and logged.
    """

    def __init__(self, callbacks: Sequence[Callback], run: Run, state: RunState) -> None:
        names = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {
            f"{name} {names[:index].count(name) + 1}": callbacks[index] for index, name in enumerate(names)
        }
        self._run, self._errors = run, list[Exception]()
        for name, stored in state.callbacks.states.items():
            if name in self._callbacks and stored is not None:
                self._callbacks[name].load_state(stored)

    def on_warm_start_begin(self, trainer: Trainer, batches_left: int) -> None:
        self._call("on_warm_start_begin", trainer, batches_left)

    def on_warm_start_batch_end(self, trainer: Trainer, batches_left: int) -> None:
        self._call("on_warm_start_batch_end", trainer, batches_left)
        trainer.state.callbacks = CallbackState(states=self._states())

    def on_warm_start_end(self, trainer: Trainer) -> None:
        self._call("on_warm_start_end", trainer)
        trainer.state.callbacks = CallbackState(states=self._states())

    def on_train_begin(self, trainer: Trainer) -> None:
        self._call("on_train_begin", trainer)

    def on_rollout_end(self, trainer: Trainer, episodes: list[Episode]) -> None:
        self._call("on_rollout_end", trainer, episodes)

    def on_update_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        before = dict(metrics)
        self._call("on_update_end", trainer, metrics, episodes)
        metrics |= _added(before, metrics)

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        """An error waits for `on_train_end`, so that the complete step is still saved and logged."""
        state, step, shown = trainer.state, metrics["step"], dict(metrics)
        if state.callbacks.step != step:
            try:
                self._call("on_step_end", trainer, shown, episodes or self._stored_episodes(step))
                state.callbacks = CallbackState(
                    step=step, states=self._states(), metrics=_added(metrics, shown)
                )
            except Exception as error:
                state.callbacks = CallbackState(step=step, states=state.callbacks.states)
                self._errors.append(error)
                trainer.stop()
        metrics |= state.callbacks.metrics

    def on_train_end(self, trainer: Trainer) -> None:
        for error in self._errors:
            raise error
        self._call("on_train_end", trainer)

    def on_failure(self, trainer: Trainer) -> None:
        for callback in self._callbacks.values():
            callback.on_failure(trainer)

    def _call(self, method: str, trainer: Trainer, *arguments: Any) -> None:
        """An error in one process is raised in all of them."""

        def call_each() -> None:
            for callback in self._callbacks.values():
                getattr(callback, method)(trainer, *arguments)

        trainer.processes.on_all(call_each)

    def _states(self) -> dict[str, Any]:
        return {name: storable_state(callback) for name, callback in self._callbacks.items()}

    def _stored_episodes(self, step: int) -> list[Episode]:
        return list(self._run.episodes(name)) if (name := step_name(step)) in self._run.names else []


def _added(before: dict[str, Any], after: dict[str, Any]) -> dict[str, float | None]:
    if after.get("step") != before["step"]:
        raise TextEnvError("A callback may add metrics, but must not change 'step'.")
    return {
        str(name): None if value is None else finite(value, f"The metric '{name}' from a callback")
        for name, value in after.items()
        if name not in before or before[name] is not value
    }
