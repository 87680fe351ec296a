"""Sends a run's metrics and sample transcripts to TensorBoard, wandb or trackio."""

import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from accelerate.tracking import TensorBoardTracker, TrackioTracker, WandBTracker

from ...config.secrets import HIDDEN
from ...errors import TextEnvError
from ...formatting import printable
from ...records.episode import Episode
from ...runs.folder import Run
from ..trainer import Trainer
from .callback import Callback

_COLUMNS = ["step", "score", "end", "transcript"]
_TRANSCRIPT_STEPS_PER_RUN = 10
_MAX_TRANSCRIPT_CHARACTERS = 20_000


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise TextEnvError(f"--report_to {name} needs that package: pip install {name}")


class Trackers(Callback):
    """Reports every step from `first_step` on. A resumed run continues the tracker run that it began."""

    def __init__(self, names: Sequence[str], run: Run, first_step: int) -> None:
        self._names, self._run, self._first_step = names, run, first_step
        self._trackers: list[Any] = []
        self._open = ExitStack()

    def on_train_begin(self, trainer: Trainer) -> None:
        trainer.processes.on_main(lambda: self._trackers.extend(map(self._start, self._names)))

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        step, last = metrics["step"], trainer.settings.max_steps
        numbers = {key: value for key, value in metrics.items() if value is not None and key != "step"}
        with_transcripts = episodes and (
            step in (1, last) or step % max(last // _TRANSCRIPT_STEPS_PER_RUN, 1) == 0
        )

        def report() -> None:
            for tracker in self._trackers:
                samples = {"transcripts": _samples(tracker.name, step, episodes)} if with_transcripts else {}
                tracker.log(numbers | samples, step=step)

        trainer.processes.on_main(report)

    def on_train_end(self, trainer: Trainer) -> None:
        self._open.close()

    def on_failure(self, trainer: Trainer) -> None:
        self._open.close()

    def _start(self, name: str) -> Any:
        path, is_resumed = self._run.path, self._first_step > 1
        if name == "tensorboard":
            tracker = TensorBoardTracker("tensorboard", path, purge_step=self._first_step)
        elif name == "wandb":  # Its folder names end in the run's id. It ignores steps that it already has.
            latest = max(
                path.glob("wandb/*run-*-*"), key=lambda folder: folder.name.split("-")[-2], default=None
            )
            resume = (
                {"id": latest.name.rpartition("-")[2], "resume": "allow"} if latest and is_resumed else {}
            )
            # wandb would record the command line, which may contain a password.
            private = {"x_disable_meta": HIDDEN in str(self._run.shareable_config)}
            tracker = WandBTracker("text-env", name=path.name, dir=path, settings=private, **resume)
        else:
            tracker = TrackioTracker("text-env", name=path.name, resume="allow" if is_resumed else "never")
        try:
            tracker.start()
        except Exception as error:  # A missing login, for example. Each tracker has its own error classes.
            raise TextEnvError(f"Cannot start {name}: {error}") from error
        self._open.callback(tracker.finish)
        # TensorBoard accepts only numbers and strings.
        config = self._run.shareable_config.items()
        tracker.store_init_configuration(
            {key: value if isinstance(value, int | float | str) else str(value) for key, value in config}
        )
        return tracker


def _samples(tracker: str, step: int, episodes: Sequence[Episode]) -> Any:
    """Return the step's best, median and worst episodes, in the form that the tracker accepts."""
    ranked = sorted(episodes, key=lambda episode: (episode.score is None, -(episode.score or 0)))
    chosen = [ranked[index] for index in dict.fromkeys([0, len(ranked) // 2, len(ranked) - 1])]
    rows = [[step, episode.score, episode.end, _transcript(episode)] for episode in chosen]
    if tracker != "tensorboard":
        return import_module(tracker).Table(columns=_COLUMNS, data=rows)
    # TensorBoard has no tables. It renders text as Markdown, which leaves an indented block unchanged.
    return "\n\n".join(
        f"Score {row[1]}, ended by {row[2]}\n\n{textwrap.indent(str(row[3]), '    ')}" for row in rows
    )


def _transcript(episode: Episode) -> str:
    text = printable("\n".join(f"[{s.source}] {s.text}" for h in episode.histories for s in h.segments))
    half, excess = _MAX_TRANSCRIPT_CHARACTERS // 2, len(text) - _MAX_TRANSCRIPT_CHARACTERS
    return text if excess <= 0 else f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"
