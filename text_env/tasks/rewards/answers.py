"""The built-in rewards. Each gives 1 if the model's final answer is correct, and else 0."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ...records.episode import Episode
from ..data.cells import BadCell, as_text, is_blank, plain
from .equivalence import is_equivalent, require_math_verify
from .numerals import AMBIGUOUS_COMMA, BOX, after_hashes, final_answer, last_boxed, parse_number

KEYWORD = "Result="
_RELATIVE_TOLERANCE = Decimal("1e-12")  # This allows for floating-point rounding errors.
_ALIAS_KEYS = "value", "text", "aliases"  # TriviaQA has the first and the last, and SQuAD has `text`.
_SERIALISED = re.compile(r"""\[|\{\s*["']\w+["']\s*:""")


@dataclass(frozen=True)
class BuiltinReward:
    expects: Callable[[Mapping[str, Any]], Any]
    """Returns a sequence that starts with a row's correct answer. It raises `BadCell` for an unusable one."""
    matches: Callable[[Any, str], bool]
    """Takes what `expects` returned, and the model's final answer."""
    keyword: str = KEYWORD

    def __call__(self, episode: Episode, row: Mapping[str, Any]) -> float:
        prediction = self._prediction(episode.answer or "")
        return float(prediction is not None and self.matches(self.expects(row), prediction))

    @property
    def reads_numbers(self) -> bool:
        return self.expects is _expected_number

    def example(self, row: Mapping[str, Any]) -> str:
        """Return an answer that earns the reward."""
        return f"{self.keyword}{self.expects(row)[0]}{'}' * (self.keyword == BOX)}"

    def reference_in(self, reply: str) -> str:
        """Return the answer in a chat log's last reply, which may be written as the model should write it."""
        return self._prediction(reply) or reply

    def _prediction(self, answer: str) -> str | None:
        if self.keyword == BOX:
            return last_boxed(answer)
        *before, prediction = re.split(re.escape(self.keyword), answer, flags=re.IGNORECASE)
        return prediction.strip() if before else None


def _single_answer(row: Mapping[str, Any]) -> Any:
    if isinstance(answer := plain(row["answer"]), list | dict):
        raise BadCell('is not a single value. To accept any of several, pass reward="aliases"')
    return answer


def _expected_texts(row: Mapping[str, Any]) -> list[str]:
    if isinstance(answer := _single_answer(row), float | bool):
        raise BadCell('can be spelt in several ways. Write it as text, or pass reward="numeric"')
    text = as_text(answer).strip()
    return [*_marked_spellings(text), text]


def _marked_spellings(text: str) -> list[str]:
    """Return the final answer of a worked solution, with and without any thousands commas."""
    if (marked := after_hashes(text)) is None:
        return []
    return [marked] if parse_number(marked) is None else [marked, marked.replace(",", "")]


def _expected_aliases(row: Mapping[str, Any]) -> list[str]:
    """Return the accepted answers. The row holds a list, a dict, the JSON of either, or text with `|`."""
    if isinstance(answer := plain(row["answer"]), str | bytes):
        if _SERIALISED.match(text := as_text(answer)):
            try:
                answer = json.loads(text, parse_int=str, parse_float=str)
            except (ValueError, RecursionError):
                raise BadCell(f"starts with {text[0]} but is not JSON. Put | between the aliases") from None
        else:
            answer = _marked_spellings(text) or text.split("|")
    if not (aliases := list(filter(None, map(_normalise, _aliases_in(answer))))):
        raise BadCell("lists no alias")
    return aliases


def _aliases_in(answer: Any, in_list: bool = False) -> list[str]:
    if isinstance(answer, dict):
        if answer.keys().isdisjoint(_ALIAS_KEYS):
            raise BadCell(f"has none of the keys {', '.join(_ALIAS_KEYS)}. Write it as a list of aliases")
        return [alias for key in _ALIAS_KEYS for alias in _aliases_in(answer.get(key))]
    if isinstance(answer, list):
        if in_list:  # Some data sets list the aliases of each of several answers, and require them all.
            raise BadCell("is a list of lists. Write it as one list of aliases")
        return [alias for item in answer for alias in _aliases_in(item, in_list=True)]
    if isinstance(answer, float) and answer.is_integer():  # pandas makes floats of a column with gaps.
        return [str(int(answer)), str(answer)]
    return [] if answer is None else [as_text(answer)]


def _normalise(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _is_alias(aliases: list[str], prediction: str) -> bool:
    return _normalise(prediction) in aliases


def _expected_number(row: Mapping[str, Any]) -> tuple[Decimal, Decimal]:
    """Return the expected number and its absolute tolerance."""
    if (number := _parse_data_number(final_answer(as_text(_single_answer(row))))) is None:
        raise BadCell("is not a number")
    tolerance = _tolerance(plain(row.get("tolerance")), number)
    return number, max(tolerance, abs(number) * _RELATIVE_TOLERANCE * (number != number.to_integral()))


def _tolerance(cell: Any, number: Decimal) -> Decimal:
    if not cell or is_blank(cell):
        return Decimal(0)
    text = as_text(cell).strip()
    if AMBIGUOUS_COMMA.fullmatch(text) or (tolerance := _parse_data_number(text)) is None:
        raise BadCell(f"has a tolerance of {text!r:.40}. Write a number without a comma, such as 0.01 or 5%")
    return tolerance * abs(number) / 100 if text.endswith("%") else tolerance


def _parse_data_number(text: str) -> Decimal | None:
    """Parse a number from the data. Unlike the model's answer, it may have a decimal comma."""
    number = parse_number(text)
    return parse_number(text.replace(",", ".", 1)) if number is None else number


def _is_within_tolerance(expected: tuple[Decimal, Decimal], prediction: str) -> bool:
    number = parse_number(prediction.removesuffix(".")) if len(prediction) < 1000 else None
    return number is not None and abs(number - expected[0]) <= expected[1]


def _expected_expression(row: Mapping[str, Any]) -> list[str]:
    require_math_verify()
    if isinstance(answer := _single_answer(row), float):
        return [f"{Decimal(str(answer)):f}"]  # In LaTeX, the e of 1e-07 would be Euler's number.
    return [final_answer(as_text(answer))]


def _is_same_expression(expected: list[str], prediction: str) -> bool:
    return is_equivalent(expected[0], last_boxed(prediction) or prediction)


BUILTIN_REWARDS = {
    "exact": BuiltinReward(_expected_texts, operator.contains),
    "numeric": BuiltinReward(_expected_number, _is_within_tolerance),
    "aliases": BuiltinReward(_expected_aliases, _is_alias),
    "math": BuiltinReward(_expected_expression, _is_same_expression, BOX),
}
