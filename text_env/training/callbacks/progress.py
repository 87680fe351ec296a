"""Shows the progress of training in the terminal."""

from contextlib import ExitStack
from typing import Any

from ...console.display import Display
from ...console.evaluation import sum_notice
from ...console.training import show_warm_start, step_progress
from ...records.episode import Call, Episode
from ...rollout.execution.workers.worker import PROCESS_MODE_HINT
from ..trainer import Trainer
from .callback import Callback


class ProgressDisplay(Callback):
    """Shows progress bars and each step's metrics, and points out likely faults of the task."""

    def __init__(self, display: Display, in_processes: bool) -> None:
        self._in_processes = in_processes
        self._display, self._live = display, ExitStack()
        self._reported: set[str] = set()

    def on_warm_start_begin(self, trainer: Trainer, batches_left: int) -> None:
        self._advance = self._live.enter_context(
            self._display.progress(batches_left, "Warm start (SFT)", "batches")
        )

    def on_warm_start_batch_end(self, trainer: Trainer, batches_left: int) -> None:
        self._advance()

    def on_warm_start_end(self, trainer: Trainer) -> None:
        self._live.close()
        if trainer.state.warm_start:
            show_warm_start(self._display, trainer.state.warm_start)

    def on_train_begin(self, trainer: Trainer) -> None:
        progress = step_progress(self._display, trainer.settings.max_steps, trainer.state.step)
        self._show_step = self._live.enter_context(progress)

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        for kind, text in _likely_faults(episodes, self._in_processes).items():
            if kind not in self._reported:
                self._reported.add(kind)
                self._display.say(text, "yellow")
        self._show_step(metrics)

    def on_train_end(self, trainer: Trainer) -> None:
        self._live.close()

    def on_interrupt_delayed(self, trainer: Trainer) -> None:
        self._display.say(
            "Finishing this update in order to save it. Killing the run now keeps the last checkpoint."
        )

    def on_failure(self, trainer: Trainer) -> None:
        self._live.close()


def _advice(call: Call, in_processes: bool) -> str:
    return (
        "" if in_processes or call.error != "timeout" else f" If it computes, note that {PROCESS_MODE_HINT}."
    )


def _likely_faults(episodes: list[Episode], in_processes: bool) -> dict[str, str]:
    """Return a message for each kind of fault that the counts in the metrics would hide."""
    faults = {
        f"tool {call.name}": f"The first failure of {call.name}: {call.result}{_advice(call, in_processes)}"
        for episode in reversed(episodes)
        for call in reversed(episode.calls)
        if call.error in ("exception", "timeout", "crash")
    }
    if reason := next((episode.unscored for episode in episodes if episode.unscored), None):
        faults["unscored"] = f"The first unscored episode: {reason}"
    if episodes and not any(episode.rewards or episode.unscored for episode in episodes):
        faults["rewards"] = "No episode of this step got a reward. Does the simulation define `finish`?"
    alone = [episode for episode in episodes if not (episode.problem and episode.problem.task)]
    if notice := sum_notice(dict.fromkeys(name for episode in alone for name in episode.components)):
        faults["sum"] = notice
    return faults
