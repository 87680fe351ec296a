"""Reads chat logs into one form, which is that of chat templates.

Each message has a `role` (system, user, assistant or tool) and a text as its `content`. An assistant's
message may have `tool_calls`, each with an `id` and a `function` whose `arguments` are a dict. A tool's
message has the `tool_call_id` and the `name` of the call that it answers.
"""

import json
import re
from collections import defaultdict
from itertools import count, product
from pathlib import Path
from typing import Any, Self

from ....records.picture import holding_pictures
from ...pictures import is_picture
from ..cells import BadCell, as_text, plain
from .messages import ROLES, Message as Message, from_json, read_message
from .padding import shows_padding, without_padding

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


class Conversation(str):
    """Chat messages that start an episode.

    Its value as a string decides the split, and is what scripted policies and judges read.
    """

    messages: list[Message]

    def __new__(cls, messages: list[Message], text: str | None = None) -> Self:
        if text is None:
            lines = (f"{message['role'].capitalize()}: {_with_calls(message)}" for message in messages)
            text = "\n".join(lines) if len(messages) > 1 else messages[0]["content"]
        conversation = super().__new__(cls, text)
        conversation.messages = without_padding(messages, {})
        return conversation

    def __getnewargs__(self) -> Any:
        return self.messages, str(self)


def _with_calls(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = (f"{f['name']}({json.dumps(f['arguments'], ensure_ascii=False)})" for f in functions)
    return "\n".join(filter(None, [message["content"], *calls]))


def is_serialised(text: str) -> bool:
    """Return whether a text is a whole list of messages, which is how a CSV file stores one."""
    return bool(_LIST_OF_OBJECTS.fullmatch(text) and _SPEAKER.search(text))


def read_messages(cell: Any, strict: bool = True, folder: Path | None = None) -> list[Message]:
    """Return the messages of a list, an array or a JSON text. Raise `BadCell` if any part would be lost.

    Clients of an API send back whatever their library adds to a message, so a request is not `strict`.
    A picture may be a path only if there is a `folder` for it to begin in.
    """
    if isinstance(items := plain(cell, is_picture), str | bytes):
        items = from_json(items)
    if not isinstance(items, list) or not items:
        raise BadCell(f"must be a list of objects or its JSON text, but are {cell!r:.80}")
    messages: list[Message] = []
    # Mistral's API and template accept only ids of nine letters and digits.
    new_ids, is_padded = (f"call{number:05}" for number in count()), shows_padding(items)
    for number, item in enumerate(items, 1):
        try:
            read = read_message(item, new_ids, is_padded, strict, folder)
        except BadCell as error:
            raise BadCell(f"must be chat messages, but message {number} {error}") from None
        has_only_calls = read[0].keys() == {"role", "content", "tool_calls"} and not read[0]["content"]
        if has_only_calls and messages and "tool_calls" in messages[-1]:  # Some logs split a turn's calls.
            messages[-1]["tool_calls"] += read.pop(0)["tool_calls"]
        messages += read
    _match_results(messages)
    if strict:
        _name_speakers(messages)
    return messages


def _name_speakers(messages: list[Message]) -> None:
    """Templates show no names. If several speakers share a role, each text begins with its speaker's."""
    for role in "system", "user":
        spoken = [message for message in messages if message["role"] == role]
        if len({repr(message.get("name")) for message in spoken}) > 1:
            for message in spoken:
                if "name" in message:
                    text = f"{as_text(message.pop('name'))}: {message['content']}"
                    message["content"] = holding_pictures(text)


def _match_results(messages: list[Message]) -> None:
    """Give each result the id and name of its call, and put a turn's results in the order of its calls.

    Most templates show no ids, so only the order tells the model which result belongs to which call.
    """
    calls: list[dict[str, Any]] = []
    results: dict[int, Message] = {}
    # The calls' positions, the last first, by id and name, by id, by name, and by nothing.
    positions = defaultdict[tuple[str | None, str | None], list[int]](list)
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            if len(results) < len(calls):
                name = next(call for p, call in enumerate(calls) if p not in results)["function"]["name"]
                raise BadCell(
                    f"must give every call a result, but {name} has none before message {index + 1}"
                )
            calls, results = message.get("tool_calls", []), {}
            positions.clear()
            for position, call in reversed(list(enumerate(calls))):
                for key in product((repr(call["id"]), None), (repr(call["function"]["name"]), None)):
                    positions[key].append(position)
            continue
        if len(results) == len(calls):
            raise BadCell(f"must have a call for every tool result, but message {index + 1} follows none")
        for key in product((repr(message.get("tool_call_id")), None), (repr(message.get("name")), None)):
            while (waiting := positions[key]) and waiting[-1] in results:
                waiting.pop()
            if waiting:
                break
        call = calls[waiting[-1]]
        results[waiting[-1]] = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        if len(results) == len(calls) or index + 1 == len(messages):
            messages[index + 1 - len(results) : index + 1] = [results[key] for key in sorted(results)]
