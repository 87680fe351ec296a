"""Limits that stop a run when its tools, its judge or its endpoint keep failing."""

from ..errors import TextEnvError
from .execution.workers.scope import Scope
from .execution.workers.worker import PROCESS_MODE_HINT
from .state import EpisodeState


class FailureLimit:
    """Raises when a service has failed `limit` episodes in a row."""

    def __init__(self, service: str, limit: int) -> None:
        self._service, self._limit, self._in_a_row = service, limit, 0

    def record(self, failure: str | None) -> None:
        self._in_a_row = self._in_a_row + 1 if failure else 0
        if self._in_a_row >= self._limit:
            raise TextEnvError(
                f"{self._service} failed {self._in_a_row} episodes in a row, which is the limit set by "
                f"--max_failures. The last failure was: {failure}"
            )


class TimeoutLimit:
    """Raises when `limit` tool calls in a row time out, or when that many timed-out calls are still running.

    Each such call costs the whole time-out, and may occupy a thread for the rest of the run.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._in_a_row = limit, 0
        self._abandoned: list[Scope] = []

    def record(self, state: EpisodeState) -> None:
        """Count the calls of the turn that has just been executed."""
        self._abandoned = [scope for scope in self._abandoned if scope.is_running]
        for call in state.episode.turns[-1].calls:
            if call.error in (None, "exception"):
                self._in_a_row = 0
            elif call.error in ("timeout", "crash"):
                self._in_a_row += 1
                if self._in_a_row >= self._limit:
                    raise self._error("in a row ran out of time or crashed", call.name, state)
                if len(self._abandoned) >= self._limit:
                    raise self._error("were abandoned and still run", call.name, state)
        self._abandoned += state.code.worker.abandoned
        state.code.worker.abandoned = []

    def record_program(self, has_timed_out: bool) -> None:
        """Count a `rollout` program's response to a turn."""
        self._in_a_row = self._in_a_row + 1 if has_timed_out else 0
        if self._in_a_row >= self._limit:
            raise TextEnvError(
                f"The `rollout` program ran out of time {self._limit} times in a row. Fix what it waits for, "
                "or raise --tool_timeout or --max_failures."
            )

    def record_ended_program(self, state: EpisodeState) -> None:
        """Count a program that was stopped, for as long as any of its threads goes on waiting."""
        self._abandoned = [scope for scope in self._abandoned if scope.is_running]
        if state.code.worker.abandoned and len(self._abandoned) >= self._limit:
            raise TextEnvError(
                f"{self._limit} `rollout` programs were stopped and still wait for something. Fix what they "
                f"wait for, or raise --max_failures. For programs that hang, {PROCESS_MODE_HINT}."
            )
        self._abandoned += state.code.worker.abandoned

    def _error(self, what: str, tool: str, state: EpisodeState) -> TextEnvError:
        hint = state.code.process_mode_hint and f" For tools that compute or hang, {PROCESS_MODE_HINT}."
        return TextEnvError(
            f"{self._limit} calls {what}. The last was a call of {tool}. Fix the tool, or raise "
            f"--tool_timeout or --max_failures.{hint}"
        )
