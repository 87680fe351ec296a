"""Writes a run folder. Only one process at a time can write to it."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from ..config.secrets import without_secrets
from ..errors import TextEnvError, explained
from ..records.episode import Episode
from ..records.picture import FOLDER, pictures_in
from . import atomic, lines
from .entries import step_name
from .folder import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, Run
from .migrations import FORMAT_VERSION
from .serialization import to_record

_LIBRARIES = ("text-env", "torch", "transformers", "accelerate", "peft", "trl")
_LOCK = ".lock"
_SAMPLE_SIZE = 2  # Episodes stored per step besides the best and the worst, once the size limit is reached.


class RunWriter:
    """Holds the folder's lock until it is closed. If the process dies, the operating system releases it."""

    def __init__(self, path: Path) -> None:
        self.run = Run(path)
        self._lock = FileLock(path / _LOCK, thread_local=False)
        self._bytes = 0
        self.max_bytes = math.inf
        """Past this size, a step stores only a few episodes, and no new picture is stored."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise TextEnvError(
                f"Another process is writing {path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise explained(error) or TextEnvError(f"Cannot write in {path}: {error.strerror}.") from None

    @classmethod
    def create(
        cls, output_dir: str | None, name: str, settings: Mapping[str, Any], home: Path = Path()
    ) -> Self:
        """Start a run in `output_dir`, or else in a new folder in `runs/` under `home`."""
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in count(1):
            path = home / (output_dir or (stem if attempt == 1 else f"{stem}-{attempt}"))
            try:
                path.mkdir(parents=True, exist_ok=bool(output_dir))
                break
            except OSError as error:
                if output_dir or not path.is_dir():
                    raise TextEnvError(f"Cannot make the run folder {path}: {error.strerror}.") from None
        writer = cls(path)
        try:
            check_free(str(path))
            writer.write_config(settings)  # This comes first, because the config file marks a run folder.
            for folder in "episodes", "checkpoints":
                (path / folder).mkdir()
            (path / METRICS_FILE).touch()
        except BaseException:
            writer.close()
            raise
        return writer

    def close(self) -> None:
        self._lock.release()

    def write_config(self, settings: Mapping[str, Any]) -> None:
        config = {"format_version": FORMAT_VERSION, "versions": versions(), **without_secrets(settings)}
        with atomic.writing(self.run.path / CONFIG_FILE) as file:
            file.write_text(
                yaml.safe_dump(config | {"output_dir": str(self.run.path)}, sort_keys=False), "utf-8"
            )

    def count_transcripts(self) -> None:
        """Measure the episode files and the pictures that a resumed run already has."""
        files = *map(self.run.file, self.run.names), *(self.run.path / FOLDER).glob("*")
        self._bytes = sum(file.stat().st_size for file in files)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        lines.append(self.run.path / METRICS_FILE, [metrics])

    def add_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        for history in (history for episode in episodes for history in episode.histories):
            for picture in pictures_in(history.text):
                file = self.run.path / FOLDER / picture.file_name
                if self._bytes + len(picture.data) <= self.max_bytes and not file.exists():
                    file.parent.mkdir(exist_ok=True)
                    with atomic.writing(file) as partial:
                        self._bytes += partial.write_bytes(picture.data)
        self._bytes += lines.append(self.run.file(name), map(_record, episodes))

    def add_step(self, step: int, episodes: Sequence[Episode]) -> int:
        """Store episodes, and return how many. Past `max_bytes`, store only the best, worst and a sample."""
        indices: Iterable[int] = range(len(episodes))
        if self._bytes >= self.max_bytes:
            scored = sorted((e.score, index) for index, e in enumerate(episodes) if e.score is not None)
            # The episodes are in random order, so evenly spaced ones are a random sample.
            sample = (part * len(episodes) // _SAMPLE_SIZE for part in range(_SAMPLE_SIZE))
            indices = sorted({*(index for _, index in scored[:1] + scored[-1:]), *sample})
        self.add_episodes(step_name(step), stored := [episodes[index] for index in indices])
        return len(stored)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with atomic.writing(self.run.path / SUMMARY_FILE) as file:
            file.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")


def _record(episode: Episode) -> dict[str, Any]:
    """A note or the reason for a missing score often quotes an exception, which may contain a key."""
    notes = {name: without_secrets(note) for name, note in episode.notes.items()}
    return to_record(episode) | {"notes": notes, "unscored": without_secrets(episode.unscored)}


def versions() -> dict[str, str]:
    """Return the versions of the installed libraries. text-env itself has none if it runs from a checkout."""
    found = {}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found


def check_free(output_dir: str | None, flag: str = "--output_dir") -> None:
    """Raise unless the folder is missing or empty. A lock file and temporary files do not count."""
    if not output_dir or not (path := Path(output_dir)).exists():
        return
    if path.is_file() or any(
        entry.name != _LOCK and not atomic.is_leftover(entry) for entry in path.iterdir()
    ):
        resumable = flag == "--output_dir" and any(path.glob("checkpoints/*"))
        hint = ", or continue it with --resume_from_checkpoint auto" * resumable
        raise TextEnvError(f"{path} already exists, and nothing is overwritten. Choose another {flag}{hint}.")
