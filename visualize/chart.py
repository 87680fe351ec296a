"""Draws a metric's curve in the terminal, using Braille characters as pixels."""

from itertools import pairwise

from rich.text import Text

from text_env.formatting import format_number

from .colours import LINES
from .curves import Curve

# A Braille character is a grid of 4 x 2 dots. This is the bit for each dot, by row and column.
_DOT_BITS = (0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80)
_MIN_AXIS_WIDTH = 10  # in characters, including the labels of the y axis


def chart(
    curve: Curve, width: int, height: int, step: float | None = None, exact: Curve | None = None
) -> Text:
    """Draw the curve in `width` x `height` characters.

    The title gives its value at `step`, or at the last. It reads `exact`, if `curve` is averaged.
    """
    text = Text.assemble((curve.title, "bold"), no_wrap=True, overflow="crop")
    if not curve.points:
        return text + "\nNo training step has finished yet."
    text += _readout(exact or curve, step)
    (low, high), (low_label, high_label) = curve.extent, _labels(curve)
    axis_width, first, last = _axis_width(curve), curve.steps[0], curve.steps[-1]
    columns, rows = max(width - axis_width, 2), max(height - 2, 1)

    def to_pixel(step: float, value: float) -> tuple[int, int]:
        x_fraction = (step - first) / (last - first or 1)
        y_fraction = (high - value) / (high - low) if high > low else 0.5
        return round(x_fraction * (2 * columns - 1)), round(y_fraction * (4 * rows - 1))

    dots = [[0] * columns for _ in range(rows)]
    vertices = [to_pixel(*point) for point in curve.points]
    for (x, y), (to_x, to_y) in pairwise([vertices[0], *vertices]):
        for i in range(count := max(abs(to_x - x), abs(to_y - y)) + 1):
            dot_x, dot_y = (round(a + (b - a) * i / max(count - 1, 1)) for a, b in ((x, to_x), (y, to_y)))
            dots[dot_y // 4][dot_x // 2] |= _DOT_BITS[dot_y % 4][dot_x % 2]
    markers: dict[tuple[int, int], str] = {}
    for at, mean, lower, upper in curve.validation:
        (x, y), top, bottom = to_pixel(at, mean), to_pixel(at, upper)[1], to_pixel(at, lower)[1]
        markers |= {(row, x // 2): "│" for row in range(top // 4, bottom // 4 + 1)} | {(y // 4, x // 2): "●"}

    labels = {rows - 1: low_label, 0: high_label} if high > low else {to_pixel(first, low)[1] // 4: low_label}
    cursor = None if step is None else to_pixel(curve.nearest(step), low)[0] // 2
    for row, cells in enumerate(dots):
        label = labels.get(row, "")
        text.append(f"\n{label:>{axis_width - 1}}{'┤' if label else '│'}", "dim")
        for column, cell in enumerate(cells):
            if marker := markers.get((row, column)):
                text.append(marker, LINES[1])
            elif column == cursor and not cell:
                text.append("┊", "dim")
            else:
                text.append(chr(0x2800 + cell) if cell else " ", "#2b8fd1" if cell else "")
    start = f"step {first:.0f}"
    return text.append(f"\n{' ' * axis_width}{start}{f'{last:.0f}':>{max(columns - len(start), 0)}}", "dim")


def step_at(curve: Curve, width: int, column: int) -> float:
    """Return the step that a chart of this width draws in a column."""
    left, first, last = _axis_width(curve), curve.steps[0], curve.steps[-1]
    return curve.nearest(first + (last - first) * (column - left) / max(width - left - 1, 1))


def _readout(curve: Curve, step: float | None) -> Text:
    if step is None:
        text, validation = Text(f"  {format_number(curve.latest or 0)}"), curve.validation[-1:]
    else:
        step, values = curve.nearest(step), dict(curve.points)
        text = Text(f"  {format_number(values[step]) if step in values else ''} at step {step:,.0f}")
        validation = [point for point in curve.validation if point[0] == step]
    for _, mean, low, high in validation:
        spread = f"{format_number(low)} to {format_number(high)}"
        text.append(f"   ● validation {format_number(mean)}, │ 95% interval {spread}", LINES[1])
    return text


def _labels(curve: Curve) -> list[str]:
    """Return the labels of the lowest and the highest value, with enough digits to tell them apart."""
    labels = list(map(format_number, curve.extent))
    return (
        labels
        if labels[0] != labels[1] or len(set(curve.extent)) == 1
        else [f"{v:.8g}" for v in curve.extent]
    )


def _axis_width(curve: Curve) -> int:
    return max(_MIN_AXIS_WIDTH, *(len(label) + 1 for label in _labels(curve)))
