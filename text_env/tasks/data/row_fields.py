"""The columns that say how a row's question or chat log is shown: its system text, tools and options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ...errors import TextEnvError
from ..tools.tool import Tool, declared_tools
from .cells import BadCell, is_blank, plain
from .chats.conversations import Conversation, read_messages
from .chats.messages import UNSUPPORTED_MEDIA, Message, from_json
from .picture_cells import PICTURE_COLUMNS
from .rows import Row, messages_of, place_of, with_row_pictures
from .table_row import column_key, original_cells

_MEDIA_FILE = re.compile(r"\Adata:|\.(wav|mp3|flac|ogg|mp4|webm)(\?|\Z)", re.I)
_COLUMNS = {"system", "system_prompt", "tools", "chat_template_kwargs", *PICTURE_COLUMNS, *UNSUPPORTED_MEDIA}
_OPTION_COLUMNS = "enable_thinking", "reasoning_effort"
_SCHEMA_KEYS = "parameters", "input_schema", "inputSchema"
_SCHEMA_WORDS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}


def has_value(cell: Any) -> bool:
    return not is_blank(cell) and _value(cell) not in ([], {}, None)


def refuse_media(row: Row) -> None:
    """A column named `video` may also hold a title, so its value decides."""
    for name in UNSUPPORTED_MEDIA:
        if (cell := row.get(name)) is not None and _is_media(cell):
            raise BadCell(f"has audio or video in '{name}'. Only text and pictures are supported")


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    """Return the messages after those of the row's system columns that they lack."""
    for name in "system_prompt", "system":
        cell = plain(row.get(name))
        # The column may be the row's answer, which must stay hidden.
        if isinstance(cell, str | bytes | list) and has_value(cell) and cell != plain(row.get("answer")):
            try:
                (first,) = read_messages([{"role": "system", "content": cell}])
            except BadCell:
                raise BadCell(f"has a '{name}' that is not text") from None
            messages = messages if first in messages else [first, *messages]
    return messages


def tools_of(row: Row) -> dict[str, Tool] | None:
    """Return the tools that a row declares, in OpenAI's, Anthropic's or MCP's form."""
    columns = [name for name in ("tools", "functions") if not is_blank(row.get(name))]
    if not columns:
        return None
    try:
        return declared_tools([_definition(_value(item)) for name in columns for item in _value(row[name])])
    except (BadCell, TypeError, AttributeError):
        raise BadCell(
            f"has '{columns[0]}' that cannot be read. They must be a list of functions, each with a name and "
            "any parameters as a JSON Schema"
        ) from None


def template_options(row: Row) -> dict[str, Any]:
    """Return the row's options for the chat template. Arrow gives it other rows' options with no value."""
    given = _value(row["chat_template_kwargs"]) if has_value(row.get("chat_template_kwargs")) else {}
    if not isinstance(given, dict):
        raise BadCell("has 'chat_template_kwargs' that are not an object")
    for name in _OPTION_COLUMNS:
        if not is_blank(cell := plain(row.get(name))):
            given = {name: from_json(cell.lower()) if isinstance(cell, str) else cell} | given
    return {name: value for name, value in given.items() if has_value(value)}


def shown_question(row: Row, question: str) -> str:
    """Return a question with the row's pictures and system text. The latter is no part of its string."""
    question = with_row_pictures(row, question)
    messages = messages_of(question)
    shown = with_system(row, messages)
    return question if shown == messages else Conversation(shown, question)


def offered_tools(row: Row, tools: Mapping[str, Tool]) -> dict[str, Tool]:
    """Return those of a task's tools that a question's row offers. Refuse a row that needs anything else."""
    refuse_media(row)
    if has_value(row.get("chat_template_kwargs")) and template_options(row):
        raise BadCell(
            "has its own 'chat_template_kwargs', but all the episodes of a run use the same. Remove the "
            "column, and pass --chat_template_kwargs"
        )
    listed = _value(row.get("tools"))
    if not isinstance(listed, list) or not all(isinstance(_value(item), dict) for item in listed):
        return dict(
            tools
        )  # Such a column describes the question, as in the names of the tools that it needs.
    declared = tools_of(row) or {}
    if missing := [name for name in declared if name not in tools]:
        raise BadCell(
            f"offers the tool {missing[0]}, which the task does not have. Add its function to the task's "
            "`tools`, or remove the 'tools' column"
        )
    return {name: tools[name] for name in declared}


def check_questions(rows: Sequence[Row], tools: Mapping[str, Tool]) -> None:
    """Refuse the first row that cannot be shown as it asks, before any is played."""
    for index, row in enumerate(rows):
        if not _COLUMNS.isdisjoint(map(column_key, row)):  # Most rows have none, and there may be millions.
            with naming(place_of(original_cells(row), index)):
                offered_tools(row, tools)
                shown_question(row, row["question"])


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        raise TextEnvError(f"{place} {error}.") from None


def _value(cell: Any) -> Any:
    return from_json(cell) if isinstance(cell := plain(cell), str | bytes) else cell


def _is_media(cell: Any) -> bool:
    if getattr(cell, "ndim", 0) > 1:
        return True
    if isinstance(value := _value(cell), list):
        return any(map(_is_media, value))
    if isinstance(value, dict):
        return any(value.get(key) is not None for key in ("bytes", "path", "url", "array"))
    return bool(_MEDIA_FILE.search(value) if isinstance(value, str) else isinstance(value, bytes) and value)


def _definition(item: dict[str, Any]) -> dict[str, Any]:
    function = _value(item.get("function") or item)
    schema: Any = next((_value(function[key]) for key in _SCHEMA_KEYS if function.get(key)), {})
    keywords = {key for key, value in schema.items() if value is not None}
    # A vendor's built-in tool has no schema, and some data sets list parameters in a form of their own.
    if item.get("type") not in (None, "function", "custom") or (keywords and not keywords & _SCHEMA_WORDS):
        raise BadCell
    return {**function, "parameters": _without_null_values(schema)}


def _without_null_values(schema: Any) -> Any:
    """Arrow gives a parameter the `default` or the `const` of another of its name, as null."""
    if not isinstance(schema, dict):
        return list(map(_without_null_values, schema)) if isinstance(schema, list) else schema
    excludes_null = isinstance(schema.get("type"), str) and schema["type"] != "null"
    return {k: _without_null_values(v) for k, v in schema.items() if v is not None or not excludes_null}
