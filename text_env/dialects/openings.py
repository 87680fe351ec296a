"""Shows the text or the conversation that opens an episode, as chat messages or as plain text."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.data.chats.conversations import Conversation, Message
from .codec import Codec

CallForm = Literal["api", "template", "one_per_turn"] | Callable[[str, Sequence[Call]], tuple[str, str]]
"""How earlier tool calls are shown.

A function takes a turn's text and its calls, and returns the whole turn and its results as two texts.
"""
_SHOWN_KEYS = "role", "content", "name", "tool_call_id"
_LABEL = re.compile(r"(?<=\n)(?=(?:System|User|Assistant):)")


def opening_messages(
    system: str,
    text: str,
    has_system: bool = True,
    quote: Callable[[str], str] = str,
    calls: CallForm = "api",
) -> list[Message]:
    """Return the first messages of a chat.

    A row's system messages are merged with the task's, because templates accept only one.
    """
    row_messages = text.messages if isinstance(text, Conversation) else [{"role": "user", "content": text}]
    shown = shown_messages(row_messages, calls, quote)
    system = "\n\n".join(filter(None, [system, *(m["content"] for m in shown if m["role"] == "system")]))
    messages = [message for message in shown if message["role"] != "system"]
    if system and (has_system or messages[0]["role"] != "user"):
        messages.insert(0, {"role": "system" if has_system else "user", "content": system})
    elif system:
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    return messages


def shown_messages(
    messages: Sequence[Message], calls: CallForm, quote: Callable[[str], str]
) -> list[Message]:
    """Return messages as a chat template or an endpoint takes them."""
    return [_quoted(message, quote) for message in _in_form(messages, calls)]


def plain_opening(
    codec: Codec, prompt: str, text: str, end: str, write_turn: Callable[[str, Sequence[Call]], str]
) -> Segment:
    """Return the opening of a dialect that has no turns. `write_turn` writes a message that made calls.

    A conversation's first system messages join the prompt. If more than one message remains, each gets
    the name of its speaker. A line inside a message that looks like such a name is indented.
    """
    if not isinstance(text, Conversation):
        return codec.segment("prompt", prompt, text, end)
    turns, system = list(turns_of(text.messages)), ""
    while turns[0][0]["role"] == "system":
        system += f"{content}\n\n" if (content := turns.pop(0)[0]["content"]) else ""
    texts = [write_turn(m["content"], calls) if calls else m["content"] for m, calls in turns]
    if len(turns) > 1 or turns[0][1]:
        speakers = (message["role"].capitalize() for message, _ in turns)
        texts = [
            f"{speaker}: {_LABEL.sub('  ', said)}" for speaker, said in zip(speakers, texts, strict=True)
        ]
    # The prompt's last line, such as "Task: ", introduces the question, so the system text goes before it.
    lead_in = prompt.rpartition("\n")[2]
    lead_in = lead_in if system and codec.quote(lead_in) == lead_in else ""
    return codec.segment("prompt", prompt.removesuffix(lead_in), system + lead_in + "\n".join(texts), end)


def turns_of(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Call]]]:
    """Yield each message that is not a result, with its calls. Results follow in the order of the calls."""
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            functions = [call["function"] for call in message.get("tool_calls", ())]
            pairs = zip(functions, messages[index + 1 : index + 1 + len(functions)], strict=True)
            yield (
                message,
                [Call(call["name"], call["arguments"], result["content"]) for call, result in pairs],
            )


def _in_form(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    results = ""
    for message, calls in turns_of(messages):
        shown = {key: message[key] for key in _SHOWN_KEYS if key in message}
        if results and message["role"] == "user":  # Some templates refuse two user messages in a row.
            shown["content"] = f"{results}\n\n{shown['content']}"
        elif results:
            yield {"role": "user", "content": results}
        results = ""
        if not calls:
            yield shown
        elif callable(form):
            turn, results = form(message["content"], calls)
            yield shown | {"content": turn}
        else:
            yield from _native_turn(shown, [call["id"] for call in message["tool_calls"]], calls, form)
    if results:
        yield {"role": "user", "content": results}


def _native_turn(message: Message, ids: Sequence[str], calls: Sequence[Call], form: str) -> Iterator[Message]:
    requests: list[dict[str, Any]] = []
    results: list[Message] = []
    for call_id, call in zip(ids, calls, strict=True):
        arguments = json.dumps(call.arguments, ensure_ascii=False) if form == "api" else call.arguments
        function = {"name": call.name, "arguments": arguments}
        requests.append({"id": call_id, "type": "function", "function": function})
        name = {} if form == "api" else {"name": call.name}
        results.append({"role": "tool", "tool_call_id": call_id, "content": call.result} | name)
    if form != "one_per_turn":
        yield from [message | {"tool_calls": requests}, *results]
        return
    if message["content"]:  # Llama 3's template drops the text of a message that has a call.
        yield message
    for request, result in zip(requests, results, strict=True):
        yield from [message | {"content": "", "tool_calls": [request]}, result]


def _quoted(value: Any, quote: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {quote(key): _quoted(item, quote) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item, quote) for item in value]
    return quote(value) if isinstance(value, str) else value
