"""Makes up calls that fit a tool's schema, for the examples in a prompt and for `text-env check`."""

import math
from typing import Any

from ...records.episode import Call
from ...tasks.tools.schema import Schema, kinds
from ...tasks.tools.tool import Tool

STRING_FORMATS = {
    "date": "2024-01-31",
    "date-time": "2024-01-31T09:30:00Z",
    "time": "09:30:00Z",
    "duration": "PT1H",
    "email": "name@example.com",
    "uri": "https://example.com/",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
}
"""An example of each format whose strings have a fixed syntax."""
# Below the first depth, an example has only what is required. That ends it even if the schema is recursive.
_FULL_DEPTH, _MAX_DEPTH, _MAX_LENGTH = 2, 6, 64


def example(tool: Tool, number: int = 1) -> Call:
    """Return a call with every parameter. A string fits a `pattern` only if the schema gives an example."""
    properties = tool.schema["properties"].items()
    return Call(tool.name, {key: _value(tool.schema, key, schema, number, 0) for key, schema in properties})


def _value(root: Schema, name: str, schema: Any, number: int, depth: int) -> Any:
    options, is_full = list(kinds(root, schema)) or [{}], depth < _FULL_DEPTH
    if depth > _MAX_DEPTH or (not is_full and any(kind.get("type") == "null" for kind in options)):
        return None
    kind = next((kind for kind in options if kind.get("type") != "null"), options[0])
    if given := kind.get("enum") or kind.get("examples"):
        return next(iter(given))
    match kind.get("type"):
        case "null":
            return None
        case "boolean":
            return True
        case "integer" | "number":
            return _number(kind, number)
        case "array":
            items = kind.get("items")
            positions = kind.get("prefixItems") or (items if isinstance(items, list) else [])
            length = min(kind.get("minItems", int(is_full and bool(items))), _MAX_LENGTH)
            schemas = positions or [items] * length
            return [_value(root, name, item, number + i, depth + 1) for i, item in enumerate(schemas)]
        case "object":
            required = set() if is_full else set(kind.get("required", ()))
            return {
                key: _value(root, key, field, number, depth + 1)
                for key, field in kind.get("properties", {}).items()
                if is_full or key in required
            }
    if "pattern" in kind and isinstance(kind.get("default"), str):
        return kind["default"]
    text = name.ljust(min(kind.get("minLength", 0), _MAX_LENGTH), "x")[: kind.get("maxLength")]
    return STRING_FORMATS.get(kind.get("format", ""), text)


def _number(kind: Schema, number: int) -> float:
    """Return a value near `number` that is within the bounds."""
    bounds: dict[str, float] = kind
    above, below = bounds.get("exclusiveMinimum", -math.inf), bounds.get("exclusiveMaximum", math.inf)
    low, high = max(bounds.get("minimum", above), above), min(bounds.get("maximum", below), below)
    nearest = min(max(number, low), high)
    if step := kind.get("multipleOf", int(kind["type"] == "integer")):
        candidates = [(math.floor(nearest / step) + offset) * step for offset in (0, 1, -1)]
    else:
        candidates = [nearest + 0.5, nearest - 0.5, (low + high) / 2]
    valid = (value for value in candidates if low <= value <= high and above < value < below)
    return next(valid, nearest)
