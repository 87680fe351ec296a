"""Reads one message of a chat log, as any vendor or library writes it, into the form of chat templates.

Each field is read, or is known to say nothing about the conversation, or is refused. The parts of a
message's content become one text, in which a picture is its label.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....records.picture import Picture, holding_pictures, joined_parts
from ...pictures import is_picture, read_picture
from ..cells import BadCell, as_text, as_text_or_json
from ..picture_cells import PICTURE_COLUMNS, part_picture

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
UNSUPPORTED_MEDIA = "audio", "audios", "video", "videos"
PADDED = "padded"
"""A key of a call whose null arguments may not be the model's. It says whether its log is surely padded."""
_TEXT_PARTS = "text", "input_text", "output_text", "refusal"
_THOUGHT_PARTS = "thinking", "reasoning", "reasoning.text", "reasoning.summary"
_PICTURE_PARTS = "image", "image_url", "input_image"
_MEDIA_PARTS = *_PICTURE_PARTS, "audio", "input_audio", "video", "document", "file"
_THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking"
_THOUGHT_LISTS = "thinking_blocks", "reasoning_details"  # LiteLLM and OpenRouter repeat the thinking there.
_WEIGHT_KEYS = "weight", "loss", "loss_mask", "train", "training"
_ARGUMENT_KEYS = "arguments", "parameters", "input", "args"
_ENDING_KEYS, _CUT_OFF = ("finish_reason", "stop_reason", "status"), ("length", "max_tokens", "incomplete")
_READ_KEYS = {
    *("role", "from", "content", "value", "refusal", "name", "tool_name", "tool_call_id", "is_error"),
    *("tool_calls", "function_call", *_THOUGHT_KEYS, *_THOUGHT_LISTS, *_WEIGHT_KEYS, *_ENDING_KEYS),
}
_METADATA_KEYS = {
    *("id", "uuid", "message_id", "parent_id", "index", "turn", "turn_id", "turn_identifier", "type"),
    *("timestamp", "created", "created_at", "time", "date", "model", "source", "metadata", "meta"),
    *("usage", "num_tokens", "token_count", "logprobs", "stop_sequence", "language", "lang", "toxic"),
    *("redacted", "annotations", "citations", "cache_control", "parsed", "markdown", "phase"),
    *("provider_specific_fields", "extra_content"),
}
_DEFAULT_VALUES = {"channel": "final", "recipient": "all"}


@dataclass
class _Content:
    """The parts of a message's content, by kind."""

    folder: Path | None = None
    """Where the paths of pictures begin. Without it, no file is opened."""
    texts: list[str | Picture] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    @property
    def text(self) -> str:
        return joined_parts(self.texts)

    def add(self, content: Any, role: str) -> "_Content":
        """A tool's result may be any JSON value, and not only a text or a list of parts."""
        if isinstance(content, list) and (role != "tool" or _are_parts(content)):
            for part in content:
                if is_picture(part):
                    self._add_picture(read_picture(part), role)
                else:
                    self._add_part(_without_nulls(part) if isinstance(part, dict) else {"text": part}, role)
        elif content is not None:
            self.texts.append(as_text_or_json(content) if role == "tool" else as_text(content))
        return self

    def _add_picture(self, picture: Picture | str, role: str) -> None:
        if role not in ("user", "tool"):
            raise BadCell("has a picture, which only a user's message or a tool's result can hold")
        self.texts.append(picture)

    def _add_part(self, part: dict[str, Any], role: str) -> None:
        kind = part.get("type") or "text"
        if kind == "tool_use":
            self.calls.append({key: part[key] for key in ("id", "name", "input") if key in part})
        elif kind == "tool_result" and role in ("user", "tool"):
            text = _Content(self.folder).add(part.get("content") or None, "tool").text
            self.results.append(_result(text, part) | {"tool_call_id": part.get("tool_use_id")})
        elif kind in _THOUGHT_PARTS:
            thought = next((part[key] for key in ("thinking", "text", "summary") if key in part), None)
            if thought is None:
                raise BadCell(f"has a part without its text: {part!r:.80}")
            self.thoughts += map(str, _Content().add(thought, "assistant").texts)
        elif kind in _PICTURE_PARTS:
            self._add_picture(part_picture(part, self.folder), role)
        elif kind not in _TEXT_PARTS:
            raise BadCell(f"has a part of type {kind!r:.40}. Only text and pictures are supported")
        elif (given := part.get("refusal" if kind == "refusal" else "text")) is None:
            raise BadCell(f"has a part without its text: {part!r:.80}")
        else:
            self.texts.append(as_text(given))


def read_message(
    item: Any, new_ids: Iterator[str], is_padded: bool, strict: bool, folder: Path | None
) -> list[Message]:
    """Return an item's messages. There are several if it holds tool results, as Anthropic's do."""
    fields = _without_nulls(item) if type(item) is dict else {}
    if (speaker := fields.get("role", fields.get("from"))) is None:
        raise BadCell(f"is not an object with a 'role' or a 'from': {item!r:.80}")
    if (speaker := as_text(speaker).strip().lower()) not in ROLES:
        raise BadCell(f"has the role {speaker!r:.40}. Use one of: {', '.join(ROLES)}")
    if key := next(filter(fields.get, (*PICTURE_COLUMNS, *UNSUPPORTED_MEDIA)), None):
        raise BadCell(f"has '{key}'. Only text and pictures are supported, as the parts of its content")
    role, given = ROLES[speaker], _one_value(fields, "content", "value")
    calls = _as_list(fields.get("tool_calls")) + _as_list(fields.get("function_call"))
    if speaker == "function_call":
        calls, given = calls + _as_list(given), None
    content = _Content(folder).add(given, role)
    calls, thought = calls or content.calls, _thought(fields, content)
    if content.calls and len(content.calls) != len(calls):
        raise BadCell("has calls in both its content and its 'tool_calls', and they differ")
    if (calls or thought) and role != "assistant":
        raise BadCell(f"has {'tool calls' if calls else 'thinking'}, but is not the assistant's")
    if given is None and not calls and not thought and "refusal" not in fields:
        raise BadCell("has no 'content' or 'value'")
    if strict:
        _refuse_unknown(fields)
    if content.results and not content.texts:
        return content.results
    text = holding_pictures("\n".join(filter(None, [content.text, as_text(fields.get("refusal", ""))])))
    message = _result(text, fields) if role == "tool" else {"role": role, "content": text}
    others = {
        "name": fields.get("name") or fields.get("tool_name"),
        "tool_call_id": fields.get("tool_call_id"),
        "reasoning_content": thought,
        "weight": _weight(fields),
        "tool_calls": [_call(call, new_ids, is_padded) for call in calls],
    }
    return [*content.results, message | {k: v for k, v in others.items() if v not in (None, "", [])}]


def read_weight(value: Any) -> float:
    """Read a number or a truth value, which a CSV file stores as text."""
    weight = from_json(value.strip().lower()) if isinstance(value, str) else value
    if not isinstance(weight, int | float):
        raise BadCell(f"has the weight {value!r:.40}, which is not a number")
    return weight


def from_json(text: str | bytes) -> Any:
    """Return the value of a JSON text. A text that is not JSON is returned, for the caller to refuse."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _without_nulls(item: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object the keys of all the others, with null values."""
    return {key: value for key, value in item.items() if value is not None}


def _one_value(fields: Message, *keys: str) -> Any:
    """Return the value of a field that has several names."""
    present = [key for key in keys if key in fields]
    first, *others = [key for key in present if fields[key] != ""] or present or keys
    if other := next((key for key in others if fields.get(key) != fields.get(first)), None):
        raise BadCell(f"has both '{first}' and '{other}', and they differ. Remove one")
    return fields.get(first)


def _refuse_unknown(fields: Message) -> None:
    for key, value in fields.items():
        is_empty = not value and value != 0
        if key not in _READ_KEYS | _METADATA_KEYS and not is_empty and value != _DEFAULT_VALUES.get(key):
            raise BadCell(
                f"has the field {key!r:.40}, which cannot be shown to the model. Put it in the content, or "
                "under 'metadata' if it is not for the model"
            )


def _thought(fields: Message, content: _Content) -> str:
    thoughts = list(map(str, _Content().add(_one_value(fields, *_THOUGHT_KEYS), "assistant").texts))
    thoughts = [thought for thought in thoughts if thought and thought not in content.thoughts]
    thoughts += content.thoughts
    for key in _THOUGHT_LISTS:
        parts = [part for part in _as_list(fields.get(key)) if _kind(part) in _THOUGHT_PARTS]
        thoughts = thoughts or _Content().add(parts, "assistant").thoughts
    return "\n".join(thoughts)


def _weight(fields: Message) -> float | None:
    """A reply that was cut off is not imitated, because that would teach the model to stop there."""
    if any(fields.get(key) in _CUT_OFF for key in _ENDING_KEYS):
        return 0
    weight = _one_value(fields, *_WEIGHT_KEYS)
    return None if weight in (None, "") else read_weight(weight)


def _result(text: str, fields: Message) -> Message:
    """No template shows a flag for an error, so the text must say it."""
    is_unmarked = fields.get("is_error") and "error" not in text.lower()
    return {"role": "tool", "content": holding_pictures(f"Tool error: {text}") if is_unmarked else text}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _are_parts(result: list[Any]) -> bool:
    return any(map(is_picture, result)) or (bool(result) and all(map(_is_part, result)))


def _is_part(part: Any) -> bool:
    """A result's own objects may have a `type` too, so a picture must also hold its data."""
    if _kind(part) in _MEDIA_PARTS[2:]:
        return any(part.get(key) for key in ("source", "data", "image_url", "input_audio", "file"))
    return _kind(part) in (*_TEXT_PARTS, *_MEDIA_PARTS, "tool_result")


def _call(call: Any, new_ids: Iterator[str], is_padded: bool) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadCell(f"has a tool call that is not a JSON object with a 'name': {call!r:.80}")
    name, given = as_text(function["name"]), _one_value(_without_nulls(function), *_ARGUMENT_KEYS)
    if function.keys().isdisjoint(_ARGUMENT_KEYS) and function.keys() - {"name", "id", "type", "index"}:
        raise BadCell(f"has a call of {name} whose arguments are not under 'arguments'")
    try:
        # Arrow reads any text that looks like a date as a time, and `as_text` refuses to guess its spelling.
        text = given if isinstance(given, str | bytes) else json.dumps(given or {}, default=as_text)
    except (BadCell, TypeError) as error:
        raise BadCell(f"has a call of {name} with an argument that {error}") from None
    if not isinstance(arguments := from_json(text or "{}"), dict):
        raise BadCell(f"has a call of {name} whose arguments are not a JSON object")
    call_id = as_text(call.get("id") or next(new_ids))
    read = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return read | ({PADDED: is_padded} if isinstance(given, dict) else {})


def _as_list(items: Any) -> list[Any]:
    """Return the items of a field that holds one, a list of them, or the JSON text of either."""
    if not items:
        return []
    items = from_json(items) if isinstance(items, str | bytes) else items
    return items if isinstance(items, list) else [items]
