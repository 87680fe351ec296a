"""Writes the observations and the frames of a Gymnasium environment as text."""

import json
from typing import Any

from rich.color import ANSI_COLOR_NAMES, Color
from rich.style import Style
from rich.text import Text

_COLOUR_NAMES = {number: name for name, number in ANSI_COLOR_NAMES.items()}


def as_json(observation: Any) -> str:
    unrounded = json.dumps(observation, default=lambda array: array.tolist())
    return json.dumps(
        json.loads(unrounded, parse_float=lambda text: round(float(text), 4)), ensure_ascii=False
    )


def plain_frame(frame: str) -> str:
    """Return a frame without its ANSI codes, and a line for each coloured place, counted from 1."""
    lines = [Text.from_ansi(line) for line in frame.strip("\n").splitlines()]
    marks = [
        f"{_style_name(span.style)}: {line.plain[span.start : span.end]!r} "
        f"at line {row}, character {span.start + 1}"
        for row, line in enumerate(lines, 1)
        for span in line.spans
        if isinstance(span.style, Style)
    ]
    return "\n".join([*(line.plain for line in lines), *marks]).rstrip()


def _style_name(style: Style) -> str:
    words = [_colour_name(style.color)] if style.color else []
    words += [f"{_colour_name(style.bgcolor)} background"] if style.bgcolor else []
    return " on ".join(words) or str(style)


def _colour_name(colour: Color) -> str:
    return _COLOUR_NAMES.get(colour.number or 0, colour.name) if colour.number is not None else colour.name
