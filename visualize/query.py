"""The filter language of `--filter`, the terminal browser and the report.

`GRAMMAR` is given to the report's `query.js`, which applies it in the same way. One table of cases in the
tests holds the two together.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from text_env import Entry, TextEnvError, printable
from text_env.records.episode import CallError, End

from .listing import Reader
from .tokens import SPOKEN_LABELS, Block

NOT_SEARCHED = "The folded lines of the prompts are not searched."
GRAMMAR: dict[str, Any] = {
    # The groups are: three kinds of quotes; a comparison and its number; a field, a gap and a value; a word.
    "term": r"""(?:"([^"]*)"|“([^”]*)”|'([^']*)'),?(?!\S)"""
    r"|reward\s*(<=|>=|<|>|==?|!=)\s*(\S*?),?(?!\S)|(end|error|tool):(\s*)(\S+)|(\S+)",
    "number": r"^[+-]?(?=\.?[0-9])[0-9]*(?:\.([0-9]*))?(?:e([+-]?[0-9]{1,3}))?$",
    "edges": r"""^["“']|["”']?,?$""",
    "gap": r"[\s↵]+",
    "values": {"end": get_args(End), "error": ("any", *get_args(CallError))},
    "spoken": SPOKEN_LABELS,
    "messages": {
        "number": "In the filter, reward{0} must be followed by a number, such as 0.5.",
        "value": "In the filter, {0}: must be followed by one of: {1}. Put other text in quotes.",
        "quote": "The filter has a quotation mark that is not closed.",
    },
}
_MESSAGES = GRAMMAR["messages"]
_GAP: re.Pattern[str] = re.compile(GRAMMAR["gap"])
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ADDED_WORDS = "ended unscored of e"  # A transcript may show these although its record lacks them.


@dataclass(frozen=True)
class Term:
    """It matches if its `field` does, or if the transcript has its `text`."""

    text: str = ""
    field: str = ""
    """`end`, `error`, `tool`, or the sign of a comparison with the reward."""
    value: str = ""

    def __str__(self) -> str:
        field = f"{self.field}:{self.value}" if self.field.isalpha() else f"reward{self.field}{self.value}"
        return " or ".join([field] * bool(self.field) + [f"“{self.text}”"] * bool(self.text))

    def matches_field(self, entry: Entry) -> bool:
        if not self.field.isalpha():
            return bool(self.field) and entry.score is not None and self._compares(entry.score)
        names = {
            "end": [entry.end],
            "error": [*entry.errors, *["any"] * bool(entry.errors)],
            "tool": [name.lower() for (name, _), _ in entry.calls],
        }[self.field]
        return any(
            name == self.value if self.field == "tool" else name.startswith(self.value) for name in names
        )

    def _compares(self, score: float) -> bool:
        """After `=`, a number with two or more decimals stands for all that round to it, as in a list."""
        number, (decimals, exponent) = float(self.value), re.findall(GRAMMAR["number"], self.value)[0]
        if self.field in _ORDERS:
            return bool(_ORDERS[self.field](score, number))
        tolerance = float(f"0.5000001e{int(exponent or 0) - len(decimals)}") if len(decimals) > 1 else 0
        return (abs(score - number) <= max(tolerance, 1e-9 * abs(number))) != (self.field == "!=")


class Filter:
    """Selects the episodes that match every term of a query."""

    def __init__(self, query: str) -> None:
        found = (_term(query, *groups) for groups in re.findall(GRAMMAR["term"], query.lower()))
        self.terms = [term for term in found if term.text or term.field]
        self.texts = [term.text for term in self.terms if term.text]
        # A line that lacks one of these runs of letters cannot match, so it need not be parsed.
        plain = (term.text for term in self.terms if not term.field and "\\" not in term.text)
        runs = (run for text in plain if text.isascii() for run in re.findall("[a-z]+", text))
        self._needed = [run.encode() for run in runs if run not in _ADDED_WORDS]

    def __str__(self) -> str:
        return printable(", ".join(map(str, self.terms)))

    @property
    def pattern(self) -> re.Pattern[str] | None:
        """Matches what a transcript should highlight."""
        texts = (GRAMMAR["gap"].join(map(re.escape, text.split(" "))) for text in self.texts)
        return (
            re.compile("|".join(sorted(texts, key=len, reverse=True)), re.IGNORECASE) if self.texts else None
        )

    def entries(self, reader: Reader, names: Iterable[str], folded: bool = True) -> Iterator[Entry]:
        """Yield the matches. Text that is only in the folded lines of a prompt is no match."""
        for entry in (entry for name in names for entry in reader.run.entries(name, self._may_match)):
            wanted = [term.text for term in self.terms if not term.matches_field(entry)]
            if all(wanted):
                shown = _searched(reader.blocks(entry, with_tokens=False), folded) if wanted else ""
                if all(text in shown for text in wanted):
                    yield entry

    def _may_match(self, line: bytes) -> bool:
        return not self._needed or all(map(line.lower().__contains__, self._needed))


def _term(query: str, *groups: str) -> Term:
    *quoted, sign, number, field, gap, value, word = groups
    if sign:
        if not re.match(GRAMMAR["number"], number):
            raise TextEnvError(_MESSAGES["number"].format(sign))
        return Term("", sign, number)
    name = re.sub(GRAMMAR["edges"], "", value) or value
    if gap:  # Both `tool: search` and a part of `Tool error: no such file` have this form.
        return Term(f"{field}: {value}", field, name)
    if field:
        if not any(known.startswith(name) for known in GRAMMAR["values"].get(field, [name])):
            raise TextEnvError(_MESSAGES["value"].format(field, ", ".join(GRAMMAR["values"][field])))
        return Term("", field, name)
    if word.startswith("“") or (word.startswith('"') and query.count('"') % 2):
        raise TextEnvError(_MESSAGES["quote"])
    return Term(_GAP.sub(" ", word or "".join(quoted)).strip())


def _searched(blocks: Iterable[Block], folded: bool) -> str:
    """Return all that a transcript shows. A match may go on from one segment into the next."""
    texts = (
        (b.text if folded else b.shared + b.text) if b.label in SPOKEN_LABELS else f" {b.text} "
        for b in blocks
    )
    return _GAP.sub(" ", "".join(texts)).lower()
