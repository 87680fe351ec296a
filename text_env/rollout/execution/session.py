"""The task's side of one episode: its simulation and its tools. It lives wherever the task's code runs."""

import inspect
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from ...dialects.tools.arguments import named
from ...errors import TextEnvError, unknown
from ...records.episode import Call, Episode, Problem, Turn
from ...records.picture import holding_pictures
from ...tasks.characters import Ask, PausableCall
from ...tasks.data.rows import Row
from ...tasks.legal_calls import LegalCalls
from ...tasks.programs import LLM, call_program
from ...tasks.questions import Question
from ...tasks.simulated_user import UserSide
from ...tasks.simulation import Simulation, tool_names
from ...tasks.task import Task
from ...tasks.tools.tool import Tool
from .results import with_labels

_IDS = count()
_worker_task: Task | None = None
_worker_session: "Session | None" = None


@dataclass(frozen=True)
class SimulationInfo:
    """What the episode loop needs to know about a simulation's class."""

    name: str
    tool_names: list[str]
    """The simulation's own tools. Unlike shared tools, they change its state."""
    has_after_turn: bool
    is_question: bool
    lists_calls: bool


class Session:
    """When a session is pickled, it stands for the session with the same id in the worker process.

    A bound method such as `session.finish` can therefore be given to a thread or to a process alike.
    """

    simulation: Simulation
    _row: Row | None

    def __init__(self, task: Task, session_id: int | None = None) -> None:
        self._task, self.id = task, next(_IDS) if session_id is None else session_id
        self._tools: dict[str, Tool] = {}
        self._user: UserSide | None = None

    def __reduce__(self) -> Any:
        return _session_in_worker, (self.id,)

    def create(self, problem: Problem, row: Row | None) -> SimulationInfo:
        """A worker process has no data, so the problem's `row` is passed to it."""
        task = self._task = self._task.for_problem(problem)
        self._row = task.row(problem) if row is None else row
        self.simulation = task.new_simulation(problem, self._row)
        kind = type(self.simulation)
        has_after_turn = kind.after_turn is not Simulation.after_turn or task.user is not None
        lists_calls = kind.legal_calls is not Simulation.legal_calls
        return SimulationInfo(kind.__name__, tool_names(kind), has_after_turn, kind is Question, lists_calls)

    def run_program(self, problem: Problem, row: Row | None, llm: LLM) -> Any:
        program = self._task.for_problem(problem).program
        assert program is not None
        assert row is not None
        # Several episodes play each row, so one must not see another's changes to it.
        return call_program(program, deepcopy(row), llm)

    def start(self, problem: Problem) -> Any:
        opening = self._task.start(self.simulation, problem, self._row)
        self._user = UserSide(self._task.user, self._row) if self._task.user else None
        if self._user is None:
            return opening
        scene = with_labels("The simulation's start", self._not_async(opening))
        return holding_pictures(self._user.open(scene or ""))

    def pausable(self, function: Callable[[], Any]) -> Any:
        """Call `function`, and return its result or its first question to a character."""
        self._paused = PausableCall(function)
        return self.resume()

    def resume(self, *reply: str | int) -> Any:
        """Give the paused call a character's text, or the index of its move."""
        if not isinstance(ask := self._paused.go_on(*reply), Ask):
            return ask
        if ask.name not in self._task.characters:
            raise unknown("character", ask.name, self._task.characters)
        if ask.legal_calls is None:
            return ask
        tools = self._tools or self.tools()
        return replace(ask, legal_calls=self._checked(ask.legal_calls), tools=schemas_only(tools))

    def unwind(self) -> None:
        """End the paused call, because its character has failed."""
        self._paused.throw()

    def tools(self) -> dict[str, Tool]:
        self._tools = self._task.tools_for(self.simulation)
        self._checked = LegalCalls(f"{type(self.simulation).__name__}.legal_calls", self._tools, named)
        return self._tools

    def legal_calls(self) -> Any:
        listed = self.simulation.legal_calls()
        return self._checked_later(listed) if inspect.isawaitable(listed) else self._checked(listed)

    async def _checked_later(self, listed: Awaitable[Any]) -> list[Call] | None:
        return self._checked(await listed)

    def call(self, name: str, /, **arguments: Any) -> Any:
        return self._tools[name].bind(arguments)()

    def after_turn(self, turn: Turn) -> Any:
        response = self.simulation.after_turn(turn)
        return self._user.respond(turn) if self._user and self._not_async(response) is None else response

    def _not_async(self, result: Any) -> Any:
        if inspect.iscoroutine(result):
            result.close()
            raise TextEnvError("With a simulated user, `start` and `after_turn` cannot be async.")
        return result

    def finish(self, episode: Episode) -> Any:
        return self.simulation.finish(episode)

    def for_judge(self) -> Any:
        return self.simulation.for_judge()

    def close(self) -> Any:
        return self._task.close(self.simulation)


def schemas_only(tools: dict[str, Tool]) -> dict[str, Tool]:
    """Return tools that can leave a worker process. Their arguments are validated by `Session.call`."""
    return {
        name: replace(tool, function=print, signature=inspect.Signature(), validator=None)
        for name, tool in tools.items()
    }


def set_task(load_task: Callable[[], Task]) -> None:
    """Prepare a worker process."""
    global _worker_task
    _worker_task = load_task()


def _session_in_worker(session_id: int) -> Session:
    global _worker_session
    if _worker_task is None:
        raise TextEnvError("A session cannot be copied.")
    if _worker_session is None or _worker_session.id != session_id:
        _worker_session = Session(_worker_task, session_id)
    return _worker_session
