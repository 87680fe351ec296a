"""The dialect for a served model. The server gets chat messages, and the transcript gets them as text."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from ..endpoints.replies import Reply
from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.task import Task
from .chat import system_text
from .codec import Codec
from .dialect import Dialect, ParsedTurn, Tools, malformed
from .line import LineCalls
from .openings import opening_messages
from .templates.message_forms import Message
from .templates.native import schema_of
from .thinking import CallPattern, Thinking

_MAX_NAME_LENGTH = 64


class Served(Dialect):
    """A dialect that uses the API's native tool calls, or TOOL_CALL lines for a server that has none.

    A turn without a call is the answer.
    """

    several_calls = True

    def __init__(self, native: bool, thinking: Thinking) -> None:
        self.thinking = thinking
        self._native = native
        self._lines = LineCalls()

    @property
    def call_pattern(self) -> CallPattern:
        return None if self._native else self._lines.pattern

    def is_over(self, text: str, new_length: int) -> bool:
        """The server has ended the turn. If it cut the turn off, `ParsedTurn.stop_reason` says so."""
        return True

    def opening(self, codec: Codec, task: Task, tools: Tools, text: str) -> Segment:
        return codec.segment(
            "prompt",
            data="\n\n".join(m["content"] for m in self.initial_messages(task, tools, text, as_text=True)),
        )

    def reply(self, codec: Codec, turn: str, calls: Sequence[Call], note: str) -> Segment:
        return codec.segment("tool", data=self._lines.results(calls) or note)

    def initial_messages(self, task: Task, tools: Tools, text: str, as_text: bool = False) -> list[Message]:
        """With `as_text`, the calls in a row's conversation are written as lines, for the transcript."""
        name, manual = ("chat", "") if self._native else ("line", self._lines.manual(tools))
        system = system_text(task, name, manual)
        return opening_messages(
            system, text, calls="api" if self._native and not as_text else self._lines.exchange
        )

    def schemas(self, tools: Tools) -> list[dict[str, Any]] | None:
        renamed = [replace(tools[name], name=api_name) for api_name, name in by_api_name(tools).items()]
        return list(map(schema_of, renamed)) if self._native and tools else None

    def parse_reply(self, reply: Reply, tools: Tools) -> tuple[str, ParsedTurn]:
        """Return the transcript text and the parsed turn. Reply text never counts as a native call."""
        if reply.parser_error is not None:
            return reply.text, ParsedTurn([malformed(reply.text, f"Malformed call: {reply.parser_error}")])
        assert self.thinking is not None
        thought, content = self.thinking.split_reply(reply.text, self.call_pattern)
        thought = (reply.thought + thought).strip()
        tool_names = by_api_name(tools)
        calls = [_parse_call(tool_names.get(call.name, call.name), call.arguments) for call in reply.calls]
        if reply.cut_off and calls and not reply.calls[-1].arguments.strip():
            calls[-1] = malformed(f"{reply.calls[-1].name}(", "Malformed call: it was cut off.")
        lines = [f"{call.name}({call.arguments})" for call in reply.calls]
        text = self.write_thought(thought) + "\n".join(filter(None, [content.strip(), *lines]))
        if not self._native and not calls:
            content, calls = self._lines.read(content, tools)
        if content.strip() and not calls and not reply.cut_off:
            return text, ParsedTurn(answer=content.strip(), thought=thought)
        return text, ParsedTurn(
            calls, None, content.strip(), thought, "max_new_tokens" if reply.cut_off else None
        )

    def turn_messages(self, reply: Reply, calls: Sequence[Call], note: str, turn: int) -> list[Message]:
        """Return the messages that a turn and its results add to the next request."""
        assistant: Message = {"role": "assistant", "content": reply.text}
        if self._native or reply.calls:
            assistant |= reply.reasoning_fields
        if not reply.calls:
            return [assistant, {"role": "user", "content": self._lines.results(calls) or note}]
        assistant["tool_calls"], results = [], []
        for index, (served, call) in enumerate(zip(reply.calls, calls, strict=True)):
            call_id = served.id or f"call_{turn}_{index}"
            # Servers parse the arguments of past calls, and refuse a conversation that has broken ones.
            function = {
                "name": served.name or "unnamed",
                "arguments": served.arguments if call.name and call.arguments else "{}",
            }
            assistant["tool_calls"].append(
                {"id": call_id, "type": "function", "function": function} | served.reasoning_fields
            )
            results.append({"role": "tool", "tool_call_id": call_id, "content": call.result})
        return [assistant, *results]


def _parse_call(name: str, arguments: str) -> Call:
    try:
        parsed = json.loads(arguments.strip() or "{}", parse_constant=str)
    except (ValueError, RecursionError):
        parsed = None
    if name and isinstance(parsed, dict):
        return Call(name, parsed)
    return malformed(f"{name}({arguments})", "Malformed call: it needs a name, and a whole JSON object.")


def by_api_name(names: Collection[str]) -> dict[str, str]:
    """Map a distinct API name to each tool's own name, in order. A name that the API allows is kept.

    It allows only up to 64 ASCII letters, digits, `_` and `-`.
    """
    own_names: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
        suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
        candidates = (stem[: _MAX_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes)
        free = next(c for c in candidates if c == name or not (c in names or c in own_names))
        own_names[free] = name
    return own_names
