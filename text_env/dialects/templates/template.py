"""Splits a model's chat template into pieces, so that an episode can be built by appending to it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from ...errors import TextEnvError, unknown
from ...models.pictures.processor import processor_of
from ...records.picture import parts_of, pictures_in
from ..thinking import Thinking
from . import channels
from .message_forms import MESSAGE_FORMS, Message, MessageForm, call_id, standard, tool_call

# A message holds one of these texts so that we can find it in the rendered output.
_PLACEHOLDER, _OTHER_PLACEHOLDER, _NAME = "Zq7mark", "Zq7other", "Zq7tool"
# This is Llama 3.1's default. Other templates use the current date, which would change prompts at midnight.
_FIXED_DATE = date(2024, 7, 26)
_CURRENT_DATE = re.compile(r"""\bstrftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_UNSUPPORTED_TEMPLATE = (
    "The chat template does not render a turn as a generation prompt, the turn's text and an end token, so "
    "its turns cannot be read. Use --dialect request_call."
)
_SEPARATE_THINKING = (
    "The chat template puts thinking and text in separate messages, in a format that cannot be read. "
    "Use --dialect request_call."
)
_USER: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}
_THOUGHT_FIELDS = "reasoning_content", "thinking", "reasoning"
# Some templates remove these blocks from a turn but never write one, so rendering cannot reveal them.
_THINKING_MARKERS = ("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")


class Template:
    """A chat template, and the facts about it that we find by rendering small conversations."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], thinking: Thinking | None = None) -> None:
        """Unless `thinking` has markers of its own, the template's are used."""
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=[])
        _check_options(self.source, options)
        self.options = {"date_string": _FIXED_DATE.strftime("%d %b %Y"), **options}
        self._added_tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self._form: MessageForm = standard
        self._takes_only_parts = False
        self._takes_only_parts = not self._shows([_USER | {"content": _PLACEHOLDER}])
        self._form = next(filter(self._shows_calls, MESSAGE_FORMS), standard)
        prompt = self.render([_USER])
        self.turn_start = prompt.rpartition(_USER["content"])[2]
        """The text between a user's message and the model's turn. It ends with the generation prompt."""
        before_answer, _, after_answer = self.render([_USER, _ANSWER], prompt=False).partition(_PLACEHOLDER)
        self.has_channels = channels.is_header(before_answer.removeprefix(prompt))
        header = commonprefix([prompt, before_answer])  # noqa: RUF071  (these are texts, not paths)
        self._thought_field, markers = self._find_thinking(header)
        self.thinking = thinking or Thinking()
        if markers:
            after_forced_end = channels.NEXT_MESSAGE if self.has_channels else None
            self.thinking = self.thinking.with_default_markers(*markers, after_forced_end)
        self._header = prompt.removesuffix(self.thinking.prefilled(self.turn_start))
        """The prompt for `_USER`, without any thinking markers that the template writes for the model."""

        self.end = self._first_token(self.render([_USER, _ANSWER, _USER]).partition(_PLACEHOLDER)[2])
        """The token after an answer that a user replies to. In GLM, it is the start of the user's message."""
        if not self.end or not before_answer.startswith(self._header):
            raise TextEnvError(_UNSUPPORTED_TEMPLATE)
        self.last_end = self._first_token(after_answer)
        """The token after the last answer, if the template writes one."""
        answer_start = before_answer.removeprefix(self._header)
        self._answer_start = self.thinking.without_empty_block(answer_start).strip()
        ends_message = markers and (self.end in markers[1] or markers[0] in self._answer_start)
        if ends_message and not self.has_channels:
            raise TextEnvError(_SEPARATE_THINKING)
        self._late_closing = self._closing_after_second_call()
        self.call_end = self._end_of_calls()
        """The token after a turn with calls. It is None if the template leaves out calls or results."""
        self.has_system = self._shows([{"role": "system", "content": _PLACEHOLDER}, _USER])

    @property
    def end_tokens(self) -> tuple[str, ...]:
        """The tokens that end a turn. One that also ends a thinking block can occur inside a turn."""
        tokens = dict.fromkeys([self.end, self.last_end, self.call_end])
        return tuple(token for token in tokens if token and token != self.thinking.end)

    @property
    def end_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.convert_tokens_to_ids(list(self.end_tokens)))

    @cached_property
    def lists_tools(self) -> bool:
        return self._shows([_USER], [_tool_definition(_PLACEHOLDER, {})])

    @cached_property
    def shows_definitions(self) -> bool:
        """Whether the template shows the `$defs` of a tool's schema, which hold the fields of its objects."""
        definitions = {"$defs": {"Name": {"type": "object", "description": _PLACEHOLDER}}}
        return self._shows([_USER], [_tool_definition("Does it.", definitions)])

    @cached_property
    def start_after_results(self) -> str:
        """The text between the last result and the model's turn. It may differ from `turn_start`."""
        return self.after_calls([("name", _OTHER_PLACEHOLDER)]).rpartition(_OTHER_PLACEHOLDER)[2]

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompt: bool = True) -> str:
        return self._apply(*self._form(messages, tools), prompt)

    def turn(self, message: Message, thought: str = "", turn_start: str | None = None) -> str:
        """Render an assistant message as the model would write it, including its end-of-turn token.

        Many templates write a past turn's thinking block differently from their generation prompt, or drop
        it. Then we write the block that continues `turn_start`, and only the rest is the template's.
        """
        prefilled = self.thinking.prefilled(self.turn_start if turn_start is None else turn_start)
        start, end = self.thinking.start, self.thinking.end
        is_closed = end in prefilled
        thought = "" if is_closed else thought
        if self.has_channels and message.get("tool_calls") and (said := message["content"]):
            # The template writes the text of such a turn as its thinking, and has no place for both.
            turn = self.turn(message | {"content": ""}, thought or said, turn_start)
            return channels.with_preamble(turn, said) if thought else turn
        field = {self._thought_field: thought} if thought and self._thought_field else {}
        text = self._past_turn(message | field)
        block = text.partition(end)[0] if end in text else ""
        closes_unopened_block = not prefilled and text.lstrip().startswith(end)
        if text.startswith(prefilled) and thought.strip() in block and not closes_unopened_block:
            return text.removeprefix(prefilled)
        whole = self._past_turn(message)
        text = self.thinking.without_empty_block(whole)
        if prefilled and not is_closed:
            has_empty_block = text != whole and not thought
            return whole[whole.index(end) :] if has_empty_block else f"{thought}\n{end}\n\n{text}"
        return f"{start}\n{thought}\n{end}\n{text}" if thought else text

    def text_of(self, content: str) -> str:
        """Remove the header that the template puts before a turn's text."""
        if self.has_channels:
            return channels.text_of(content)
        return content.lstrip().removeprefix(self._answer_start) if self._answer_start else content

    def after_answer(self, content: str, later: Sequence[Message] = ()) -> str:
        """Render what follows `end`: a user's message, any `later` ones, and the next generation prompt.

        They are rendered after a placeholder turn, because templates rewrite earlier turns, and the
        episode's turns must stay exactly as they were sampled.
        """
        text = self.render([_USER, _ANSWER, {"role": "user", "content": content}, *later])
        return text.partition(_PLACEHOLDER)[2].partition(self.end)[2]

    def after_calls(
        self, results: Sequence[tuple[str, str]], later: Sequence[Message] = (), ids: Sequence[str] = ()
    ) -> str:
        """Render what follows `call_end`, given each call's tool name and result, and any id that it had."""
        assert self.call_end is not None
        try:
            text = self.render([*_exchange(results, bool(self._late_closing), ids), *later])
        except TextEnvError:
            if not ids:
                raise
            return self.after_calls(results, later)  # The template may not accept the model's own ids.
        return text.partition(_PLACEHOLDER)[2].partition(self.call_end)[2]

    def dated_source(self, with_tools: bool) -> str:
        """Return the source with a fixed date, because transformers passes no function to a template."""
        source = self.tokenizer.get_chat_template(tools=[] if with_tools else None)
        return _CURRENT_DATE.sub(lambda match: match[1] + _FIXED_DATE.strftime(match[2]) + match[1], source)

    def _apply(self, messages: list[Message], tools: list[Any], prompt: bool) -> str:
        """The template gets each picture as a part.

        Its label then replaces the token that is written for it.
        """
        pictures = [picture for message in messages for picture in pictures_in(message["content"] or "")]
        if not pictures and not self._takes_only_parts:
            return self._render(messages, tools, prompt)
        token = processor_of(self.tokenizer).token if pictures else _NAME * 2
        first, *others = self._render(list(map(self._with_parts, messages)), tools, prompt).split(token)
        if len(others) != len(pictures):
            raise TextEnvError(
                f"The chat template does not write {token} once for each picture. If a tool returned the "
                "picture, pass --dialect line, which shows results as a user's messages."
            )
        return first + "".join(picture.label + text for picture, text in zip(pictures, others, strict=True))

    def _with_parts(self, message: Message) -> Message:
        if message["content"] is None or not (self._takes_only_parts or pictures_in(message["content"])):
            return message
        parts = parts_of(message["content"]) or [""]
        return message | {
            "content": [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
            ]
        }

    def _render(self, messages: list[Message], tools: list[Any], prompt: bool) -> str:
        source = self.dated_source(bool(tools))
        options = {"chat_template": source, "add_generation_prompt": prompt, "tokenize": False}
        try:
            if any(message["content"] is None for message in messages):
                return self._apply_with_nulls(messages, tools, source, prompt)
            return str(self.tokenizer.apply_chat_template(messages, tools or None, **self.options | options))
        except (TemplateError, TypeError) as error:
            raise TextEnvError(f"The chat template refuses the conversation: {error}") from error

    def _apply_with_nulls(self, messages: list[Message], tools: list[Any], source: str, prompt: bool) -> str:
        """Call the renderer itself, because `apply_chat_template` removes a content that is None."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self.tokenizer.special_tokens_map | self.options | {"add_generation_prompt": prompt}
        return str(render_jinja_template([messages], tools or None, chat_template=source, **variables)[0][0])

    def _shows(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> bool:
        try:
            return _PLACEHOLDER in self.render(messages, tools)
        except TextEnvError:
            return False

    def _shows_calls(self, form: MessageForm) -> bool:
        try:
            text = self._apply(*form(_exchange([(_NAME, _OTHER_PLACEHOLDER)]), ()), prompt=True)
        except TextEnvError:
            return False
        # A template that expects JSON text may print a dict without complaint, as Python's `str` writes it.
        shows_all = all(mark in text for mark in (_PLACEHOLDER, _OTHER_PLACEHOLDER, _NAME))
        return shows_all and str({"key": _PLACEHOLDER}) not in text

    @cached_property
    def _puts_text_before_calls(self) -> bool:
        """A model writes it there. Llama 3 drops it, and Gemma 4 takes it for the reply to the results."""
        message = _exchange([("name", "")])[1] | {"content": _OTHER_PLACEHOLDER}
        return _OTHER_PLACEHOLDER in self.render([_USER, message], prompt=False).partition(_PLACEHOLDER)[0]

    def _past_turn(self, message: Message) -> str:
        """Render the last message of a conversation, from the end of `_header` to its end token."""
        calls = [call | {"id": call_id(number)} for number, call in enumerate(message.get("tool_calls", ()))]
        if calls and message["content"] and not self._puts_text_before_calls:
            thought, end, rest = self._past_turn(message | {"content": ""}).rpartition(self.thinking.end)
            return f"{thought}{end}{message['content']}{rest}"
        message = {"role": "assistant", **message} | ({"tool_calls": calls} if calls else {})
        text = self.render([_USER, message], prompt=False)
        if not text.startswith(self._header):
            raise TextEnvError(_UNSUPPORTED_TEMPLATE)
        text = text.removeprefix(self._header)
        if calls and self._late_closing:
            text = text.replace(self._late_closing, "") + self._late_closing
        last = self.call_end if calls else self.last_end or self.end
        written = next((token for token in (last, self.last_end) if token and token in text), None)
        return (text.rpartition(written)[0] if written else text) + (last or "")

    def _find_thinking(self, header: str) -> tuple[str | None, tuple[str, str] | None]:
        """Return the field of a message that holds its thinking, and the markers around that thinking."""
        known = next((pair for pair in _THINKING_MARKERS if pair[1] in self.source), None)
        known = channels.THINKING_MARKERS if self.has_channels else known
        for field in filter(self.source.__contains__, _THOUGHT_FIELDS):
            with suppress(TextEnvError):
                text = self.render([_USER, _ANSWER | {field: _OTHER_PLACEHOLDER}], prompt=False)
                before, found, after = text.partition(_PLACEHOLDER)[0].partition(_OTHER_PLACEHOLDER)
                start, end = re.search(r"[<\[][^<\[]*\Z", before), after.strip()
                if found and start and end and before.startswith(header):
                    return field, known or (start[0].strip(), end)
        return next(filter(self.source.__contains__, _THOUGHT_FIELDS[:1]), None), known

    def _closing_after_second_call(self) -> str:
        """DeepSeek-V3 ends a turn after each call but the first, and so never after a single call."""
        with suppress(TextEnvError):
            one, two = (self._after_last_call(_exchange([("name", "")], extra)) for extra in (False, True))
            if self.end not in one and two.startswith(one) and two.endswith(self.end):
                return two.removeprefix(one)
        return ""

    def _after_last_call(self, exchange: Sequence[Message]) -> str:
        return self.render(exchange[:2], prompt=False).partition(_PLACEHOLDER)[2]

    def _end_of_calls(self) -> str | None:
        exchange = _exchange([("name", _OTHER_PLACEHOLDER)], extra_call=bool(self._late_closing))
        try:
            last, whole = self._after_last_call(exchange), self.render(exchange)
        except TextEnvError:
            return None
        before_result, has_result, _ = whole.partition(_PLACEHOLDER)[2].partition(_OTHER_PLACEHOLDER)
        if not has_result:
            return None
        if self.end in before_result and any(end and end in last for end in (self.end, self.last_end)):
            return self.end
        if not self.last_end:  # The template closes no turn, so the model writes the next message's start.
            return self._first_token(before_result.removeprefix(last)) or None
        return max(filter(last.rstrip().endswith, self._added_tokens), key=len, default=None)

    def _first_token(self, text: str) -> str:
        """Return the added token that `text` begins with, or an empty string."""
        tokens = (token for token in self._added_tokens if token.strip() and text.lstrip().startswith(token))
        return max(tokens, key=len, default="")


def _exchange(
    results: Sequence[tuple[str, str]], extra_call: bool = False, ids: Sequence[str] = ()
) -> list[Message]:
    """Return a conversation with these tool names and results. Its last call holds the placeholder."""
    calls, messages = [tool_call("name", {}) | {"id": call_id(len(results))}] * extra_call, []
    for number, (name, result) in enumerate(results):
        # Some templates take a result's name from its call, which they find by its id.
        own_id, shown = ids[number] if ids else call_id(number), name.replace(_PLACEHOLDER, "?")
        arguments = {"key": _PLACEHOLDER} if number == len(results) - 1 else {}
        calls.append(tool_call(shown, arguments) | {"id": own_id})
        messages.append({"role": "tool", "name": shown, "tool_call_id": own_id, "content": result})
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *messages]


def _tool_definition(description: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **schema}
    function = {"name": "name", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _check_options(source: str, options: Mapping[str, Any]) -> None:
    """Refuse options that the template does not use, because it would silently ignore a misspelt one."""
    words = set(re.findall(r"\w+", source))
    if not isinstance(options.get("enable_thinking", False), bool):
        raise TextEnvError(f"enable_thinking must be true or false, but is {options['enable_thinking']!r}.")
    for name in options:
        if name not in words or name in ("messages", "tools", "add_generation_prompt"):
            common_options = {"enable_thinking", "reasoning_effort", "date_string", "tools_in_user_message"}
            raise unknown("chat template option", name, common_options & words)
