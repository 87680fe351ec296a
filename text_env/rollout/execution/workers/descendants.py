"""Finds and kills the processes that a task's code has started, however far they have moved from it."""

from collections.abc import Iterable
from contextlib import suppress

import psutil

_MAX_ROUNDS = 8


def kill_all(processes: Iterable[psutil.Process], variable: str, value: str | None = None) -> None:
    """Kill `processes`, those that have the environment variable, and the descendants of both.

    The variable finds a process whose parent has ended, such as a shell's background job. With a `value`,
    only that value counts.
    """
    found: set[psutil.Process] = set()
    for _ in range(_MAX_ROUNDS):  # A process may start another before it is suspended.
        roots = {*processes, *found, *(p for p in psutil.process_iter() if _is_marked(p, variable, value))}
        if not (new := {member for root in roots for member in _family(root)} - found):
            break
        for process in new:  # A shell whose child died first would run its next command.
            with suppress(psutil.Error):
                process.suspend()
        found |= new
    for process in found:
        with suppress(psutil.Error):
            process.kill()


def _is_marked(process: psutil.Process, variable: str, value: str | None) -> bool:
    with suppress(psutil.Error, OSError):
        mark = process.environ().get(variable)
        return mark is not None and value in (None, mark)
    return False


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)] if process.is_running() else []
    return []
