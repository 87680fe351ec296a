"""Writes the episodes and the metrics of each step to the run folder."""

from collections.abc import Callable
from typing import Any, TypeVar

from ...console.display import Display
from ...models.distributed.processes import Processes
from ...records.episode import Episode
from ...runs.writer import RunWriter
from .. import signals
from ..trainer import Trainer
from .callback import Callback

Result = TypeVar("Result")


class RunLog(Callback):
    """Gives every process access to the run folder's writer, which only the main process has."""

    def __init__(self, processes: Processes, display: Display, max_transcript_mb: float) -> None:
        self._processes, self._display, self._max_bytes = processes, display, max_transcript_mb * 1e6
        self._writer: RunWriter | None = None

    def open(self, make_writer: Callable[[], RunWriter]) -> None:
        """Lock the run folder. All processes call this, and `make_writer` runs in the main one."""

        def open_writer() -> None:
            self._writer = make_writer()
            self._writer.max_bytes = self._max_bytes

        self._processes.on_main(open_writer)

    def write(self, action: Callable[[RunWriter], Result]) -> Result:
        """Run `action` in the main process. All processes call this, and all get its result or its error."""

        def on_main() -> Result:
            assert self._writer is not None
            return action(self._writer)

        return self._processes.on_main(on_main)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def on_update_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        stored = self.write(lambda writer: writer.add_step(metrics["step"], episodes))
        if stored < len(episodes):
            metrics["episodes/stored"] = stored
            if "episodes/stored" not in trainer.state.metrics:
                self._display.say(
                    "The transcripts have reached --max_transcript_mb. From now on, each step stores only "
                    "its best episode, its worst and a sample.",
                    "yellow",
                )

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        with signals.deferred():
            self.write(lambda writer: writer.add_metrics(metrics))
