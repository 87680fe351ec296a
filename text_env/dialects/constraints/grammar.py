"""Writes the calls of some tools as a Lark grammar for llguidance.

The punctuation comes from example calls that the dialect has written, so no call format is known here.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...records.episode import Call
from ...tasks.tools.schema import Schema
from ...tasks.tools.tool import Tool
from ..tools.examples import STRING_FORMATS
from ..tools.manual import DESCRIBED

Write = Callable[[Sequence[Call]], str]
"""Returns the text of a turn with these calls, from the place where the grammar begins."""
_Render = Callable[[dict[str, Any]], str]

_NAME, _TEXT, _NUMBER = "Zq7tool", "Zq7value", 7_019_000
_ANY = "(?s:.*)"
_DATE, _TIME = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])", "([01][0-9]|2[0-3])(:[0-5][0-9]){2}Z"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


class _Slot(NamedTuple):
    """A parameter whose value is written either as plain text or as JSON."""

    key: str
    kinds: list[Schema]
    is_text: bool
    example: Any
    quote: str = ""
    """A quotation mark around the text, which the text then cannot escape or contain."""


class JsonAnswer(NamedTuple):
    """An answer that follows a schema, and the dialect's text around it."""

    before: str
    schema: Mapping[str, Any]
    after: str


class CallGrammar:
    """`special` has the ids of the tokens that match no text. A value cannot contain a `reserved` string."""

    def __init__(
        self, write: Write, special: Mapping[str, int], reserved: Sequence[str], is_lenient: bool = False
    ) -> None:
        """A lenient grammar ignores the keywords of a schema that it cannot enforce."""
        self._write, self._special, self._reserved, self._is_lenient = write, special, reserved, is_lenient
        longest_first = sorted(special, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}

    def lark(
        self, tools: Sequence[Tool], several: bool, instead: str = "", answer: JsonAnswer | None = None
    ) -> str:
        """Return the grammar of one call, or of several.

        The turn may also be `answer`, or the text `instead`.
        """
        calls = [self._call(tool, []) for tool in tools]
        calls += [f"{self._call(tool, [Call(_NAME, {})])} calls" for tool in tools if several]
        starts = [f"{self._literal(self._head)} calls"] if tools else []
        starts += [self._literal(instead)] if instead else []
        if answer:
            starts.append(
                f"{self._literal(answer.before)} {self._json(answer.schema)} {self._literal(answer.after)}"
            )
        rules = [f"{name}{options}: {body}" for (body, options), name in self._rules.items()]
        rules += [f"calls: {' | '.join(calls)}"] if tools else []
        return "\n".join([f"start: {' | '.join(starts)}", *rules])

    @cached_property
    def _head(self) -> str:
        return self._write([Call(_NAME, {})]).partition(_NAME)[0]

    def _call(self, tool: Tool, later: list[Call]) -> str:
        """Describe the text from a tool's name to the end of the turn, or to the next call's name."""

        def render(arguments: dict[str, Any]) -> str:
            text = self._write([Call(tool.name, arguments), *later])
            return text.removeprefix(self._head).partition(_NAME)[0]

        options = [] if tool.required else [self._literal(render({}))]
        if tool.parameters or tool.schema.get("additionalProperties"):
            example = {next(iter(tool.parameters), "Zq7key"): _TEXT}
            options += self._as_object(tool, render(example), example) or self._by_parameter(tool, render)
        return self._rule(" | ".join(options))

    def _as_object(self, tool: Tool, text: str, example: dict[str, str]) -> list[str]:
        for separators in (", ", ": "), (",", ":"):
            before, found, after = text.partition(
                json.dumps(example, separators=separators, ensure_ascii=False)
            )
            if found:
                is_open = "patternProperties" in tool.schema or not tool.parameters
                schema = ({} if is_open else {"additionalProperties": False}) | tool.schema
                return [f"{self._literal(before)} {self._json(schema, *separators)} {self._literal(after)}"]
        return []

    def _by_parameter(self, tool: Tool, render: _Render) -> list[str]:
        """Describe each order of parameters that leaves out no required one, with the text between them."""
        slots = [
            slot for number, key in enumerate(tool.parameters) for slot in _slots(tool, key, number, render)
        ]
        examples = {slot.key: slot.example for slot in slots}
        whole = render(examples)
        keys = sorted(examples, key=lambda key: whole.find(str(examples[key])))  # Some templates sort them.
        rests: dict[tuple[str, bool], str] = {}

        def following(position: int, before: _Slot | None) -> Iterator[tuple[str, str]]:
            """Yield each text that may come after a value, and the rule that goes on from there."""
            given = {before.key: before.example} if before else {}

            def gap(text: str) -> str:
                return text.partition(str(before.example))[2] if before else text

            for key in keys[position:]:
                for slot in (slot for slot in slots if slot.key == key):
                    text = gap(render(given | {key: slot.example})).partition(str(slot.example))[0]
                    yield text, rests[key, slot.is_text]
                if key in tool.required:
                    return
            if before:
                yield gap(render(given)), ""

        for slot in sorted(slots, key=lambda slot: -keys.index(slot.key)):
            options = following(keys.index(slot.key) + 1, slot)
            rests[slot.key, slot.is_text] = self._rule(
                " | ".join(f"{self._value(tool, slot, gap)} {rest}" for gap, rest in options)
            )
        return [f"{self._literal(gap)} {rest}" for gap, rest in following(0, None)]

    def _value(self, tool: Tool, slot: _Slot, gap: str) -> str:
        """Describe a value and the text after it."""
        if not slot.is_text:
            definitions = {key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema}
            return f"{self._json({'anyOf': slot.kinds} | definitions)} {self._literal(gap)}"
        text = " | ".join(self._text(kind, slot.quote) for kind in slot.kinds)
        ends = (
            gap.index(marker) + len(marker)
            for marker in [slot.quote, *self._reserved]
            if marker and marker in gap
        )
        closing = gap[: min(ends, default=len(gap))]
        plain, *rest = self._special_pattern.split(closing, maxsplit=1)
        # A lexeme is greedy, so only one that includes its closing marker can tell where the text ends.
        lexeme = f"({text}) {json.dumps(plain)}" if plain else text
        value = self._rule(self._rule(lexeme, is_terminal=True), "" if rest else "[lazy]")
        return f"{value} {self._literal(gap.removeprefix(plain))}"

    def _text(self, kind: Schema, quote: str) -> str:
        if "enum" in kind and not quote:
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in kind["enum"])
        from llguidance import regex_to_lark

        patterns = [f"(?s:.){{{kind.get('minLength', 0)},{kind.get('maxLength', '')}}}"]
        patterns += [rf"[^{quote}\\\x00-\x1f]*"] if quote else []
        patterns += ["|".join(map(re.escape, kind["enum"]))] if "enum" in kind else []
        patterns += [_FORMATS[kind["format"]]] if kind.get("format") in _FORMATS else []
        if pattern := kind.get("pattern"):
            start, end = (
                "" if is_anchored else _ANY for is_anchored in (pattern[0] == "^", pattern[-1] == "$")
            )
            patterns.append(f"{start}(?:{pattern.removeprefix('^').removesuffix('$')}){end}")
        parts = [f"/{regex_to_lark(pattern)}/" for pattern in patterns]
        if reserved := " | ".join(json.dumps(marker, ensure_ascii=False) for marker in self._reserved):
            parts.append(f"~(/{_ANY}/ ({reserved}) /{_ANY}/)")
        return " & ".join(parts)

    def _json(self, schema: Mapping[str, Any], comma: str = ", ", colon: str = ": ") -> str:
        options = {"item_separator": comma, "key_separator": colon, "lenient": self._is_lenient}
        return self._rule(json_rule(schema, **options))

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part, ensure_ascii=False)
            for part in self._special_pattern.split(text)
            if part
        )

    def _rule(self, body: str, options: str = "", is_terminal: bool = False) -> str:
        """Return the name of the rule with this body, and add it if it is new."""
        return self._rules.setdefault((body, options), f"{'T' if is_terminal else 'r'}{len(self._rules)}")


def json_rule(schema: Mapping[str, Any], **options: Any) -> str:
    options |= {"whitespace_flexible": False, "coerce_one_of": True}
    return f"%json {json.dumps(_for_llguidance(dict(schema)) | {'x-guidance': options})}"


def _slots(tool: Tool, key: str, number: int, render: _Render) -> Iterator[_Slot]:
    text, integer, kinds = f"{_TEXT}{number}x", _NUMBER + number, tool.kinds(key)
    quoted = re.search(rf"""(["']){text}\1""", render({key: text}))
    quote, texts = (
        quoted[1] if quoted else "",
        [kind for kind in kinds if kind.get("type", "string") == "string"],
    )
    if texts and quote != '"':
        yield _Slot(key, texts, True, text, quote)
    if others := [kind for kind in kinds if quote or kind not in texts]:
        # A sole argument is written without its name, unless the example does not fit its type.
        is_named = json.dumps({key: integer}) in render({key: integer})
        yield _Slot(key, others, False, text if is_named else integer)


def _for_llguidance(schema: Any) -> Any:
    """Drop the formats that only describe a string, and add the keywords that the prompt leaves out."""
    if isinstance(schema, list):
        return list(map(_for_llguidance, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {
        key: value if key in ("enum", "const") else _for_llguidance(value) for key, value in schema.items()
    }
    if isinstance(kept.get("format"), str) and kept["format"] not in STRING_FORMATS:
        del kept["format"]
    return kept | (hidden if isinstance(hidden := kept.get(DESCRIBED), dict) else {})
