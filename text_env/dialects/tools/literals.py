"""Reads the values of calls that are written like code: `add(a=1, b="x")` or `add{a:1,b:<q>x<q>}`."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from .arguments import Unreadable

_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_QUOTED = re.compile(r"""("{3}|'{3})(?:[^\\]|\\.)*?\1|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_WORD = re.compile(r"""[^\s,:=(){}\[\]"']+""")
_SPACE = re.compile(r"\s*")
_MAX_DEPTH = 100


class LiteralReader:
    """Reads a text from left to right. It accepts the spellings of both JSON and Python.

    We do not parse a whole call with `ast`, because a tool or a parameter may be named `get-time` or `from`.
    """

    def __init__(self, text: str, quote: str = "") -> None:
        """`quote` is a marker that stands on both sides of a string, which then has no escape sequences."""
        self.position = 0
        self._text, self._quote = text, quote

    @property
    def is_at_end(self) -> bool:
        self._match(_SPACE)
        return self.position == len(self._text)

    def skip(self, mark: str) -> bool:
        """Move past `mark` if it comes next, and return whether it did."""
        self._match(_SPACE)
        if found := self._text.startswith(mark, self.position):
            self.position += len(mark)
        return found

    def name(self, opening: str) -> str:
        """Read a tool's name, and the bracket that opens its arguments."""
        end = self._text.find(opening, self.position)
        if end < 0 or not (name := self._text[self.position : end].strip()):
            raise Unreadable("it names no tool")
        self.position = end + len(opening)
        return name

    def pairs(self, separator: str, closing: str, depth: int = 0) -> dict[str, Any]:
        """Read named values, up to and including the closing bracket."""
        values: dict[str, Any] = {}
        while not self._closes(closing, is_first=not values):
            key = self._string()
            if (key := self._match(_WORD) if key is None else key) is None or not self.skip(separator):
                raise Unreadable("each of its values must have a name")
            if key in values:
                raise Unreadable("it sets a parameter twice")
            values[key] = self.value(depth + 1)
        return values

    def value(self, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise Unreadable("its values are nested too deeply")
        if (text := self._string()) is not None:
            return text
        if self.skip("{"):
            return self.pairs(":", "}", depth)
        if closing := "]" if self.skip("[") else ")" if self.skip("(") else "":
            items: list[Any] = []
            while not self._closes(closing, is_first=not items):
                items.append(self.value(depth + 1))
            is_bracketed = closing == ")" and len(items) == 1 and not self._ends_with_comma()
            return items[0] if is_bracketed else items
        if (word := self._match(_WORD) or "") in _CONSTANTS:
            return _CONSTANTS[word]
        with suppress(ValueError):
            return json.loads(word, parse_constant=str)
        with suppress(ValueError):  # Python also has the spellings `.5`, `+1` and `1_000`.
            return float(word) if "." in word else int(word, 0)
        raise Unreadable("one of its values is not a literal")

    def _ends_with_comma(self) -> bool:
        return self._text[: self.position - 1].rstrip().endswith(",")

    def _closes(self, closing: str, is_first: bool) -> bool:
        has_comma = is_first or self.skip(",")
        if self.skip(closing):
            return True
        if not has_comma or self.is_at_end:
            raise Unreadable(f"a comma or {closing} is missing")
        return False

    def _string(self) -> str | None:
        if self._quote and self.skip(self._quote):
            if (end := self._text.find(self._quote, self.position)) < 0:
                raise Unreadable("one of its strings is not closed")
            text, self.position = self._text[self.position : end], end + len(self._quote)
            return text
        self._match(_SPACE)
        if (quoted := self._match(_QUOTED)) is None:
            return None
        with suppress(ValueError):
            return str(json.loads(quoted, strict=False))
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of an escape such as \d.
                is_triple = quoted[:3] == 3 * quoted[0]
                return str(ast.literal_eval(quoted if is_triple else quoted.replace("\n", "\\n")))
        except (ValueError, SyntaxError):
            raise Unreadable("one of its strings has an invalid escape") from None

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        if (match := pattern.match(self._text, self.position)) is None:
            return None
        self.position = match.end()
        return match[0]
