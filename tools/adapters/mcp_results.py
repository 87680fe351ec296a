"""Turns the result of an MCP tool into the text and the pictures that the model reads."""

import base64
import json
from typing import Any


def content_of(result: Any) -> str | list[str | bytes]:
    """Return the result's text. If it has pictures, return them and the texts between them."""
    if not any(part.type == "image" for part in result.content):
        return text_of(result)
    parts = [base64.b64decode(p.data) if p.type == "image" else _part_text(p) for p in result.content]
    return [*parts, *_structured(result)]


def text_of(result: Any) -> str:
    """Return a line for each part of the result, and its structured content unless the text repeats that."""
    return "\n".join([*map(_part_text, result.content), *_structured(result)])


def _structured(result: Any) -> list[str]:
    texts, structured = (
        [part.text for part in result.content if part.type == "text"],
        result.structured_content,
    )
    return (
        []
        if structured is None or _repeats(texts, structured)
        else [json.dumps(structured, ensure_ascii=False)]
    )


def _part_text(part: Any) -> str:
    if part.type == "resource_link":
        return f"{part.name} <{part.uri}>" + (f": {part.description}" if part.description else "")
    if part.type == "resource":
        return str(getattr(part.resource, "text", f"(resource <{part.resource.uri}> not shown)"))
    return str(getattr(part, "text", f"({part.type} not shown)"))


def _repeats(texts: list[str], structured: Any) -> bool:
    """Return whether the text parts already hold the structured content.

    Servers should repeat it as JSON. The SDKs wrap a value that is not an object, as in `{"result": 5}`, and
    repeat only the value, with one part for each item of a list.
    """
    values = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        values += structured.values()
    if any(_spells(text, value) for text in texts for value in values):
        return True
    items = values[-1]
    return isinstance(items, list) and 0 < len(items) == len(texts) and all(map(_spells, texts, items))


def _spells(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
