"""Reads numbers as people write them, and finds the final answer of a worked solution."""

import re
from collections.abc import Iterable
from decimal import Decimal

from ...errors import TextEnvError

BOX = "\\boxed{"
AMBIGUOUS_COMMA = re.compile(r"\D{0,2}[1-9]\d{0,2},\d{3}\D{0,2}")
_NUMBER = re.compile(r"([-+]?)[$€£]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})? ?[%$€£]?", re.IGNORECASE | re.ASCII)
_WITH_THOUSANDS_SEPARATORS = re.compile(r"\D{0,2}[1-9]\d{0,2}(?:[,\s]\d{3})+(?:\.\d*)?\D{0,2}")
_THOUSANDS_COMMA = re.compile(r"\D{0,2}[1-9]\d{0,2},\d{3}(?:(?:,\d{3})+(?:\.\d+)?|\.\d+)\D{0,2}")
_DECIMAL_COMMA = re.compile(r"\D{0,2}(?:\d+,(?:\d\d?|\d{4,})|(?:0|\d{4,}),\d{3})\D{0,2}")
_AMBIGUOUS_POINT = re.compile(r"\D?[1-9]\d{0,2}\.\d{3}\D?")
_BOX_OR_BRACE = re.compile(r"\\boxed\s*\{|\\.|[{}]")


def parse_number(text: str) -> Decimal | None:
    """Return the number that is the whole of `text`. Commas and spaces may separate its thousands."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _WITH_THOUSANDS_SEPARATORS.fullmatch(text):
        text = re.sub(r"[,\s]", "", text)
    match = _NUMBER.fullmatch(text)
    return Decimal("".join(match.groups(""))) if match else None


def after_hashes(solution: str) -> str | None:
    """Return the final answer of a solution that ends as in GSM8K, with `#### 72`."""
    _, marker, answer = solution.rpartition("####")
    return answer.strip() if marker and len(answer.strip().splitlines()) == 1 else None


def last_boxed(text: str) -> str | None:
    r"""Return the content of the last `\boxed{}`, or None if there is none or it is not closed."""
    content, start, depth = None, 0, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0].startswith("\\boxed"):
            content, start, depth = None, token.end(), 1
        elif depth and token[0] in "{}":
            depth += 1 if token[0] == "{" else -1
            content = None if depth else text[start : token.start()].strip()
    return content


def final_answer(solution: str) -> str:
    """Return the marked answer of a worked solution, or the whole text if it marks none."""
    text = after_hashes(solution) or solution
    return (BOX[:-1] in text and last_boxed(text)) or text.strip()


def check_separators(answers: Iterable[tuple[str, str]]) -> None:
    """Refuse an answer such as 1,234 or 1.234 unless the answers together show what its separator means.

    Args:
        answers: The place and the text of each answer.
    """
    first: dict[re.Pattern[str], tuple[str, str]] = {}
    has_marker = False
    for place, text in answers:
        if "," not in text and "." not in text:
            continue
        has_marker = has_marker or bool(after_hashes(text))  # GSM8K's commas always separate thousands.
        number = final_answer(text)
        for pattern in AMBIGUOUS_COMMA, _AMBIGUOUS_POINT, _THOUSANDS_COMMA, _DECIMAL_COMMA:
            if pattern.fullmatch(number):
                first.setdefault(pattern, (place, number))
    if AMBIGUOUS_COMMA in first and (
        _DECIMAL_COMMA in first or not (has_marker or _THOUSANDS_COMMA in first)
    ):
        place, number = first[AMBIGUOUS_COMMA]
        raise TextEnvError(
            f"{place}: the answer {number!r} has a comma that may mark thousands or decimals. "
            "Write it without a comma."
        )
    if _AMBIGUOUS_POINT in first and _DECIMAL_COMMA in first:
        place, number = first[_AMBIGUOUS_POINT]
        raise TextEnvError(
            f"{place}: the answer {number} is ambiguous, because the answer {first[_DECIMAL_COMMA][1]} has a "
            "decimal comma, so a point may mark thousands. Write all answers with a decimal point and no "
            "thousands separators."
        )
