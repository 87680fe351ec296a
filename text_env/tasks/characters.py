"""How a simulation asks a character: another model, or a function, that speaks in its episodes.

The task's call is paused in a greenlet, and returns the question as if that were its result. So the call
needs no channel of its own, whether it runs on a thread or in a process, and its time limit stands still.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import greenlet

from ..errors import TextEnvError
from ..records.episode import Call
from .data.cells import BadCell
from .data.chats.conversations import Message, read_messages
from .tools.tool import Tool

POLICY, START, RANDOM = "policy", "start", "random"
"""The current policy, the model that the run started from, and a player of random legal moves."""


@dataclass(frozen=True)
class Ask:
    """A question to a character."""

    name: str
    messages: list[Message]
    legal_calls: Sequence[Call] | None = None
    """If this is set, the character replies with one of these calls, and not with free text."""
    tools: Mapping[str, Tool] = field(default_factory=dict)

    @property
    def moves(self) -> list[str]:
        """The legal calls, as an episode records them."""
        return list(map(move_text, self.legal_calls or ()))


def move_text(call: Call) -> str:
    return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"


class PausableCall(greenlet.greenlet):  # type: ignore[misc]
    """A call of the task's code, in which `ask` may be used."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)

    def go_on(self, *reply: Any) -> Any:
        """Run up to the next question or the end, and return that `Ask` or the call's result."""
        self.gr_context = greenlet.getcurrent().gr_context
        return self.switch(*reply)


def ask(name: str, messages: Any, legal_calls: Sequence[Call] | None) -> Any:
    if not isinstance(call := greenlet.getcurrent(), PausableCall):
        raise TextEnvError(
            f"The simulation cannot ask {name!r:.40}. The task must name it in `characters`, and `ask` works "
            "only in a method that is not async, on the thread that text-env called it on."
        )
    try:
        read = read_messages(
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
    except BadCell as error:
        raise TextEnvError(f"The messages for {name} {error}.") from None
    if all(message["role"] == "system" for message in read):
        read[-1]["role"] = "user"  # A chat template needs a text to reply to.
    reply = call.parent.switch(Ask(name, read, legal_calls))
    return reply if legal_calls is None else legal_calls[reply]


def checked_characters(argument: str, characters: Any) -> dict[str, Any]:
    """Return the characters, with each run or folder as an absolute path."""
    if not isinstance(characters or {}, Mapping):
        raise TextEnvError(f'`{argument}` must be a dict, such as {{"customer": "start"}}.')
    checked = {}
    for name, given in (characters or {}).items():
        player = getattr(given, "path", given)
        if not (callable(player) or hasattr(player, "chat") or (player and isinstance(player, str | Path))):
            raise TextEnvError(
                f"{name} must be played by 'policy', 'start', 'random', a model, a run, an Endpoint or a "
                f"function, and not by {given!r:.80}."
            )
        is_name = not isinstance(player, str | Path) or player in (POLICY, START, RANDOM)
        if not is_name and (isinstance(player, Path) or Path(player).expanduser().is_dir()):
            player = str(Path(player).expanduser().resolve())
        checked[name] = player
    return checked
