"""Describes a tool in plain text, for the dialects that do not show the model its JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any

from ...tasks.tools.schema import Schema, resolve
from ...tasks.tools.tool import Tool

DESCRIBED = "x-described"
"""A parameter with this keyword gets no line of details, because the tool's description covers it."""
_ANNOTATIONS = {"title", "$schema", "$id", "$comment", "$defs", "definitions", "discriminator", DESCRIBED}
_SIGNATURE_KEYWORDS = {"type", "enum", "description", "default", *_ANNOTATIONS}
_OPEN_KEYWORDS = "items", "additionalProperties"


def manual(tool: Tool) -> str:
    """Return a tool's signature and description, followed by what else the schema says of its parameters."""
    key = "manual", tool.name, tool.description
    return tool.derived.get(key) or tool.derived.setdefault(key, _manual(tool))  # type: ignore[no-any-return]


def _manual(tool: Tool) -> str:
    properties = tool.schema["properties"]
    lines = [f"{signature(tool)}: {' '.join(tool.description.split())}".removesuffix(": ")]
    lines += [
        f"  {name}: {field['description']}" for name, field in properties.items() if field.get("description")
    ]
    return "\n".join(lines + details(tool))


def signature(tool: Tool) -> str:
    """Return a signature such as `pour(litres: integer, tap?: hot|cold)`. A string's type is omitted."""
    parts, required = [], set(tool.required)
    for name in tool.parameters:
        options = [
            str(option)
            for kind in tool.kinds(name)
            for option in kind.get("enum", [kind.get("type", "string")] * (kind.get("type") != "null"))
        ]
        kind = "|".join(dict.fromkeys(options))
        parts.append(name + "?" * (name not in required) + (f": {kind}" if kind != "string" else ""))
    return f"{tool.name}({', '.join(parts)})"


def choices(tool: Tool, parameter: str) -> list[str]:
    """Return the values of a parameter that allows only certain values, and otherwise nothing."""
    kinds = [kind for kind in tool.kinds(parameter) if "enum" in kind or kind.get("type") != "null"]
    is_closed = all("enum" in kind for kind in kinds)
    return [str(value) for kind in kinds for value in kind["enum"]] if is_closed else []


def details(tool: Tool) -> list[str]:
    """Return lines for what a signature leaves out, such as fields, the types of items, bounds and patterns.

    Each named type gets a line of its own, so recursive types need no special care.
    """
    subjects = {
        name: _without(schema, "description")
        for name, schema in tool.schema["properties"].items()
        if not schema.get(DESCRIBED) and not _is_plain(tool, name)
    }
    if isinstance(others := tool.schema.get("additionalProperties"), dict) and others:
        subjects["any other argument"] = others
    stated = "properties", "required", "additionalProperties", "description", "type", *_ANNOTATIONS
    if rules := _without(tool.schema, *stated):
        subjects["the object of all arguments"] = rules
    references = list(dict.fromkeys(_references(list(subjects.values()))))
    known = set(references)
    lines = [f"  {name} is {_notation(schema)}" for name, schema in subjects.items()]
    for reference in references:  # The list grows as types refer to other types.
        if (target := resolve(tool.schema, reference)) is not None:
            lines.append(f"  {_type_name(reference)} = {_notation(target)}")
            references += [found for found in dict.fromkeys(_references(target)) if found not in known]
            known.update(_references(target))
    return lines


def _is_plain(tool: Tool, parameter: str) -> bool:
    """Return whether the signature says all that there is to say about a parameter."""
    kinds = tool.kinds(parameter)
    mixes_choices_with_types = any("enum" in kind for kind in kinds) and not choices(tool, parameter)
    return not mixes_choices_with_types and all(
        key in _SIGNATURE_KEYWORDS or (key in _OPEN_KEYWORDS and value in (True, {}))
        for kind in kinds
        for key, value in kind.items()
    )


def _notation(schema: Any) -> str:
    """Write a schema in short, as in `{name: string, sizes?: array of integer (minimum: 1)}`.

    Keywords that have no short form follow in brackets, so that none is lost.
    """
    if not isinstance(schema, dict):
        return "any" if schema else "nothing"
    rest = _without(schema, *_ANNOTATIONS)
    parts = [_type_name(rest.pop("$ref"))] if "$ref" in rest else []
    parts += map(_operand, rest.pop("allOf", ()))
    parts += [" | ".join(map(_notation, rest.pop(union))) for union in ("anyOf", "oneOf") if union in rest]
    if "type" in rest or not parts or rest.keys() & {"enum", "const", "properties"}:
        parts.insert(0, _take_type(rest))
    notes = ", ".join(f"{key}: {_note(key, value)}" for key, value in rest.items())
    return " & ".join(parts) + (f" ({notes})" if notes else "")


def _take_type(rest: Schema) -> str:
    """Write the keywords that give a value's type and structure, and remove them from `rest`."""
    types = rest.pop("type", "any")
    if "enum" in rest or "const" in rest:
        return " | ".join(map(_json, [rest.pop("const")] if "const" in rest else rest.pop("enum")))
    if isinstance(types, list):
        return " | ".join([_take_type_of(name, rest) for name in types])
    return _take_type_of("object" if "properties" in rest else types, rest)


def _take_type_of(name: str, rest: Schema) -> str:
    if name == "object":
        properties, required = rest.pop("properties", {}), dict.fromkeys(rest.pop("required", ()))
        fields = [
            f"{key}{'?' * (key not in required)}: {_notation(properties.get(key, True))}"
            for key in dict.fromkeys([*properties, *required])
        ]
        if isinstance(others := rest.pop("additionalProperties", None), dict):
            fields.append(f"<any key>: {_notation(others)}")
        return f"{{{', '.join(fields)}}}" if fields else name
    if name == "array" and (positions := rest.pop("prefixItems", None)):
        if rest.get("minItems") == rest.get("maxItems") == len(positions):
            del rest["minItems"], rest["maxItems"]
        return f"[{', '.join(map(_notation, positions))}]"
    if name == "array" and isinstance(rest.get("items"), dict):
        return f"array of {_operand(rest.pop('items'))}"
    return name


def _operand(schema: Any) -> str:
    """Write a schema that is part of a larger expression, in brackets if it could be misread there."""
    text = _notation(schema)
    is_record = text.startswith("{") and text.endswith("}") and "} | " not in text
    return f"({text})" if not is_record and (" | " in text or text.endswith(")")) else text


def _note(keyword: str, value: Any) -> str:
    if keyword == "description":
        return " ".join(str(value).split())
    return str(value) if keyword in ("pattern", "format") else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _type_name(reference: str) -> str:
    return reference.removeprefix("#/$defs/").removeprefix("#/definitions/")


def _references(part: Any) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        yield part["$ref"]
    for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _references(child)


def _without(schema: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keywords}
