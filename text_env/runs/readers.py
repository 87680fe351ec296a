"""Keeps a run that is still training from deleting a checkpoint that another command is about to load.

A reader takes a shared lock on the checkpoint's settings file, which needs no permission to write. The
operating system releases it if the reader dies. On Windows, an open file by itself prevents the deletion.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from . import atomic
from .trained import SETTINGS_FILE

_held: ContextVar[ExitStack | None] = ContextVar("held", default=None)


@contextmanager
def holding_checkpoints() -> Iterator[ExitStack]:
    """Keep each checkpoint that `hold` is given until the block, or the decorated function, ends."""
    with ExitStack() as files:
        token = _held.set(files)
        try:
            yield files
        finally:
            _held.reset(token)


def hold(checkpoint: Path) -> bool:
    """Hold a checkpoint, if this is inside `holding_checkpoints`. Return False if it is already gone."""
    if (files := _held.get()) is not None:
        with suppress(OSError):  # Some file systems have no locks.
            _lock(files.enter_context((checkpoint / SETTINGS_FILE).open("rb")), is_reader=True)
    return checkpoint.is_dir()


def remove_unless_held(checkpoint: Path) -> None:
    """Delete a checkpoint. One that a reader holds is left for a later call."""
    with ExitStack() as files:
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            _lock(files.enter_context((checkpoint / SETTINGS_FILE).open("r+b")), is_reader=False)
        except BlockingIOError:
            return
        except OSError:
            pass
        if sys.platform == "win32":
            files.enter_context(suppress(PermissionError))
        atomic.remove(checkpoint)


def _lock(file: IO[bytes], is_reader: bool) -> None:
    """A reader waits for a deletion to end, but training never waits for a reader."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH if is_reader else fcntl.LOCK_EX | fcntl.LOCK_NB)
    elif not is_reader:
        file.close()
