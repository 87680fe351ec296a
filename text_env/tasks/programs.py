"""An agent program as a task's code: what it is given, and what comes back from it."""

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ..config.secrets import without_secrets
from ..errors import TextEnvError
from .data.rows import Row

PROGRAM_DEFAULTS = {"dialect": "chat", "max_turns": 16}


@dataclass(frozen=True)
class LLM:
    """The arguments for an OpenAI client. The key works only until the episode ends."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


Program = Callable[[Any, LLM], Any]


@dataclass(frozen=True)
class Raised:
    """The outcome of a program that raised an exception. It is text, so that it can leave a process."""

    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        frames = error.__traceback__ and error.__traceback__.tb_next  # The first frame is ours.
        lines = traceback.format_exception(type(error), error, frames)
        summary = f"{type(error).__name__}: {without_secrets(str(error)):.300}"
        return cls(summary, without_secrets("".join(lines).rstrip()))


def call_program(program: Program, row: Row, llm: LLM) -> Any:
    """Call a sync or an async program. Return its result, a `Raised`, or an awaitable of either."""
    try:
        result = program(row, llm)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Raised.of(error)
    return _awaited(result) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Raised.of(error)


def check_program(program: Any, has_data: bool, **conflicting: Any) -> None:
    if not has_data:
        raise TextEnvError("`rollout` is called for each row, so the task needs `data`.")
    for name in filter(conflicting.get, conflicting):
        raise TextEnvError(
            f"A `rollout` program has its own tools and reward, so the task takes no `{name}`."
        )
    try:
        inspect.signature(program).bind("row", "llm")
    except TypeError:
        raise TextEnvError(f"`rollout` must be a function of (row, llm), but is {program!r:.80}.") from None
