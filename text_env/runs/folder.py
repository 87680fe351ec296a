"""Reading a run folder."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from ..config.secrets import without_secrets
from ..errors import TextEnvError, warn
from ..records.episode import Episode
from . import lines, readers
from .entries import Entry, label_of, step_name, step_of, summarise
from .evidence import Finding
from .findings import find, unchecked
from .gains import Gain, gains_in
from .migrations import check_format, read_config
from .serialization import from_record
from .trained import SETTINGS_FILE

State = TypeVar("State")
CONFIG_FILE, METRICS_FILE, SUMMARY_FILE = "config.yaml", "metrics.jsonl", "summary.json"
STATE_FILE, TENSORS_FILE = "state.json", "state.safetensors"
"""These are part of each checkpoint."""
BASE_FOLDER, START_FOLDER = "base", "start"
"""The run's own copies of the full weights that it started from, and of any adapter on them."""


@dataclass(frozen=True)
class Run:
    """A run folder. It may be read while the run is still training."""

    path: Path

    @classmethod
    def open(cls, path: str | Path) -> Self:
        run = cls(Path(path).expanduser())
        if not (run.path / CONFIG_FILE).is_file():
            inside = sorted(run.path.glob(f"*/{CONFIG_FILE}"), key=lambda file: file.stat().st_mtime)
            hint = f" The newest run inside it is {inside[-1].parent}." if inside else ""
            if run.path.parent.name == "checkpoints" and (run.path.parents[1] / CONFIG_FILE).is_file():
                hint = f" A run replaces its checkpoints. For the latest one, pass {run.path.parents[1]}."
            why = "it has no config.yaml" if run.path.exists() else "it does not exist"
            raise TextEnvError(f"{path} is not a run folder: {why}.{hint}")
        check_format(run.config, path)
        return run

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.path / CONFIG_FILE)

    @property
    def shareable_config(self) -> dict[str, Any]:
        """The settings without passwords and keys, which an older run may have stored."""
        return dict(without_secrets(self.config))

    @property
    def final(self) -> Path:
        """The folder of the trained model."""
        return self.path / "final"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / step_name(step)

    @property
    def checkpoints(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        steps = {step_of(path.name) for path in (self.path / "checkpoints").glob("step-*")} - {math.inf}
        return sorted(int(step) for step in steps if self.checkpoint(int(step)).is_dir())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The metrics of each step."""
        path = self.path / METRICS_FILE
        by_step = {line["step"]: line for _, line in lines.read(path, _metrics)} if path.exists() else {}
        return [by_step[step] for step in sorted(by_step)]

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY_FILE).exists()

    @property
    def summary(self) -> dict[str, Any]:
        """A finished run's duration and, if it was evaluated, `before`, `after` and `difference`."""
        try:
            return dict(json.loads((self.path / SUMMARY_FILE).read_bytes()))
        except (OSError, ValueError) as error:
            raise TextEnvError(f"{self.path} has no readable summary.json: {error}") from None

    @property
    def names(self) -> list[str]:
        """The files of episodes in order, such as `before`, `step-000001` and `validation-000010`."""
        return sorted(
            (file.stem for file in (self.path / "episodes").glob("*.jsonl")),
            key=lambda name: (step_of(name), name),
        )

    @property
    def labels(self) -> dict[str, str]:
        """The short form of each of `names`, such as `before`, `1` and `val-10`."""
        return {name: label_of(name) for name in self.names}

    def episodes(self, name: str) -> Iterator[Episode]:
        return (episode for _, episode in lines.read(self.file(name), _episode))

    def entries(self, name: str, where: Callable[[bytes], bool] = bool) -> list[Entry]:
        """Return summaries of the episodes, much faster than `episodes`.

        `where` chooses among their lines.
        """
        found = lines.read(self.file(name), lambda line: where(line) and summarise(line))
        return [Entry(name, number, offset, *rest) for number, (offset, rest) in enumerate(found, 1) if rest]

    def episode(self, entry: Entry) -> Episode:
        return next(lines.read(self.file(entry.name), _episode, entry.offset))[1]

    def findings(self) -> list[Finding]:
        """Return signs of trouble, each with episodes that show it. A healthy run has none."""
        return find(self)

    def unchecked(self) -> str | None:
        """Say which checks of `findings` have too little data to judge. Return None if all have enough."""
        return unchecked(self)

    def gains(self) -> list[Gain]:
        """Return a finished run's held-out gain, and then RL's share of it if there was a warm start."""
        summary = self.summary if self.finished else {}
        return list(gains_in(summary, lambda name: self.entries(name) if self.file(name).exists() else []))

    def file(self, name: str) -> Path:
        return self.path / "episodes" / f"{name}.jsonl"


def stored_episodes(path: Path) -> Iterator[Episode]:
    """Yield every episode of a run folder, or of one of its files."""
    if not path.is_dir():
        return (episode for _, episode in lines.read(path, _episode))
    run = Run.open(path)
    return (episode for name in run.names for episode in run.episodes(name))


def run_around(path: Path) -> Path:
    """Return the run folder that contains one of a run's models. Return any other path as it is."""
    whole = path.resolve()
    above = whole.parent.parent if whole.parent.name == "checkpoints" else whole.parent
    if (path / SETTINGS_FILE).is_file() or whole.name in (BASE_FOLDER, START_FOLDER):
        # The model may have been copied into a project with another config.yaml.
        with suppress(TextEnvError):
            return Run.open(above).path
    return path


def saved_model(path: Path) -> tuple[Path, dict[str, Any]]:
    """Return the folder of a run's final model, a checkpoint or an export, and its training settings.

    A run that has not finished gives its latest checkpoint. Inside `holding_checkpoints`, the run does not
    delete that checkpoint.
    """
    path = path.expanduser().absolute()
    if (path / SETTINGS_FILE).is_file() and readers.hold(path):
        warn_if_stale(path)
    else:
        path = _latest_model(Run.open(path))
    return path, read_config(path / SETTINGS_FILE)


def model_in(folder: Path) -> Path:
    """Return a run's latest model. Any other folder is taken to be a model itself."""
    is_ours = (folder / CONFIG_FILE).exists() or (folder / SETTINGS_FILE).exists()
    return saved_model(folder)[0] if is_ours else folder


def _latest_model(run: Run) -> Path:
    while not (run.finished and run.final.is_dir()) and (steps := run.checkpoints):
        if readers.hold(checkpoint := run.checkpoint(steps[-1])):  # Otherwise a later one has replaced it.
            state = "has no final/ model" if run.finished else "has not finished"
            warn(f"{run.path} {state}, so its latest checkpoint is used, from step {steps[-1]}.")
            return checkpoint
    if run.final.is_dir():
        return run.final
    if (minutes := run.config.get("save_minutes")) is None:
        raise TextEnvError(f"{run.path} contains an evaluation, and no model.")
    raise TextEnvError(
        f"{run.path} has no final/ model and no checkpoint yet. While it trains, it saves one every "
        f"{minutes:g} minutes (--save_minutes)."
    )


def warn_if_stale(model: Path) -> None:
    """Warn about the final model of a run that was extended, and has not finished again."""
    run = Run(run_around(model))
    if model.resolve() == run.final.resolve() and not run.finished and run.checkpoints:
        warn(f"{model} predates its run's extension. The latest checkpoint is step {run.checkpoints[-1]}.")


def read_state(checkpoint: Path, parse: Callable[[Any], State]) -> State:
    """Read a checkpoint's state.json, and pass its contents through `parse`."""
    try:
        return parse(json.loads((checkpoint / STATE_FILE).read_bytes()))
    except (OSError, ValueError) as error:
        raise TextEnvError(
            f"Cannot read the checkpoint {checkpoint}: {' '.join(str(error).split())}. Every process must "
            "be able to see it. If it is damaged, delete it to resume from an earlier one, if there is one."
        ) from None


def _episode(line: bytes) -> Episode:
    return from_record(json.loads(line))


def _metrics(line: bytes) -> dict[str, Any]:
    """A value that is not finite becomes None, and fields that are not numbers are ignored."""
    record = json.loads(line)
    numbers = {key: value for key, value in record.items() if isinstance(value, int | float | None)}
    finite = {key: value if value is None or math.isfinite(value) else None for key, value in numbers.items()}
    return finite | {"step": int(record["step"])}
