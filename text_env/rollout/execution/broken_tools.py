"""Tells a tool that can never work from one that the model has called badly, so that the run stops."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from ...errors import TextEnvError, thread_hint
from ...records.episode import Call, Episode, Problem
from .tool_errors import ToolError

_NAMES_A_SERVICE = re.compile(r"://|'\w*(?:url|host|domain|password|token|api_key)': ")
_WRONG_THREAD = re.compile(
    r"can only be used in that same thread|only works in main thread|no current event loop in thread"
    r"|main thread is not in main loop|cannot switch to a different thread",
    re.IGNORECASE,
)
_DIFFERENT_INPUTS = 3  # This many are enough for a failure of a kind that seldom depends on the input.


class NeverWorked(TextEnvError):
    """Every call of a tool so far has failed in the same way."""


class BrokenTools:
    """Remembers, for each tool that has never returned a result, how its calls have failed."""

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._may_work: set[tuple[str | None, str]] = set()
        self._failures = defaultdict[tuple[str | None, str], list[tuple[Call, ToolError]]](list)
        self._refused_by_pool = Counter[str]()
        self._crashed: set[Problem | None] | None = set()
        """The problems so far, for as long as every episode has ended in a crash."""

    def check(self, batch: Iterable[tuple[Episode, Mapping[int, ToolError]]]) -> None:
        """Raise if a tool is broken. Each episode comes with the exceptions of its calls, by their index."""
        for episode, errors in batch:
            self._record(episode, errors)
        if self._crashed and len(self._crashed) >= _DIFFERENT_INPUTS:
            raise TextEnvError(
                "The task's code has crashed its process in every episode. To see where, set the environment "
                "variable PYTHONFAULTHANDLER=1."
            )
        for tool, failures in list(self._failures.items()):
            if tool in self._may_work or len({_kind(error) for _, error in failures}) > 1:
                self._may_work.add(tool)
                del self._failures[tool]
            elif self._is_certain(failures):
                raise NeverWorked(
                    f"The tool {tool[1]} has never worked. Each call failed with: {failures[0][1]}\nFix the "
                    "tool. If it means to reject the model's arguments, raise text_env.BadArguments."
                )

    def _record(self, episode: Episode, errors: Mapping[int, ToolError]) -> None:
        has_crashed = episode.end == "crash" and self._crashed is not None
        self._crashed = {*(self._crashed or ()), episode.problem} if has_crashed else None
        has_its_thread = True
        for index, call in enumerate(episode.calls):
            tool = episode.problem.task if episode.problem else None, call.name
            error = errors.get(index) if call.error == "exception" else None
            if has_its_thread := has_its_thread and call.error != "timeout":
                _check_thread(call, str(error or ""))
            self._check_pool(call, error)
            if call.error is None or (error and error.cause == "arguments"):
                self._may_work.add(tool)
            elif error and tool not in self._may_work:
                self._failures[tool].append((call, error))

    def _check_pool(self, call: Call, error: ToolError | None) -> None:
        """A shared pool that has lost a worker refuses all work, however well the tool did before."""
        if call.error is None:
            del self._refused_by_pool[call.name]
        elif error and error.cause == "pool":
            self._refused_by_pool[call.name] += 1
            if self._refused_by_pool[call.name] >= _DIFFERENT_INPUTS:
                raise TextEnvError(
                    f"The tool {call.name} can no longer work: {error}\nCreate its pool in each call, or do "
                    "without one and pass --tool_mode process."
                )

    def _is_certain(self, failures: list[tuple[Call, ToolError]]) -> bool:
        """A new model often repeats one mistake, so only the calls that cannot explain the error count."""
        error = failures[0][1]
        calls = [call for call, _ in failures if not _may_explain(call, error)]
        if error.cause == "code":
            return len(calls) == len(failures)
        if 2 * len(calls) <= len(failures):
            return False
        needed = max(self._max_failures, _DIFFERENT_INPUTS) if error.cause == "unknown" else _DIFFERENT_INPUTS
        has_no_choice = error.cause == "service" or not any(call.arguments for call in calls)
        inputs = {str(call.arguments) for call in calls}
        return len(inputs) >= needed or (has_no_choice and len(calls) >= self._max_failures)


def _kind(error: ToolError) -> str:
    """The message of a failed request often has the arguments in its address."""
    return error.cause if error.cause == "service" else re.sub(r"\S+://\S+", "", str(error))


def _may_explain(call: Call, error: ToolError) -> bool:
    """Whether the error is about something that the model gave, such as a table, a module or an address."""
    if error.cause == "service" or "://" in str(error):
        return bool(_NAMES_A_SERVICE.search(str(call.arguments)))
    subject = " ".join(re.findall(r"'(.+?)'", str(error))) or str(error).rpartition(": ")[2]
    values = call.arguments.values() if isinstance(call.arguments, Mapping) else [call.arguments]
    return not _words(subject).isdisjoint(_words(" ".join(map(str, values))))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _check_thread(call: Call, error: str) -> None:
    """A tool, or a program's framework, may also have caught SQLite's error and made it the result."""
    result = call.result or ""
    is_sqlite = f"was created in thread id {threading.main_thread().ident} " in result
    if is_sqlite or (_WRONG_THREAD.search(error) and not _WRONG_THREAD.search(str(call.arguments))):
        hint = thread_hint("main thread")
        raise TextEnvError(f"The tool {call.name} cannot work on another thread: {error or result}{hint}")
