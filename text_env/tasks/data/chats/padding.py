"""Undoes what Arrow does to the arguments of logged calls.

Arrow stores all the objects of a column with one type. Each call therefore gets the argument names of every
other call, with null values, and an integer becomes a float if another call has a float of that name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...tools.schema import Schema, kinds, property_schema
from ...tools.tool import Tool
from .messages import PADDED, Message


def shows_padding(items: Sequence[Any]) -> bool:
    """Return whether a log's messages have each other's keys. No client gives a user's message calls."""
    return any(
        isinstance(item, dict) and item.get("role") == "user" and item.get("tool_calls", ()) is None
        for item in items
    )


def without_padding(messages: Sequence[Message], tools: Mapping[str, Tool]) -> list[Message]:
    """Return the messages with each call's arguments as the model gave them."""
    return [
        message | {"tool_calls": [_call(call, tools) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _call(call: dict[str, Any], tools: Mapping[str, Tool]) -> dict[str, Any]:
    if PADDED not in call:
        return call
    call, function = dict(call), call["function"]
    schema = tools[function["name"]].schema if function["name"] in tools else {}
    arguments = _restored(function["arguments"], schema, schema, call.pop(PADDED))
    return call | {"function": function | {"arguments": arguments}}


def _restored(value: Any, root: Schema, schema: Any, is_padded: bool) -> Any:
    options = list(kinds(root, schema))
    types = {kind.get("type") for kind in options}
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if isinstance(value, list):
        items: Any = next((kind["items"] for kind in options if "items" in kind), {})
        return [_restored(item, root, items, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    described: Schema = next((kind for kind in options if "properties" in kind), {"properties": {}})
    has_fixed_keys = bool(described["properties"] or (root and schema is root))
    return {
        key: _restored(item, root, property_schema(described, key), is_padded)
        for key, item in value.items()
        if item is not None or _means_null(key, root, described, is_padded, has_fixed_keys)
    }


def _means_null(key: str, root: Schema, described: Schema, is_padded: bool, has_fixed_keys: bool) -> bool:
    """A null stays if the schema allows it. In a padded log, the schema must also require the argument."""
    if is_padded and key not in described.get("required", ()):
        return False
    if key not in described["properties"]:
        return not has_fixed_keys or bool(described.get("additionalProperties"))
    options = kinds(root, described["properties"][key])
    return any(kind.get("type", "null") == "null" or kind.get("nullable") for kind in options)
