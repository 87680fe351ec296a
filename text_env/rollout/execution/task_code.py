"""One episode's handle on the task's code, which runs on a thread or in a worker process.

The two kinds differ in what a time-out or a crash leaves behind. A thread keeps its simulation, perhaps in a
broken state. A process is lost with it, so the simulation is rebuilt in another.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from ...config.secrets import without_secrets
from ...errors import TextEnvError, warn
from ...records.episode import Call, CallError, Episode, Problem, Turn
from ...tasks.characters import Ask
from ...tasks.data.rows import Row
from ...tasks.programs import LLM
from ...tasks.simulation import Outcome, Unscored, finite
from ...tasks.task import Task
from ...tasks.tools.tool import BadArguments, Tool
from .results import as_outcome_or_none, as_text, as_tool_outcome, keyless, with_labels
from .session import Session, SimulationInfo, schemas_only
from .threads import blocking
from .tool_errors import ToolError
from .workers.watchdog import WATCHDOG
from .workers.worker import PROCESS_MODE_HINT, Crashed, OutOfTime, Worker, unchanged

HOOK_TIMEOUT_FACTOR = 10  # Starting or scoring a simulation may take much longer than a tool call.
_MAX_ASKS = 1000  # A call's time limit stands still while it asks, so an endless loop needs this one.
Value = TypeVar("Value")


class Lost(Exception):
    """The simulation cannot give its final reward any more. The model may have caused that."""

    def __init__(self, reason: str, has_crashed: bool) -> None:
        super().__init__(without_secrets(reason))
        self.has_crashed = has_crashed


class CharacterFailed(Exception):
    """A character gave no reply, so the call that asked it has been ended."""


class CharacterOverflowed(CharacterFailed):
    """The messages do not fit the character's context. The model may have caused that."""


@dataclass(frozen=True)
class CallResult:
    outcome: Outcome | Unscored
    error: CallError | None = None
    exception: ToolError | None = field(default=None, compare=False)
    ends_episode: bool = False
    """Whether the call timed out or crashed in a way that the simulation cannot go on from."""
    lost: str | None = None
    """Why the simulation cannot be scored either, if it cannot."""


@dataclass(frozen=True)
class FinalReward:
    reward: Any
    source: str
    """The function that gave it, for error messages."""
    reference_for_judge: str = ""


class TaskCode:
    """Runs one episode's simulation and tools. Each method blocks. `timeout` limits a tool call."""

    process_mode_hint = ""
    """A clause that recommends worker processes, if the code does not run in one."""

    def __init__(self, worker: Worker, timeout: float | None = None) -> None:
        self.worker, self.timeout = worker, timeout
        self.tools: Mapping[str, Tool] = {}
        self._simulation: SimulationInfo | None = None  # It is None unless there is a simulation to close.
        self._has_timed_out = self._is_closed = False
        self.answer: Callable[[Ask], str | int] | None = None
        """For a task with characters, returns a text or the index of a move.

        It may raise `CharacterFailed`.
        """

    @property
    def has_after_turn(self) -> bool:
        """Whether the simulation defines `after_turn`, which may respond to a turn with no call."""
        return self._simulation is not None and self._simulation.has_after_turn

    @property
    def lists_calls(self) -> bool:
        return self._simulation is not None and self._simulation.lists_calls

    def start(self, task: Task, problem: Problem) -> str:
        """Create and start the simulation, and return its initial observation."""
        return self._start(Session(task), problem, None)

    def call_tool(self, name: str, function: Callable[[], Any]) -> CallResult:
        """Run a tool whose arguments are bound. If it fails, the error becomes its result."""
        has_state = self._simulation is not None and name in self._simulation.tool_names
        run = partial(self._run_tool, name, function, has_state)
        try:
            return self._change(run) if has_state else run()
        except (OutOfTime, Crashed) as failure:
            error: CallError = "timeout" if isinstance(failure, OutOfTime) else "crash"
            reason = f"no result after {self.timeout:g} seconds" if error == "timeout" else failure
            lost = self._recover()
            return CallResult(Outcome(f"Tool error: {reason}."), error, None, has_state or bool(lost), lost)

    def after_turn(self, turn: Turn) -> tuple[Outcome | Unscored | None, str]:
        """Return the simulation's response to a turn, and the method's name. It may raise `Lost`."""
        if self._simulation is None or not self.has_after_turn:
            return None, ""
        name, respond = f"{self._simulation.name}.after_turn", partial(self._session.after_turn, turn)
        try:
            return self._change(partial(self._hook, name, respond, partial(as_outcome_or_none, name))), name
        except Crashed as crash:
            raise self._lost(name, crash) from None

    def legal_calls(self) -> list[Call] | None:
        """Return the calls that the next turn chooses from, if there is a list. It may raise `Lost`."""
        if self._simulation is None or not self.lists_calls:
            return None
        name = f"{self._simulation.name}.legal_calls"
        try:
            calls: list[Call] | None = self._change(partial(self._hook, name, self._session.legal_calls))
        except Crashed as crash:
            raise self._lost(name, crash) from None
        return calls

    def finish(self, episode: Episode, judged: bool) -> FinalReward | None:
        """Return the final reward, or None if there is no simulation left. It may raise `Lost`.

        The simulation may add metrics and notes to `episode`.
        """
        if (simulation := self._simulation) is None:
            return None
        name = "the task's reward function" if simulation.is_question else f"{simulation.name}.finish"
        finish, title, reference = partial(self._session.finish, episode), name[0].upper() + name[1:], ""
        try:
            reward, episode.metrics, episode.notes = self._hook(title, finish, partial(_with_edits, episode))
            if judged and not isinstance(reward, Unscored):
                hook = f"{simulation.name}.for_judge"
                reference = self._hook(hook, self._session.for_judge, partial(as_text, hook))
        except Crashed as crash:
            raise self._lost(title, crash) from None
        return FinalReward(reward, name, reference)

    def program(self, task: Task, problem: Problem) -> Callable[[LLM], Any]:
        """Return a function that runs the task's program to its end, with no time limit."""
        run = partial(Session(task).run_program, problem, task.row(problem))
        return lambda llm: self.worker.run(partial(run, llm), None)

    def watching(self, limit: float | None) -> AbstractContextManager[None]:
        """End the command if the task's code freezes it inside this block, for longer than `limit`."""
        return nullcontext()

    def close(self) -> None:
        """Close the simulation, and release the thread or the process. Calling this again does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        if was_busy := self.worker.abandon():  # After Ctrl-C, a call may still be running.
            self._call_was_stopped()
        try:
            if self._simulation:
                self._hook(f"{self._simulation.name}.close", self._session.close)
        except (TextEnvError, Crashed) as error:
            if isinstance(error, TextEnvError) and not (was_busy or self._has_timed_out):
                raise
            warn(f"A simulation could not be closed: {error}")
        finally:
            self.worker.close()

    def _start(self, session: Session, problem: Problem, row: Row | None) -> str:
        self._session, create = session, partial(session.create, problem, row)
        self._simulation = simulation = self._hook("Creating the simulation", create)
        name = f"{simulation.name}.start"
        opening = self._hook(name, partial(session.start, problem), partial(with_labels, name))
        if isinstance(opening, Unscored):
            raise TextEnvError(
                f"{name} returned Unscored ({without_secrets(str(opening.reason))}), but an episode needs a "
                "problem. Return its text, and return Unscored from a tool, `after_turn` or `finish`."
            )
        if not isinstance(opening, str):
            raise TextEnvError(f"{name} must return the text of the problem, but returned {opening!r:.80}.")
        self.tools = self._read_tools(name)
        return keyless(opening)

    def _run_tool(self, name: str, function: Callable[[], Any], has_state: bool) -> CallResult:
        try:
            return CallResult(self._run(function, self.timeout, partial(as_tool_outcome, name)))
        except BadArguments as error:
            return CallResult(Outcome(f"Tool error: {without_secrets(str(error))}"), "bad_arguments")
        except (TextEnvError, OutOfTime, Crashed, CharacterFailed):
            raise
        except (Exception, SystemExit) as error:
            failure = ToolError.of(error)
            if has_state and failure.may_be_a_rule:
                failure.cause = "arguments"
            return CallResult(Outcome(f"Tool error: {failure}"), "exception", failure)

    def _hook(self, name: str, function: Callable[[], Any], convert: Callable[[Any], Any] = unchanged) -> Any:
        """Run task code that is not a tool. An error in it is a fault of the task, and stops the run."""
        timeout = self.timeout and HOOK_TIMEOUT_FACTOR * self.timeout
        try:
            return self._run(function, timeout, convert, name)
        except OutOfTime:
            self._call_was_stopped()
            hint = self.process_mode_hint and f" If it computes, note that {self.process_mode_hint}."
            raise TextEnvError(
                f"{name} took over {timeout:g} seconds ({HOOK_TIMEOUT_FACTOR} times --tool_timeout).{hint}"
            ) from None

    def _run(
        self,
        function: Callable[[], Any],
        timeout: float | None,
        convert: Callable[[Any], Any],
        hook: str | None = None,
    ) -> Any:
        """Run task code to its end, and answer its questions.

        Each stretch between them has the time limit.
        """
        if self.answer is None:
            return self.worker.run(function, timeout, convert, hook)
        session, convert = self._session, partial(_unless_ask, convert)
        stretch = partial(session.pausable, function)
        for _ in range(_MAX_ASKS):
            if not isinstance(
                result := self._wait(partial(self.worker.run, stretch, timeout, convert, hook)), Ask
            ):
                return result
            try:
                stretch = partial(session.resume, self._answer(result))
            except CharacterFailed:
                self._wait(
                    partial(self.worker.run, session.unwind, timeout, unchanged, hook or "Ending a tool")
                )
                raise
        raise TextEnvError(f"{hook or 'A tool'} asked its characters {_MAX_ASKS:,} times in one call.")

    def _wait(self, run: Callable[[], Any]) -> Any:
        return run()

    def _answer(self, ask: Ask) -> str | int:
        assert self.answer is not None
        return self.answer(ask)

    def _lost(self, name: str, crash: Crashed) -> Lost:
        self._call_was_stopped()
        return Lost(f"{name} crashed: {crash}.", has_crashed=True)

    def _read_tools(self, hook: str) -> Mapping[str, Tool]:
        return dict(self._hook(hook, self._session.tools))

    def _change(self, call: Callable[[], Value]) -> Value:
        """Make a call that may change the simulation."""
        return call()

    def _recover(self) -> str | None:
        """Go on after a tool has timed out or crashed. If the simulation is lost, return the reason."""
        raise NotImplementedError

    def _call_was_stopped(self) -> None:
        """Note that a call did not return, and that nothing will be recovered."""


class ThreadCode(TaskCode):
    process_mode_hint = PROCESS_MODE_HINT

    def finish(self, episode: Episode, judged: bool) -> FinalReward | None:
        try:
            return super().finish(episode, judged)
        except TextEnvError as error:
            if not self._has_timed_out:
                raise
            if episode.end != "timeout":  # Only a shared tool timed out, so the simulation is intact.
                raise TextEnvError(
                    f"{error} A tool had timed out, so it may have run on a new thread."
                ) from error
            raise Lost(f"After a call had run out of time, {error}", has_crashed=False) from None

    def watching(self, limit: float | None) -> AbstractContextManager[None]:
        return WATCHDOG.watching(limit)

    def _recover(self) -> None:
        self._has_timed_out = True


class ProcessCode(TaskCode):
    def __init__(self, worker: Worker, timeout: float | None = None) -> None:
        super().__init__(worker, timeout)
        self._answers: list[str | int] = []
        self._answered = 0  # A simulation that is rebuilt gets the answers again.

    def start(self, task: Task, problem: Problem) -> str:
        start = partial(self._start, Session(task), problem, task.row(problem))
        self._changes: list[tuple[Callable[[], Any], Any]] = []
        """The calls that have built and changed the simulation, with their results."""
        with suppress(Crashed):  # The process may have been damaged by an earlier episode, so we try again.
            return self._change(start)
        self._answered = 0
        try:
            return self._change(start)
        except Crashed as crash:
            self._call_was_stopped()
            raise TextEnvError(f"The simulation failed to start twice, because {crash}.") from None

    def after_turn(self, turn: Turn) -> tuple[Outcome | Unscored | None, str]:
        # The call may be repeated after the turn has changed.
        return super().after_turn(deepcopy(turn) if self.has_after_turn else turn)

    def _read_tools(self, hook: str) -> Mapping[str, Tool]:
        schemas = self._hook(hook, self._session.tools, schemas_only)
        return {name: replace(t, function=partial(self._session.call, name)) for name, t in schemas.items()}

    def _wait(self, run: Callable[[], Any]) -> Any:
        return blocking(run)

    def _answer(self, ask: Ask) -> str | int:
        if self._answered == len(self._answers):
            self._answers.append(super()._answer(ask))
        self._answered += 1
        return self._answers[self._answered - 1]

    def _change(self, call: Callable[[], Value]) -> Value:
        self._changes.append((call, result := call()))
        return result

    def _recover(self) -> str | None:
        """Rebuild the simulation in a new process, by repeating its calls."""
        self._answered = 0
        try:
            if self._is_closed or all(call() == result for call, result in self._changes):
                self._answered = len(self._answers)
                return None
            reason = "the simulation did not repeat its earlier results"
        except (OutOfTime, Crashed):
            reason = "so was the one that repeated its earlier calls"
        self._call_was_stopped()
        return f"A worker process was lost, and {reason}."

    def _call_was_stopped(self) -> None:
        self._simulation = None


def _unless_ask(convert: Callable[[Any], Any], result: Any) -> Any:
    return result if isinstance(result, Ask) else convert(result)


def _with_edits(episode: Episode, reward: Any) -> tuple[Any, dict[str, float], dict[str, str]]:
    """Return the result of `finish`, with the metrics and notes that it has added to the episode."""
    metrics = {str(key): finite(value, f"The metric '{key}'") for key, value in episode.metrics.items()}
    return reward, metrics, {str(key): str(note) for key, note in episode.notes.items()}
