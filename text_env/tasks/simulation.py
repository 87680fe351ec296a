"""The `Simulation` base class, the `@tool` decorator, and the values that a simulation can return."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from ..errors import TextEnvError
from ..records.episode import Call, Episode, Turn
from . import characters
from .data.cells import BadCell
from .pictures import illustrated

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Outcome:
    """A tool result that can also end the episode, give a reward or reset the context."""

    text: Any = ""
    """A text, a picture, a list of texts and pictures, or any other value that has a text."""
    done: bool = False
    """Whether the episode ends here."""
    reward: float | Mapping[str, float] | None = None
    """A reward for this turn, in addition to the one from `finish`. It is a number, or named components."""
    new_context: Any = None
    """If this is set, the context is reset. The model then sees only the task's prompt and this opening."""
    truncated: bool = False
    """With `done`: whether only a time limit ends the episode. The critic then estimates the rest of it."""

    def __post_init__(self) -> None:
        if isinstance(self.new_context, str | None):
            return
        try:
            opening = illustrated(self.new_context)
        except BadCell as error:
            raise ValueError(f"`new_context` {error}.") from None
        if opening is None:
            raise TextEnvError(
                f"`new_context` must be the text that starts the new context, but is {self.new_context!r}."
            )
        object.__setattr__(self, "new_context", opening)


@dataclass(frozen=True)
class Unscored:
    """A value to return instead of a reward. The episode is counted, but left out of means and updates."""

    reason: str


@dataclass(frozen=True)
class WorstCase:
    """The lowest rewards of a simulation. An episode that the model fails to finish is charged by them."""

    turn: float = 0.0
    """The lowest reward of a turn that does not end the episode."""
    ending: float = 0.0
    """The lowest sum of the final reward and the reward of the turn that ends the episode."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            finite(value, f"The `{name}` of a WorstCase")


Messages = str | Sequence[Mapping[str, Any]]
Score = float | Mapping[str, float] | Unscored


class Simulation:
    """An environment with state.

    Each episode gets a new instance. The model can call only the methods that are marked with `@tool`.
    """

    def start(self, seed: int) -> Any:
        """Set up the problem for `seed`, and return its opening: a text, or a list of texts and pictures.

        If the task has `data`, this is called as `start(seed, row)`. Otherwise, if the task has levels, it
        also receives `level=`.
        """
        raise NotImplementedError

    def has_tool(self, name: str) -> bool:
        """Return whether this problem offers the named tool. It is called once per tool, after `start`."""
        return True

    def legal_calls(self) -> list[Call] | None:
        """Return the calls that the model chooses from in its next turn. None leaves that to `constrain`."""
        return None

    def after_turn(self, turn: Turn) -> Outcome | str | None:
        """Respond to a turn, after its tool calls have run.

        This method is skipped if a call ended the episode or reset the context. A turn without a call ends
        the episode only if this method returns None.
        """
        return None

    def finish(self, episode: Episode) -> Score:
        """Return the final reward, as a number or named components. It is called for every kind of ending."""
        return {}

    @classmethod
    def worst_case(cls) -> WorstCase | None:
        """Return the lowest rewards that playing can give. By default, they are taken from the episodes.

        If `finish` already punishes an unfinished episode, return `WorstCase()`, which charges nothing.
        """
        return None

    @overload
    def ask(self, name: str, messages: Messages) -> str: ...
    @overload
    def ask(self, name: str, messages: Messages, legal_calls: Sequence[Call]) -> Call: ...
    def ask(self, name: str, messages: Messages, legal_calls: Sequence[Call] | None = None) -> str | Call:
        """Return the reply of one of the task's `characters` to a text, or to chat messages.

        With `legal_calls`, the character is prompted as the model in training is, and chooses one of them.
        """
        reply: str | Call = characters.ask(name, messages, legal_calls)
        return reply

    def for_judge(self) -> str:
        """Return extra information for a judge, such as the correct answer. The policy never sees it."""
        return ""

    def close(self) -> None:
        """Release what `start` acquired. This method is always called, even if the run fails."""


def tool(method: Method) -> Method:
    """Let the model call this method of a simulation."""
    if method.__name__ in vars(Simulation).keys() - {"ask"}:
        raise TextEnvError(
            f"A tool cannot be named '{method.__name__}', because text-env calls that method itself. "
            "Rename the tool."
        )
    method.is_tool = True  # type: ignore[attr-defined]
    return method


def tool_names(simulation: type[Simulation]) -> list[str]:
    """Return the names of the `@tool` methods in definition order. An override of a tool is also a tool."""
    marked = (
        name
        for owner in reversed(inspect.getmro(simulation))
        for name, member in vars(owner).items()
        if getattr(member, "is_tool", None) is True
    )
    return [name for name in dict.fromkeys(marked) if callable(getattr(simulation, name))]


def finite(value: Any, what: str) -> float:
    """Return `value` as a finite float. If it is not one, raise an error that names `what` as its source."""
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # A multi-element tensor raises the last.
        pass
    raise TextEnvError(f"{what} must be a finite number, but is {value!r}.")
