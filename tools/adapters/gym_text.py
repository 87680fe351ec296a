"""Writes the observations and the frames of a Gymnasium environment as texts and pictures."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.color import ANSI_COLOR_NAMES, Color
from rich.style import Style
from rich.text import Text

from text_env.tasks.pictures import is_picture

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


def default_parts(observation: Any) -> Any:
    """Return the pixels of an observation as pictures, and the rest of it as JSON."""
    if not isinstance(observation, Mapping):
        return _frames(observation) or as_json(observation)
    frames = {name: found for name, value in observation.items() if (found := _frames(value))}
    rest = {name: value for name, value in observation.items() if name not in frames}
    named = [part for name, found in frames.items() for part in (f"{name}:", *found)]
    return ([as_json(rest), *named] if rest else named) if named else as_json(rest)


def parts_in(described: Any) -> list[Any]:
    """Return the result of `describe` as texts and pictures. Anything that has no picture is one text."""
    parts = list(described) if isinstance(described, list | tuple) else [described]
    return parts if any(map(is_picture, parts)) else [str(described)]


def rendered(env: Any) -> list[Any]:
    if env.render_mode == "rgb_array":
        return [np.asarray(env.render(), np.uint8)]
    return list(filter(None, [plain_frame(env.render() or "")])) if env.render_mode == "ansi" else []


def as_result(parts: list[Any]) -> Any:
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _frames(value: Any) -> list[Any]:
    """Pixels may be grey, have their channels first, or be a stack of the last few frames."""
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim < 2:
        return []
    if value.ndim == 2 or (value.ndim == 3 and value.shape[0] == 3 and value.shape[2] > 4):
        value = value[..., None] if value.ndim == 2 else value.transpose(1, 2, 0)
    if value.ndim == 3 and value.shape[2] <= 4:
        return [value] if is_picture(value) else []
    return [frame for part in value for frame in _frames(part)]
