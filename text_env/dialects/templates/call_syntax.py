"""The ways in which chat templates write a call's name and arguments, between the call's tags.

Each syntax takes its punctuation from an example call that the template has rendered. We do not use the
response parser of transformers. It drops a turn's valid calls if one call is malformed, it omits the XML
parameters that it cannot parse, and it strips the indentation of values.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...records.episode import Call
from ...tasks.tools.schema import Schema, json_type
from ...tasks.tools.tool import Tool
from ..dialect import Tools
from ..tools.arguments import Unreadable, from_text, json_call, leading_json
from ..tools.literals import LiteralReader
from .message_forms import call_id

EXAMPLE = Call("Zq7name", {"Zq7key": "Zq7value"})
"""Its words occur in no template, so the text around them is the template's punctuation."""
_WORDS = re.compile("Zq7name|Zq7key|Zq7value")
_TYPE_ATTRIBUTE = 'string="true"'  # DeepSeek's XML says whether a value is a string, or else JSON.
ID_PATTERN = r"[\w.:-]+"
# An id may have a tag, as in Mistral's `[CALL_ID]`. A counter follows a name, as in Kimi's `add:0`.
_ID_OR_COUNTER = re.compile(rf"(\[[A-Z_]+\]|<[^<>]+>)?{call_id(0)}|(\A[^\w\s])[01](?!\w)")


class Syntax:
    reserved: tuple[str, ...] = ()
    """Strings that a value cannot contain."""
    string = r'"(?:[^"\\]|\\.)*+"?'
    """A pattern for a value that may contain the call's tags. It also matches an unfinished value."""

    def __init__(self, example: str) -> None:
        """`example` is the text between the tags of `EXAMPLE`."""
        self._before_name, self._before_key, self._before_value, self._after_value = _WORDS.split(example)

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        """Yield the calls between one pair of tags. Raise `Unreadable` at the first malformed one."""
        raise NotImplementedError


class JsonObjects(Syntax):
    """`{"name": "add", "arguments": {"a": 1}}`, or an array of such objects."""

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        if not (self._before_name.lstrip().startswith("[") and body.lstrip().startswith("[")):
            yield json_call(body, "name")
            return
        for item in leading_json(body, list):
            yield json_call(json.dumps(item), "name")


class NameThenJson(Syntax):
    """`add[ARGS]{"a": 1}`, with any text before, between and after the name and the object."""

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        separator = self._before_key.rpartition("{")[0]
        head = _loosely(self._before_name) + r"([^\s{]+?)" + _loosely(separator) + r"(?=\{)"
        if not (match := re.match(head, body)):
            raise Unreadable("it must hold a tool's name and a JSON object")
        yield Call(match[1], leading_json(body[match.end() :], dict))


class TaggedValues(Syntax):
    """`<function=add><parameter=a>1</parameter></function>`, or the same with other tags.

    Each value is text, without any newline that the template puts on either side of it. The tool's schema
    decides its type, unless its tag does.
    """

    def __init__(self, example: str) -> None:
        super().__init__(example)
        after_name, bracket, key_tag = self._before_key.rpartition("<")
        value_tag, closing_bracket, closing = self._after_value.partition(">")
        self._closing: str = closing
        self._key_tag, self._value_end = bracket + key_tag, value_tag.strip() + closing_bracket
        self._padding = "\n" if self._before_value.endswith("\n") else ""
        # Without punctuation after it, a name extends to the first key or to the end of the call.
        name_end = _loosely(after_name) if after_name.strip() else r"\s*(?=<|\Z)"
        self._head = re.compile(_loosely(self._before_name) + r"([^<>{}\n]+)" + name_end)
        separator = _loosely(self._before_value).removesuffix(r"\s*")
        separator = separator.replace(re.escape(_TYPE_ATTRIBUTE), r'(?:string="(?P<is_string>\w+)")?')
        self._parameter = re.compile(
            rf"{_loosely(self._key_tag)}([^<>\n]+?){separator}(?:{self._padding})?(?P<value>.*)", re.DOTALL
        )
        self.reserved = (self._value_end,)
        self.string = rf"{re.escape(self._key_tag)}.*?(?:{re.escape(self._value_end)}|\Z)"

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        body, closing = body.rstrip(), self._closing.strip()
        if not (head := self._head.match(body)) or not head[1].strip() or not body.endswith(closing):
            raise Unreadable("it must hold one named function")
        name = head[1].strip()
        (*parts, rest) = body[head.end() :].removesuffix(closing).split(self._value_end)
        parameters = [match for part in parts if (match := self._parameter.fullmatch(part))]
        if (
            rest.strip()
            or len(parameters) < len(parts)
            or any(self._padding + self._key_tag in match["value"] for match in parameters)
        ):
            raise Unreadable("its function must hold whole parameters and nothing else")
        arguments = {match[1].strip(): self._value(match, tools.get(name)) for match in parameters}
        if len(arguments) < len(parameters):
            raise Unreadable("it sets a parameter twice")
        yield Call(name, arguments)

    def _value(self, parameter: re.Match[str], tool: Tool | None) -> Any:
        text = parameter["value"].removesuffix(self._padding)
        is_string = parameter.groupdict().get("is_string")
        if is_string == "false":
            with suppress(ValueError, RecursionError):
                return json.loads(text, parse_constant=str)
        if is_string == "true" or tool is None:
            return text
        kinds = tool.kinds(parameter[1].strip())
        is_null = text in ("None", "null") and any(kind.get("type") == "null" for kind in kinds)
        return None if is_null else _typed(kinds, text)


class PythonCalls(Syntax):
    """`add(a=1)`. Several calls are on separate lines, or in a list."""

    string = Syntax.string + r"|'(?:[^'\\]|\\.)*+'?"

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        body = body.strip()
        reader = LiteralReader(body[1:].removesuffix("]") if body.startswith("[") else body)
        while True:
            yield Call(reader.name("("), reader.pairs("=", ")"))
            reader.skip(",")
            if reader.is_at_end:
                return


class NameThenBraces(Syntax):
    """`call:add{a:1,b:<q>text<q>}`. Keys have no quotes, and a marker stands on both sides of a string."""

    def __init__(self, example: str) -> None:
        super().__init__(example)
        self._quote = self._before_value.removeprefix(":").strip()
        self.reserved = (self._quote,)
        self.string = rf"{re.escape(self._quote)}.*?(?:{re.escape(self._quote)}|\Z)"

    def parse(self, body: str, tools: Tools) -> Iterator[Call]:
        reader = LiteralReader(body, self._quote)
        reader.skip(self._before_name.strip())
        call = Call(reader.name("{"), reader.pairs(":", "}"))
        if not reader.is_at_end:
            raise Unreadable("it has text after its arguments")
        yield call


def syntax_of(example: str) -> Syntax | None:
    """Return the syntax that reads `example` back as `EXAMPLE`, if there is one."""
    if _WORDS.findall(example) != _WORDS.pattern.split("|"):
        return None
    for kind in JsonObjects, NameThenJson, PythonCalls, NameThenBraces, TaggedValues:
        try:
            if list((syntax := kind(example)).parse(example, {})) == [EXAMPLE]:
                return syntax
        except ValueError:
            continue
    return None


def _typed(kinds: list[Schema], text: str) -> Any:
    """Convert a value by its schema. Some templates write arrays and objects with Python's `str`."""
    value, types = from_text(kinds, text), {kind.get("type") for kind in kinds}
    if isinstance(value, str) and "string" not in types:
        with suppress(Unreadable):
            literal = (reader := LiteralReader(text)).value()
            if reader.is_at_end and isinstance(literal, list | dict) and json_type(literal) in types:
                return literal
    return value


def _loosely(punctuation: str) -> str:
    """Return a pattern for the punctuation that allows any spacing around it and between its words.

    A model chooses a call's id or counter itself, and may leave it out.
    """
    if match := _ID_OR_COUNTER.search(punctuation):
        varying = re.escape(match[2]) + r"\d+" if match[2] else re.escape(match[1] or "") + ID_PATTERN
        optional = "?" if match[1] or match[2] else ""
        before, after = punctuation[: match.start()], punctuation[match.end() :]
        return f"{_loosely(before)}(?:{varying}){optional}{_loosely(after)}"
    return r"\s*+".join(["", *map(re.escape, punctuation.split())]) + r"\s*"
