"""The interface between an episode and the thread or process that runs its task code."""

from collections.abc import Callable
from typing import Any

from .scope import Scope

PROCESS_MODE_HINT = "--tool_mode process runs each episode's code in its own process"


class OutOfTime(Exception):
    """A call timed out and was abandoned. This differs from a TimeoutError that the call itself raises."""


class Crashed(Exception):
    """The process that was running a call has died. The message says how."""


def unchanged(value: Any) -> Any:
    return value


class Worker:
    """Runs one episode's task code, one call at a time."""

    def __init__(self) -> None:
        self.abandoned: list[Scope] = []
        """The calls that were stopped. A thread of theirs may still be waiting in C code."""

    def run(
        self,
        function: Callable[[], Any],
        timeout: float | None,
        convert: Callable[[Any], Any] = unchanged,
        hook: str | None = None,
    ) -> Any:
        """Call `function`, await its result if that is needed, and return `convert(result)`.

        If `function` is a hook of a simulation, such as `finish`, pass its name as `hook`. An exception in it
        then becomes a `TextEnvError` with that name, and the file and line.
        """
        raise NotImplementedError

    def cpu_seconds(self) -> float:
        """Read a clock that runs while the call computes in this process, which slows everything else."""
        return 0.0

    def is_held_up(self, limit: float) -> bool:
        """Whether other calls keep the running one, which has this time limit, from going on."""
        return False

    def abandon(self) -> bool:
        """Stop the running call and all that it has started, and return whether there was one."""
        raise NotImplementedError

    def close(self) -> None:
        """Release the thread or the process."""
        raise NotImplementedError
