"""Turns what a task's code returns into text for the model, and refuses values that have no such text.

These conversions run where the task's code does, so that only plain values leave a worker process.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, ValuesView
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from ...config.secrets import without_secrets
from ...errors import TextEnvError
from ...masking import key_masker
from ...records.picture import holding_pictures
from ...tasks.data.cells import BadCell
from ...tasks.data.chats.conversations import Conversation
from ...tasks.pictures import illustrated, is_picture
from ...tasks.simulation import Outcome, Unscored
from .tool_errors import ToolError

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+[>;]")
_LONGEST_BLOB = 256  # Longer binary data would crowd out the values around it.
_LONGEST_ARRAY = 1000  # NumPy and torch print only the corners of a larger one.
Value = TypeVar("Value")


class Unreadable(TextEnvError):
    """A value's text would tell the model nothing."""


def as_tool_outcome(name: str, value: Any) -> Outcome | Unscored:
    """The model's arguments may decide what a tool returns, so an unreadable value fails only its call."""
    try:
        return as_outcome(f"The tool {name}", value)
    except Unreadable as error:
        raise ToolError(str(error)) from None


def as_outcome(source: str, value: Any) -> Outcome | Unscored:
    """Read the result of a tool or of `after_turn`. `Unscored` ends the episode, and is never shown."""
    outcome = value if isinstance(value, Outcome) else Outcome(value)
    for part in outcome.text, outcome.reward:
        if isinstance(part, Unscored):
            return Unscored(without_secrets(str(part.reason)))
    return replace(outcome, text=as_text(source, outcome.text))


def as_outcome_or_none(source: str, value: Any) -> Outcome | Unscored | None:
    return None if value is None else as_outcome(source, value)


def with_labels(source: str, value: Any) -> Any:
    """Return a picture, or a list of texts and pictures, as a text. Return any other value as it is."""
    try:
        return illustrated(value) or value
    except BadCell as error:
        raise Unreadable(f"{source} returned a value that {error}.") from None


def as_text(source: str, value: Any) -> str:
    """Return `str(value)`, unless that would only name a value, or a value inside it."""
    if isinstance(value := with_labels(source, value), str):
        return holding_pictures(str(value))
    for part in _parts(value):
        inside = "" if part is value else f" inside a {type(value).__name__}"
        returned = f"{source} returned {type(part).__name__}{inside}."
        if isinstance(part, Outcome | Unscored):
            raise TextEnvError(
                f"{returned} It has an effect only as the whole result of a tool or of `after_turn`."
            )
        if is_picture(part) or _is_undrawn(part):
            raise TextEnvError(f"{returned} Return a Pillow image, alone or in a list of texts and images.")
        if complaint := _complaint(part, is_inside=part is not value):
            raise Unreadable(f"{returned} {complaint}")
    text = str(value)  # This can raise, for example on a huge integer.
    return str(without_secrets(text)) if isinstance(value, BaseException) else text


def _parts(value: Any) -> Iterator[Any]:
    """Yield the values whose text is part of the text of `value`, apart from strings and numbers."""
    pending, seen = [value], dict[int, Any]()
    while pending:
        part = pending.pop()
        if isinstance(part, str | int | float | None) or id(part) in seen:
            continue
        seen[id(part)] = part
        if (inner := _contents(part, part is value)) is None:
            yield part
        else:
            pending += inner


def _contents(value: Any, is_outermost: bool) -> list[Any] | None:
    kind: Any = type(value)
    has_own_text = is_outermost and kind.__str__ not in (object.__str__, BaseModel.__str__)
    if has_own_text or isinstance(value, Outcome | Unscored) or _is_undrawn(value):
        return None
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque | ValuesView):
        return list(value)
    # A record's text shows only some of its fields, and a string among them may mention an address.
    if kind.__repr__ is not object.__repr__ and (
        is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace | Mapping)
    ):
        text = repr(value)
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        return None if fields is None else [field for field in fields.values() if repr(field) in text]
    return None


def _is_undrawn(value: Any) -> bool:
    """Whether a value is a Plotly figure, a frame with its channels first, or only an image's path."""
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and not isinstance(value["bytes"], int)
    is_frame = str(getattr(value, "dtype", "")).endswith("uint8") and len(getattr(value, "shape", ())) == 3
    return hasattr(type(value), "to_image") or (is_frame and "..." in str(value))


def _complaint(value: Any, is_inside: bool) -> str | None:
    if isinstance(value, bytes | bytearray):
        is_readable = _is_text(value) or (is_inside and len(value) <= _LONGEST_BLOB)
        return None if is_readable else "These bytes are not text, so they cannot be shown. Return text."
    text = repr(value) if is_inside else str(value)
    if hasattr(value, "dtype") and math.prod(getattr(value, "shape", ())) > _LONGEST_ARRAY and "..." in text:
        return "Its text leaves out most of its numbers. Return a description, or call `tolist()`."
    if _ADDRESS.search(text) and not isinstance(value, BaseException):
        return "Its text is only its address in memory. Return its contents."
    return None


def _is_text(data: bytes | bytearray) -> bool:
    return b"\0" not in data and "\ufffd" not in data.decode(errors="replace")


def keyless(value: Value) -> Value:
    """Return a text, a conversation or a list of messages, without the keys in any of its parts."""
    return cast(Value, value and _masked(value, key_masker()))


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, Conversation):
        messages, text = _masked(value.messages, mask), mask(str(value))
        return value if (messages, text) == (value.messages, str(value)) else Conversation(messages, text)
    if isinstance(value, dict):
        return {name: _masked(part, mask) for name, part in value.items()}
    if isinstance(value, list):
        return [_masked(part, mask) for part in value]
    return holding_pictures(mask(value)) if isinstance(value, str) else value
