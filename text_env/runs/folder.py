"""Where each part of a run is kept."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml

from ..episode import Episode
from ..errors import TextEnvError
from ..settings import read_yaml
from . import lines
from .entries import Entry, brief, mentions, step_name
from .findings import Finding, find
from .records import from_record, to_record

FORMAT_VERSION = 1
SETTINGS_FILE = "text_env.yaml"
"""Beside a model's weights."""
_LIBRARIES = ("text-env", "torch", "transformers", "accelerate", "peft", "trl")


@dataclass(frozen=True)
class Run:
    """A run folder. It may be read while the run is still training."""

    path: Path

    @classmethod
    def create(cls, output_dir: str | None, name: str, settings: Mapping[str, Any]) -> Self:
        """Claim `output_dir`, or a new folder in `runs/`."""
        check_free(output_dir)
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in count(1):
            path = Path(output_dir or (stem if attempt == 1 else f"{stem}-{attempt}"))
            try:
                (path / "episodes").mkdir(parents=True)  # fails for the second of two runs that race here
                break
            except OSError as error:
                if output_dir or not (path / "episodes").is_dir():
                    raise TextEnvError(f"Cannot make the run folder {path}: {error.strerror}.") from None
        (path / "checkpoints").mkdir()
        (path / "metrics.jsonl").touch()
        versions = {library: version(library) for library in _LIBRARIES}
        config = {"format_version": FORMAT_VERSION, "versions": versions, **settings, "output_dir": str(path)}
        (path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        return cls(path)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        run = cls(Path(path))
        if not (run.path / "config.yaml").is_file():
            inside = sorted(run.path.glob("*/config.yaml"), key=lambda file: file.stat().st_mtime)
            hint = f" The newest run inside it is {inside[-1].parent}." if inside else ""
            why = "it has no config.yaml" if run.path.exists() else "it does not exist"
            raise TextEnvError(f"{path} is not a run folder: {why}.{hint}")
        if (found := run.config.get("format_version")) != FORMAT_VERSION:
            raise TextEnvError(f"{path} has format version {found}; this text-env reads {FORMAT_VERSION}.")
        return run

    @property
    def config(self) -> dict[str, Any]:
        return read_yaml(self.path / "config.yaml")

    @property
    def final(self) -> Path:
        """The folder of the trained model."""
        return self.path / "final"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / step_name(step)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry a step."""
        path = self.path / "metrics.jsonl"
        return [line for _, line in lines.read(path, _metrics)] if path.exists() else []

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        """Of a finished run: its time and, if it was evaluated, `before`, `after` and `difference`."""
        try:
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        except (OSError, ValueError) as error:
            raise TextEnvError(f"{self.path} has no readable summary.json: {error}") from None

    @property
    def names(self) -> list[str]:
        """Of the files of episodes, in order, such as `before`, `step-000001` and `validation-000010`."""
        return sorted((file.stem for file in (self.path / "episodes").glob("*.jsonl")), key=_in_time)

    def episodes(self, name: str) -> Iterator[Episode]:
        return (episode for _, episode in lines.read(self._file(name), _episode))

    def entries(self, name: str, text: str = "") -> list[Entry]:
        """A file's episodes in brief, which is much quicker. With `text`, only those that mention it."""
        found = lines.read(self._file(name), lambda line: (not text or mentions(line, text)) and brief(line))
        return [Entry(name, number, offset, *own) for number, (offset, own) in enumerate(found, 1) if own]

    def episode(self, entry: Entry) -> Episode:
        return next(lines.read(self._file(entry.name), _episode, entry.offset))[1]

    def findings(self) -> list[Finding]:
        """Signs of trouble, each with episodes that show it. A healthy run has none."""
        return find(self)

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        lines.append(self.path / "metrics.jsonl", [metrics])

    def add_episodes(self, name: str, episodes: Iterable[Episode]) -> None:
        lines.append(self._file(name), map(to_record, episodes))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        partial = self.path / ".summary.partial"  # a viewer must never see half of it
        partial.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        partial.rename(self.path / "summary.json")

    def _file(self, name: str) -> Path:
        return self.path / "episodes" / f"{name}.jsonl"


def stored_episodes(path: Path) -> Iterator[Episode]:
    """Every episode of a run folder, or of one of its files."""
    if not path.is_dir():
        return (episode for _, episode in lines.read(path, _episode))
    run = Run.open(path)
    return (episode for name in run.names for episode in run.episodes(name))


def saved_model(path: Path) -> tuple[Path, dict[str, Any]]:
    """The folder of a run's final model, a checkpoint or an export, and the settings of its training."""
    if not (path / SETTINGS_FILE).is_file():
        path = Run.open(path).final
        if not path.is_dir():
            raise TextEnvError(
                f"{path.parent} has no final/ model. Pass one of its checkpoints/ as the model."
            )
    return path, read_yaml(path / SETTINGS_FILE)


def check_free(output_dir: str | None, flag: str = "--output_dir") -> None:
    if output_dir and (path := Path(output_dir)).exists() and (path.is_file() or any(path.iterdir())):
        raise TextEnvError(f"{path} already exists, and nothing is overwritten. Choose another {flag}.")


def _episode(line: bytes) -> Episode:
    return from_record(json.loads(line))


def _metrics(line: bytes) -> dict[str, Any]:
    """What is not a finite number is None, as an absent figure is."""
    record = json.loads(line)
    finite = {
        key: value if value is not None and math.isfinite(value) else None for key, value in record.items()
    }
    return finite | {"step": int(record["step"])}


def _in_time(name: str) -> tuple[float, str]:
    step = name.rpartition("-")[2]
    return {"before": -2, "warm": -1}.get(name, int(step) if step.isdecimal() else math.inf), name
