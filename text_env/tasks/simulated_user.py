"""A character that plays the user of the model in training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..records.episode import Turn
from .characters import START, ask
from .data.rows import Row
from .simulation import Outcome

USER = "user"
_END = "[END]"
_RULES = (
    "You are a user who is talking to an assistant. Write only your own next message, and keep it short. "
    "Give details when you are asked for them, and make nothing up. When your goal is reached, or cannot be "
    f"reached, write {_END}."
)
_GREETING = "Hello! How can I help you?"


@dataclass(frozen=True)
class SimulatedUser:
    """Opens each episode, and replies to each turn that has no call. It ends the episode by writing `[END]`.

    Args:
        instructions: The user's goal, which the model in training never sees. A function gets the row.
        model: Who plays the user. It takes the same values as `characters`, where its name is `user`.
    """

    instructions: str | Callable[[Any], str]
    model: Any = START


@dataclass(frozen=True)
class Say:
    """A scripted policy yields this to write a turn without a call. It is sent the response."""

    text: str


class UserSide:
    """One episode as its user sees it: with the roles exchanged, and without the calls and the thinking."""

    def __init__(self, user: SimulatedUser, row: Row | None) -> None:
        goal = user.instructions(row) if callable(user.instructions) else user.instructions
        self._messages = [{"role": "system", "content": f"{_RULES}\n\nYour goal: {goal}"}]

    def open(self, scene: str) -> str:
        """Return the opening: what the simulation's `start` returned, and then the user's first message."""
        return "\n\n".join(filter(None, [scene, self._reply(_GREETING).text])) or "Hello."

    def respond(self, turn: Turn) -> Outcome | None:
        return None if turn.calls else self._reply(turn.said.removesuffix(turn.ending).strip())

    def _reply(self, said: str) -> Outcome:
        self._messages.append({"role": "user", "content": said})
        text, has_ended, _ = ask(USER, self._messages, None).partition(_END)
        self._messages.append({"role": "assistant", "content": text.strip()})
        return Outcome(text.strip(), done=bool(has_ended))
