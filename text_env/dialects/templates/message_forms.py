"""The forms in which chat templates expect calls, results and tool definitions.

Each function takes messages and definitions in the form that transformers documents, and returns them in the
form that one kind of template reads.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

Message = dict[str, Any]
TemplateInput = tuple[list[Message], list[Any]]
MessageForm = Callable[[Sequence[Message], Sequence[Any]], TemplateInput]


def tool_call(name: str, arguments: Mapping[str, Any]) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}


def call_id(number: int) -> str:
    return f"{number:09d}"  # Mistral's templates refuse any other length.


def named_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def standard(messages: Sequence[Message], tools: Sequence[Any]) -> TemplateInput:
    return list(messages), list(tools)


def named_ids(messages: Sequence[Message], tools: Sequence[Any]) -> TemplateInput:
    """A call's id is the only place for its tool's name, as in Kimi K2."""
    converted, ids, numbers = [], dict[str, str](), count()
    for message in map(dict, messages):
        if "tool_call_id" in message:
            message["tool_call_id"] = ids.get(message["tool_call_id"], message["tool_call_id"])
        if calls := message.get("tool_calls"):
            ids = {c["id"]: named_id(c["function"]["name"], next(numbers)) for c in calls}
            ids |= {given: given for given in ids if given.startswith("functions.")}
            message["tool_calls"] = [call | {"id": ids[call["id"]]} for call in calls]
        converted.append(message)
    return converted, list(tools)


def json_arguments(messages: Sequence[Message], tools: Sequence[Any]) -> TemplateInput:
    """A call's arguments are JSON text, as in DeepSeek-R1."""

    def converted(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": list(map(converted, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
        for message in messages
    ], list(tools)


def null_content(messages: Sequence[Message], tools: Sequence[Any]) -> TemplateInput:
    """Like `json_arguments`, but calls are shown only if their message has no content, as in DeepSeek-V3."""
    return json_arguments([m | {"content": None} if m.get("tool_calls") else m for m in messages], tools)


def text_fields(messages: Sequence[Message], tools: Sequence[Any]) -> TemplateInput:
    """Definitions and calls are text that the caller has formatted, as in OLMo 3 Think."""
    converted: list[Message] = [
        m | {"role": "environment"} if m["role"] == "tool" else dict(m) for m in messages
    ]
    for message in converted:
        if calls := message.pop("tool_calls", None):
            message["function_calls"] = "\n".join(_python_call(**call["function"]) for call in calls)
    if tools:
        if converted[0]["role"] != "system":
            converted.insert(0, {"role": "system", "content": ""})
        converted[0]["functions"] = _json(list(tools))
    return converted, []


MESSAGE_FORMS: tuple[MessageForm, ...] = standard, json_arguments, null_content, text_fields, named_ids


def _python_call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
