"""The `chat` dialect, which formats turns with the model's chat template."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

from ..errors import TextEnvError
from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.task import Task
from .codec import Codec
from .dialect import Dialect, ParsedTurn, Tools
from .line import LineCalls
from .openings import CallForm, opening_messages, shown_messages
from .templates.message_forms import Message, tool_call
from .templates.native import NativeCalls, native_calls, schema_of
from .templates.template import Template
from .thinking import CallPattern, Thinking
from .tools import arguments


class Chat(Dialect):
    """A dialect that uses the chat template's native tool calls if it has them, and else TOOL_CALL lines.

    A turn without a call is the answer.
    """

    def __init__(
        self,
        tokenizer: Any,
        thinking: Thinking,
        options: Mapping[str, Any],
        name: str = "chat",
        eos_ids: Iterable[int] = (),
        has_first_wording: bool = False,
    ) -> None:
        """Pass `name="line"` to use TOOL_CALL lines even if the template has native tool calls.

        With `has_first_wording`, calls are native only if they were in that version, so that its runs keep
        their prompts.
        """
        self._name, self._has_first_wording = name, has_first_wording
        self.template = template = Template(tokenizer, options, thinking)
        self.thinking = template.thinking
        native = native_calls(template) if name == "chat" else None
        self.native = native if native and (native.is_in_first_wording or not has_first_wording) else None
        self._lines = LineCalls()
        self.description = "the chat template's own" if self.native else "TOOL_CALL lines, in chat turns"
        self.call_opening = (self.native or self._lines).opening
        self.several_calls = self.native is None or self.native.several
        self.end_ids = template.end_ids
        self._turn_start = template.turn_start
        self.opens_thinking = template.thinking.is_opened_by(template.turn_start)
        self.hides_past_thinking = template.thinking.end in template.source
        self._end_tokens = *template.end_tokens, *(tokenizer.decode([token]) for token in eos_ids)
        # A template may build a tag from parts, so we also look for tokens in what it has rendered.
        written = template.source + template.turn_start + "".join(template.end_tokens)
        if self.native:
            written += self.native.form + template.after_calls([("", "")])
        added = tokenizer.added_tokens_decoder.values()
        self._control_tokens = tuple(t.content for t in added if t.content.strip() and t.content in written)

    @property
    def markers(self) -> tuple[str, ...]:
        return *self._control_tokens, *super().markers

    @property
    def reserved(self) -> tuple[str, ...]:
        return *(self.native.tags if self.native else ()), *super().reserved

    @property
    def call_pattern(self) -> CallPattern:
        return (self.native or self._lines).pattern

    def following(self, text: str) -> Dialect:
        """Some templates open a thinking block only after a user's message, and others only after results."""
        if not self.native or not (start := self.template.start_after_results):
            return self
        if not text.endswith(start) or text.endswith(self._turn_start):
            return self
        return self._after_results

    @cached_property
    def _after_results(self) -> "Chat":
        dialect, start = copy(self), self.template.start_after_results
        dialect._turn_start, dialect.opens_thinking = start, self.template.thinking.is_opened_by(start)
        return dialect

    def opening(self, codec: Codec, task: Task, tools: Tools, text: str) -> Segment:
        system, schemas = self.system_and_schemas(task, tools)
        system = codec.without_bos(system)
        messages = opening_messages(system, text, self.template.has_system, codec.quote, self._call_form)
        return codec.quoted("prompt", self.template.render(messages, schemas))

    def system_and_schemas(self, task: Task, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """Return the system message, and the definitions of the tools that the template itself lists."""
        manual, schemas = (
            self._describe(tools, self.native) if self.native else (self._lines.manual(tools), [])
        )
        return system_text(task, self._name, manual), schemas

    def read(self, turn: str, tools: Tools) -> ParsedTurn:
        end = self.ending_of(turn)
        thought, rest = self.split(turn)
        if end and not rest.endswith(end) and self.template.text_of(rest).strip():
            # The turn had begun its text and never closed the block, so it only mentions the marker.
            thinking = self.template.thinking
            position = turn.find(thinking.start, max(turn.rfind(thinking.end), 0))
            if position >= 0 and not self.template.has_channels:
                thought, rest = self.split(turn[:position])
                rest += turn[position:]
        finished = bool(end) and rest.endswith(end)  # This is false if the turn ended while thinking.
        if self.native:
            content, calls = self.native.read(rest.removesuffix(end), tools)
            content = self.template.text_of(content)
        else:
            content, calls = self._lines.read(self.template.text_of(rest.removesuffix(end)), tools)
        if finished and not calls:
            return ParsedTurn(answer=content.strip(), thought=thought)
        return ParsedTurn(calls, said=content.strip(), thought=thought)

    def write(self, parsed: ParsedTurn, tools: Tools) -> str:
        content = parsed.said if parsed.answer is None else parsed.answer
        message: Message = {"content": content.removesuffix(self.ending_of(content))}
        if parsed.calls and self.native:
            message["tool_calls"] = [tool_call(c.name, arguments.to_write(c, tools)) for c in parsed.calls]
        elif parsed.calls:
            message["content"] = self._lines.write(parsed.said, parsed.calls, tools)
        return self.template.turn(message, parsed.thought, self._turn_start)

    def reply(self, codec: Codec, turn: str, calls: Sequence[Call], note: str) -> Segment:
        return self._reply(codec, turn, calls, note, [])

    def continuation(
        self, codec: Codec, turn: str, calls: Sequence[Call], later: Sequence[Message]
    ) -> Segment:
        with suppress(TextEnvError):  # Some templates refuse a user's message after a result or another one.
            if calls and self.native:
                return self._reply(codec, turn, calls, "", later)
            if not calls and later[0]["role"] == "user":
                return self._reply(codec, turn, calls, later[0]["content"], later[1:])
        return super().continuation(codec, turn, calls, later)

    @property
    def _call_form(self) -> CallForm:
        if not self.native:
            return self._lines.exchange
        return "template" if self.native.several else "one_per_turn"

    def _reply(
        self, codec: Codec, turn: str, calls: Sequence[Call], note: str, later: Sequence[Message]
    ) -> Segment:
        template, later = self.template, shown_messages(later, self._call_form, codec.quote)
        if calls and self.native:
            results = [
                (codec.quote(call.name or "unknown"), codec.quote(call.result or "")) for call in calls
            ]
            ids = self.native.ids(self.split(turn)[1])
            text = template.after_calls(results, later, ids if len(ids) == len(calls) else ())
            end = template.call_end or ""
        else:
            content = codec.quote(self._lines.results(calls) or note)
            end, text = template.end, template.after_answer(content, later)
        # The template's end token is added if the turn was cut off, or ended with a token that cannot replace
        # it. Llama 3's second end token can. A token that says whether results follow cannot.
        sampled = self.ending_of(turn)
        is_alternative = end == template.end and sampled != template.call_end and sampled in template.source
        is_closed = sampled and (sampled == end or is_alternative)
        return codec.quoted("tool", text if is_closed else end + text)

    def _describe(self, tools: Tools, native: NativeCalls) -> tuple[str, list[dict[str, Any]]]:
        """Return the tools' schemas for the template, and a manual of whatever the template leaves out."""
        schemas = [schema_of(tool) for tool in tools.values()]
        if not tools or self._has_first_wording:
            return "", schemas
        if not self.template.lists_tools:
            lines = ["Tools:", *map(arguments.manual, tools.values())]
            return "\n".join(
                [*lines, "To call one, use this form, and wait for its result:", native.form]
            ), []
        nested = [tool for tool in tools.values() if "$defs" in tool.schema]
        if not nested or self.template.shows_definitions:
            return "", schemas
        return "\n".join(["Details of the tools:", *map(arguments.manual, nested)]), schemas

    def ending_of(self, turn: str) -> str:
        return next((end for end in self._end_tokens if turn.endswith(end)), "")


def system_text(task: Task, dialect: str, manual: str) -> str:
    """Return the system message. `manual` describes the tools and how to call them."""
    prompt = task.prompt_for(dialect)
    parts = (
        task.instructions if prompt is None else prompt,
        # A prompt that was written for the line dialect describes the calls itself.
        None if prompt is not None and dialect == "line" else manual,
        task.answer_rule if prompt is None else None,
    )
    return "\n\n".join(part.strip() for part in parts if part)
