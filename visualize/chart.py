"""Draws a metric's curve in the terminal, using Braille characters as pixels."""

from itertools import pairwise

from rich.text import Text

from .colours import LINES
from .curves import Curve

# A Braille character is a grid of 4 x 2 dots. This is the bit for each dot, by row and column.
_DOT_BITS = (0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80)
_AXIS_WIDTH = 10  # in characters, including the labels of the y axis


def chart(curve: Curve, width: int, height: int) -> Text:
    """Draw the curve in `width` x `height` characters, including the title and the step axis."""
    columns, rows = max(width - _AXIS_WIDTH, 2), max(height - 2, 1)
    text = Text.assemble((curve.title, "bold"), no_wrap=True, overflow="crop")
    if not curve.points:
        return text + "\nNo training step has finished yet."
    text.append(f"  {curve.latest:.4g}")
    if curve.validation:
        text.append(f"   ● validation {curve.validation[-1][1]:.3g}, │ its 95% interval", LINES[1])
    values = [value for _, value in curve.points] + [
        value for point in curve.validation for value in point[1:]
    ]
    steps = [point[0] for point in (*curve.points, *curve.validation)]
    low, high, first, last = min(values), max(values), min(steps), max(steps)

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
    for step, mean, lower, upper in curve.validation:
        (x, y), top, bottom = to_pixel(step, mean), to_pixel(step, upper)[1], to_pixel(step, lower)[1]
        markers |= {(row, x // 2): "│" for row in range(top // 4, bottom // 4 + 1)} | {(y // 4, x // 2): "●"}

    digits = next(
        (n for n in (3, 4) if max(abs(low), abs(high)) < 1000 and f"{low:.{n}g}" != f"{high:.{n}g}"), 5
    )
    axis_values = {rows - 1: low, 0: high} if high > low else {to_pixel(first, low)[1] // 4: low}
    labels = {row: f"{value:.{digits}g}" for row, value in axis_values.items()}
    for row, cells in enumerate(dots):
        label = labels.get(row, "")
        text.append(f"\n{label:>{_AXIS_WIDTH - 1}}{'┤' if label else '│'}", "dim")
        for column, cell in enumerate(cells):
            if marker := markers.get((row, column)):
                text.append(marker, LINES[1])
            else:
                text.append(chr(0x2800 + cell) if cell else " ", "#2b8fd1" if cell else "")
    start = f"step {first:.0f}"
    return text.append(f"\n{' ' * _AXIS_WIDTH}{start}{f'{last:.0f}':>{max(columns - len(start), 0)}}", "dim")
