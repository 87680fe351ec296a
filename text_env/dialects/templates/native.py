"""Finds the tool calls in a turn, in the format that a model was trained on."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ...errors import TextEnvError
from ...records.episode import Call
from ...tasks.tools.tool import Tool
from ..dialect import Tools, malformed
from ..tools.arguments import Unreadable, json_call, leading_json
from ..tools.manual import DESCRIBED
from . import channels
from .call_syntax import EXAMPLE, ID_PATTERN, JsonObjects, PythonCalls, Syntax, syntax_of
from .message_forms import call_id, named_id, tool_call
from .template import Template

_BARE_CALL = re.compile(r'\{\s*"(?:type|name|parameters|arguments)"\s*:')
_CALL_KEYS = {"type", "id", "name", "parameters", "arguments"}
_PYTHON_TAG = "<|python_tag|>"
# Meta describes these forms beside the JSON one: `[add(a=1)]`, `add.call(a=1)` and `<function=add>{"a": 1}`.
_OTHER_BARE_CALL = re.compile(r"\[\s*([\w.-]+)\(|([\w.-]+)\.call\(|<function=([\w.-]+)>")
_MAX_TAGS_IN_VALUES = 32
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
# An opening tag may have the tool's name as an attribute. Then only its beginning is the same in every call.
_OPENING_TAG = re.compile(rf"{_TAG.pattern}|<[^<>]+\Z")


class NativeCalls:
    """A template's call format. It is inferred from example calls that the template has rendered."""

    several = False
    """Whether a turn may hold more than one call."""
    tags: tuple[str, ...] = ()
    """Strings that would change how a call is parsed if they appeared in its arguments."""
    opening: str
    """The text with which a turn's calls begin."""
    pattern: re.Pattern[str]
    """Matches a call, even an unfinished one."""
    is_in_first_wording = False
    """Whether version 1 of the wording has this format. With every other one, it has TOOL_CALL lines."""

    def __init__(self, example: str) -> None:
        self.form = example.replace("Zq7key", "parameter").replace("Zq7", "")
        """An example call, to show to the model."""
        self._id = _id_pattern(example)

    def ids(self, text: str) -> list[str]:
        """Return the ids that the model gave its calls, if the format has any."""
        return re.findall(self._id, text) if self._id else []

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """Return the text before the first call, and the calls."""
        raise NotImplementedError

    def _malformed(self, body: str, reason: object) -> Call:
        hint = "" if self.several else " Make one call a turn."
        return malformed(body, f"Malformed call: {reason}.{hint} The form is:\n{self.form}")


class TaggedCalls(NativeCalls):
    """Each call, or each list of calls, follows an opening tag. Most formats also have a closing tag."""

    def __init__(self, example: str, opening: str, closing: str, syntax: Syntax, several: bool) -> None:
        super().__init__(example)
        self._opening, self._closing, self._syntax, self.several = opening, closing, syntax, several
        self._section = example.partition(opening)[0].strip() or opening
        """Some formats put another pair of tags around all the calls of a turn."""
        self.opening = self._section
        self.tags = tuple(dict.fromkeys(filter(None, (self._section, opening, closing, *syntax.reserved))))
        end = re.escape(closing or opening)
        self.pattern = re.compile(rf"{re.escape(opening)}(?:(?!{end})(?:{syntax.string}|.))*+", re.DOTALL)
        is_json_or_xml = isinstance(syntax, JsonObjects) or "<function=" in example
        self.is_in_first_wording = opening == "<tool_call>" and is_json_or_xml

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        before, has_call, rest = text.partition(self._opening)
        content, has_section, in_section = before.partition(self._section)
        if has_section and not has_call:
            return content, [self._malformed(in_section, "it holds no call")]
        calls: list[Call] = []
        while has_call:
            found, length = self._first_calls(rest, tools)
            calls += found
            _, has_call, rest = rest[length:].partition(self._opening)
        return content, calls

    def _first_calls(self, text: str, tools: Tools) -> tuple[list[Call], int]:
        """Return the calls after an opening tag, and their length. A value may contain the tags itself."""
        ends = re.escape(self._closing) if self._closing else rf"{re.escape(self._opening)}|\Z"
        for end in islice(re.finditer(ends, text), _MAX_TAGS_IN_VALUES):
            with suppress(Unreadable):
                return list(self._syntax.parse(text[: end.start()], tools)), end.start()
        broken = text.partition(self._opening)[0]
        return list(self._parse(broken, tools)), len(broken)

    def _parse(self, text: str, tools: Tools) -> Iterator[Call]:
        body = text.partition(self._closing)[0] if self._closing else text
        try:
            if self._closing not in text:
                raise Unreadable("it was cut off")
            yield from self._syntax.parse(body, tools)
        except Unreadable as reason:
            yield self._malformed(body, reason)


class BareCalls(NativeCalls):
    """A call is a JSON object without tags, as in Llama 3."""

    is_in_first_wording = True
    pattern = re.compile(rf"(?:{_BARE_CALL.pattern}|\A\s*(?:{_OTHER_BARE_CALL.pattern})).*", re.DOTALL)

    def __init__(self, example: str) -> None:
        super().__init__(example)
        self.opening = "".join(example.partition(":")[:2])

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        if not tools:  # Then a JSON object is part of an answer.
            return text, []
        content, has_tag, body = text.lstrip().partition(_PYTHON_TAG)
        content, body = (content, body.lstrip()) if has_tag else ("", content)
        other = _OTHER_BARE_CALL.match(body)
        try:
            if other and (name := other[1] or other[2] or other[3]) in tools:
                return content, [self._other_call(name, body, other)]
            if (start := _bare_call_start(body, tools)) is None and not has_tag:
                return body, []
            content, body = content + body[: start or 0], body[start:]
            return content, [json_call(body, "name")]
        except Unreadable as reason:
            return content, [self._malformed(body, reason)]

    @staticmethod
    def _other_call(name: str, body: str, head: re.Match[str]) -> Call:
        if head[3]:
            return Call(name, leading_json(body[head.end() :], dict))
        first, *others = PythonCalls('Zq7name(Zq7key="Zq7value")').parse(body, {})
        if others:
            raise Unreadable("it holds more than one call")
        return Call(name, first.arguments)


class ChannelCalls(NativeCalls):
    """A call is a message that is addressed to a tool, and whose text is a JSON object."""

    tags = channels.CHANNEL, channels.MESSAGE, channels.END
    pattern, opening = channels.CALL, "to=functions"

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        requests = [message for message in channels.messages_of(text) if message.recipient is not None]
        if not requests:
            return text, []
        try:
            if len(requests) > 1:
                raise Unreadable("it holds more than one call")
            call = _addressed_call(requests[0])
        except Unreadable as reason:
            call = self._malformed(requests[0].text, reason)
        return text, [call]


def native_calls(template: Template) -> NativeCalls | None:
    """Return a parser, or None if the template has no tool calls or we cannot parse their format."""
    if template.call_end is None or (example := _rendered(template, 1)) is None:
        return None
    if template.has_channels:
        return ChannelCalls(example)
    before, _, after = example.partition(EXAMPLE.name)
    if not (openings := _OPENING_TAG.findall(before.partition(call_id(0))[0])):
        return BareCalls(example) if isinstance(syntax_of(example), JsonObjects) else None
    closings = _TAG.findall(after.partition("Zq7value")[2])
    # The tags of one call are those that a second call repeats. If there are none, the calls form a list.
    pair = _rendered(template, 2) or ""
    repeated = [tag for tag in openings + closings if pair.count(tag) > example.count(tag)]
    if any(tag in repeated for tag in openings):
        openings, closings = ([tag for tag in tags if tag in repeated] for tags in (openings, closings))
    opening, closing = openings[0], closings[-1] if closings else ""
    body = example.partition(opening)[2]
    if (syntax := syntax_of(body.partition(closing)[0] if closing else body)) is None:
        return None
    return TaggedCalls(example, opening, closing, syntax, several=pair.count(EXAMPLE.name) > 1)


def _rendered(template: Template, count: int) -> str | None:
    """Return `count` example calls as the model would write them, without thinking and the end token."""
    assert isinstance(EXAMPLE.arguments, dict)
    try:
        calls = [tool_call(EXAMPLE.name, EXAMPLE.arguments)] * count
        turn = template.turn({"content": "", "tool_calls": calls})
    except TextEnvError:
        return None
    visible = template.thinking.split(turn, template.thinking.is_opened_by(template.turn_start))[1]
    return visible.removesuffix(template.call_end or "").strip()


def _id_pattern(example: str) -> str | None:
    if named_id(EXAMPLE.name, 0) in example:
        return r"(functions\.[\w.-]+:\d+)\s*<"
    before, has_id, _ = example.partition(call_id(0))
    lead = re.search(r"\W\w*\W*\Z", before)  # This is the tag or the key of the id.
    return re.escape(lead[0]).replace(r"\ ", r"\s*") + f"({ID_PATTERN})" if has_id and lead else None


def _bare_call_start(text: str, tools: Tools) -> int | None:
    """Find the first JSON object that is meant as a call. Any other object is part of an answer."""
    position = 0
    while match := re.compile(r'\{\s*"').search(text, position):
        start, is_alone = match.start(), not match.start()
        try:
            value, position = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            signs = ['"parameters"', '"arguments"', *(f'"{name}"' for name in tools if is_alone)]
            if _BARE_CALL.match(text, start) and any(sign in text[start:] for sign in signs):
                return start
            position = match.end()
            continue
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
        names_tool = isinstance(name, str) and name in tools and (is_alone or arguments is not None)
        has_shape = "name" in value and isinstance(arguments, dict) and value.keys() <= _CALL_KEYS
        if names_tool or has_shape or (value.get("type") == "function" and arguments is not None):
            return start
    return None


def _addressed_call(message: channels.ChannelMessage) -> Call:
    if not message.recipient:
        raise Unreadable("it names no tool")
    return Call(message.recipient, leading_json(message.text, dict))


def schema_of(tool: Tool) -> dict[str, Any]:
    """Return a tool's definition in the format of chat templates and the OpenAI API."""
    parameters = _without_titles(tool.schema)
    if not isinstance(others := parameters.get("additionalProperties"), dict) or not others:
        parameters.pop("additionalProperties", None)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _without_titles(schema: Any) -> Any:
    """Remove the titles that pydantic adds, which only repeat the names, and our own keyword."""
    if not isinstance(schema, dict):  # `true` and `false` are schemas too.
        return schema
    stripped = {key: value for key, value in schema.items() if key not in ("title", DESCRIBED)}
    for key in stripped.keys() & {"properties", "$defs"}:
        stripped[key] = {name: _without_titles(child) for name, child in stripped[key].items()}
    return stripped
