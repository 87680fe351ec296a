"""Translates a request of the Responses API into the fields of a chat completion request."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..requests import NEUTRAL, WITHOUT_EFFECT, ApiError, invalid, refuse_others

Item = dict[str, Any]
_RENAMED = {"max_output_tokens": "max_completion_tokens"} | {
    name: name
    for name in ("stream", "temperature", "top_p", "top_k", "seed", "parallel_tool_calls", "top_logprobs")
}
_TRANSLATED = {"input", "instructions", "previous_response_id", "tools", "tool_choice", "text", "include"}
_WITHOUT_EFFECT = WITHOUT_EFFECT | {"reasoning", "max_tool_calls", "stream_options"}
_NEUTRAL = NEUTRAL | {"background": False, "truncation": "disabled"}
_TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_LOGPROBS = "message.output_text.logprobs"


def input_items(fields: Mapping[str, Any]) -> list[Item]:
    given = fields.get("input", [])
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise invalid("input", "must be a text, or a list of items")
    return items


def chat_fields(fields: Mapping[str, Any], items: Sequence[Item]) -> dict[str, Any]:
    """`items` is the whole conversation, including that of any previous response."""
    refuse_others(fields, {*_RENAMED, *_TRANSLATED, *_WITHOUT_EFFECT}, _NEUTRAL)
    chat = {_RENAMED[name]: value for name, value in fields.items() if name in _RENAMED}
    system = [{"role": "system", "content": text}] if (text := fields.get("instructions")) else []
    chat |= {"messages": system + _messages(items), "tools": fields.get("tools", [])}
    match choice := fields.get("tool_choice", "auto"):
        case {"type": "function", "name": name}:
            choice = {"function": {"name": name}}
    match fields.get("text"):
        case {"format": {"type": "json_schema"} as described}:
            chat["response_format"] = {"type": "json_schema", "json_schema": described}
        case {"format": described} if described is not None:
            chat["response_format"] = described
    included = fields.get("include")
    return chat | {"tool_choice": choice, "logprobs": isinstance(included, list) and _LOGPROBS in included}


def _messages(items: Sequence[Item]) -> list[Item]:
    """The assistant's reasoning, text and calls are separate items, and together one message."""
    messages: list[Item] = []

    def assistant(*absent: str) -> Item:
        """Return the assistant's open message, unless it already has one of these fields."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type") or "message", item.get("role"):
            case "message", "assistant":
                assistant("content")["content"] = _text(item.get("content"))
            case "message", role:
                messages.append({"role": role, "content": _content(item.get("content"))})
            case "reasoning", _:
                thought = _text(item.get("content") or item.get("summary"))
                assistant("content", "tool_calls")["reasoning_content"] = thought
            case "function_call", _:
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output", _:
                result = _content(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
            case kind, _:
                raise _unsupported("an item", kind, "messages, reasoning, function calls and their outputs")
    return messages


def _content(content: Any) -> str | list[Item]:
    """A chat message takes an `input_image` as it is."""
    parts = content if isinstance(content, list) else []
    is_picture = [isinstance(part, dict) and part.get("type") == "input_image" for part in parts]
    if not any(is_picture):
        return _text(content)
    return [
        part if picture else {"type": "text", "text": _text([part])}
        for part, picture in zip(parts, is_picture, strict=True)
    ]


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise _unsupported(
                    "a part", part.get("type") if isinstance(part, dict) else part, "text and pictures"
                )
    return "\n".join(texts)


def _unsupported(what: str, kind: Any, supported: str) -> ApiError:
    return invalid("input", f"has {what} of the type {kind!s:.80}, but may have only {supported}")
