"""Parses the arguments of tool calls, and converts values that arrive as text to the schema's types."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...records.episode import Call
from ...tasks.tools.schema import Schema, json_type
from ...tasks.tools.tool import BadArguments, Tool
from .examples import STRING_FORMATS, example
from .manual import choices, details, manual, signature

__all__ = [
    "Unreadable",
    "choices",
    "details",
    "example",
    "from_text",
    "json_call",
    "leading_json",
    "manual",
    "named",
    "signature",
    "to_query",
    "to_write",
]

# Chat templates write the scalars of an XML call with Python's `str`.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_MORE_JSON = re.compile(r"""\{\s*["'}]|\A\s*,\s*"[^"]*"\s*:""")


class Unreadable(ValueError):
    """Raised when a call cannot be parsed. The message is a clause that tells the model why."""


def json_call(text: str, name_key: str) -> Call:
    """Parse a call from a JSON object."""
    call = leading_json(text, object)
    if not isinstance(call, dict) or not isinstance(name := call.get(name_key), str) or not name.strip():
        raise Unreadable("it names no tool")
    # Models mix up these two keys. Without either, another key may hold arguments, which must not be lost.
    key = "arguments" if "arguments" in call else "parameters"
    if key not in call and call.keys() - {name_key, "type", "id"}:
        raise Unreadable("its arguments are not where they belong")
    if not isinstance(arguments := call.get(key), dict | str | None):
        raise Unreadable("its arguments are not an object")
    # Models that learnt from the OpenAI API write the object inside a string. Any other string is a query.
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        arguments = _parse_if_json(arguments)
        if not isinstance(arguments, dict):
            raise Unreadable("its arguments are not whole JSON")
    return Call(name.strip(), arguments or {})


def leading_json(text: str, kind: type) -> Any:
    """Parse the JSON value that begins a text. Later text is ignored, unless it may hold arguments."""
    try:
        value, end = json.JSONDecoder(parse_constant=str).raw_decode(text := text.strip())
    except (ValueError, RecursionError):
        raise Unreadable("it is not whole JSON") from None
    if not isinstance(value, kind) or value == []:
        raise Unreadable("it is not whole JSON")
    if _MORE_JSON.search(text[end:]):
        raise Unreadable("it holds more than one object")
    return value


def named(tool: Tool, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name. A query string is a single argument, or a JSON object of several."""
    if not isinstance(arguments, str):
        return {key: _converted(tool.kinds(key), value) for key, value in arguments.items()}
    names, value = tool.parameters, _parse_if_json(arguments)
    if isinstance(value, dict) and _holds_arguments(tool, value):
        return named(tool, value)
    if not (tool.required or arguments.strip()) or not (names or _takes_other_names(tool)):
        return {}
    if len(tool.required) > 1 or not names:
        keys = f"the keys {', '.join(names)}" if names else "a key for each argument"
        raise BadArguments(f"write a JSON object with {keys}")
    name = (tool.required or names)[0]
    return {name: from_text(tool.kinds(name), arguments)}


def from_text(kinds: list[Schema], text: str) -> Any:
    """Convert a value from a format that writes every value as text: a query, or an XML parameter.

    The text stays as it is if the parameter accepts it as a string, unless it spells an array or an object
    that the parameter also accepts.
    """
    value, types = _parse_if_json(text), {kind.get("type") for kind in kinds}
    if isinstance(value, list | dict) and json_type(value) in types:
        return value
    if any(_accepts_text(kind, text) for kind in kinds):
        return text
    value = _PYTHON_CONSTANTS.get(text.strip(), value)
    fits = json_type(value) in types or (json_type(value) == "integer" and "number" in types)
    # A string of a set format, such as a date, may be all digits. So may the single value of `*args: str`.
    return text.strip() if not fits and types & {"string", "array"} else value


def to_write(call: Call, tools: Mapping[str, Tool]) -> dict[str, Any]:
    """Return a scripted call's arguments by name. An invalid query is passed on, and fails when it is run."""
    try:
        return named(tools[call.name], call.arguments)
    except (KeyError, BadArguments):
        return {"query": call.arguments} if isinstance(call.arguments, str) else call.arguments


def to_query(arguments: dict[str, Any], tool: Tool | None) -> str:
    """Return the query that `named` reads as these arguments. A sole argument needs no name."""
    whole = json.dumps(arguments) if arguments else ""
    if tool is None or not len(tool.parameters) == len(arguments) == 1:
        return whole
    (value,) = arguments.values()
    bare = value if isinstance(value, str) else json.dumps(value)
    with suppress(BadArguments):
        if named(tool, bare) != arguments == named(tool, whole):
            return whole
    return bare


def _holds_arguments(tool: Tool, query: dict[str, Any]) -> bool:
    """Return whether a query that is a JSON object maps names to arguments, and is not itself an argument."""
    names = tool.parameters
    if not names:
        return tool.schema.get("additionalProperties") is not False
    if len(names) > 1 or _takes_other_names(tool):
        return True
    kinds = tool.kinds(names[0])
    takes_any_text = any(_accepts_text(kind, "{}") for kind in kinds)
    return list(query) == names and not takes_any_text


def _takes_other_names(tool: Tool) -> bool:
    return isinstance(tool.schema.get("additionalProperties"), dict) or "patternProperties" in tool.schema


def _converted(kinds: list[Schema], value: Any) -> Any:
    """Convert a value of a JSON call if the model has added or left out its quotes."""
    if isinstance(value, str):
        has_format = any(kind.get("type") == "string" and "enum" not in kind for kind in kinds)
        is_text = has_format or any(_accepts_text(kind, value) for kind in kinds)
        return value if is_text else from_text(kinds, value)
    # A signature shows the choices "1" and "2" as `1|2`.
    is_text_choice = isinstance(value, int | float) and all(
        kind.get("type") in ("string", "null") for kind in kinds
    )
    if is_text_choice and any(json.dumps(value) in kind.get("enum", ()) for kind in kinds):
        return json.dumps(value)
    return value


def _accepts_text(kind: Schema, text: str) -> bool:
    """Return whether `kind` surely allows this exact text. A parameter without a type allows any text."""
    if "enum" in kind:
        return text in kind["enum"]
    return kind.get("type", "string") == "string" and kind.get("format") not in STRING_FORMATS


def _parse_if_json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text.strip()
