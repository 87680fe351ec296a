"""Writes the observations and the frames of a Gymnasium environment as text."""

import json
from typing import Any

from rich.color import ANSI_COLOR_NAMES, Color
from rich.style import Style
from rich.text import Text

_COLOUR_NAMES = {number: name for name, number in ANSI_COLOR_NAMES.items()}


def as_json(observation: Any) -> str:
    return json.dumps(_rounded(observation), ensure_ascii=False)


def _rounded(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    if isinstance(value, dict):
        return {key: _rounded(part) for key, part in value.items()}
    return round(value, 4) if isinstance(value, float) else value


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
