"""Plots the curves of one or more runs as a PNG or SVG image."""

import io
import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from text_env import Run, TextEnvError

from .colours import LINES
from .curves import Curve, main_keys, mean_curve
from .seeds import seed_groups

_DASHES = ["-", "--", "-.", ":"]


def plot(runs: Sequence[Run], suffix: str, keys: Sequence[str] = ()) -> bytes:
    """Return an image with one panel for each metric in `keys`, or for the main metrics by default.

    `suffix` is the file extension, which selects the format.
    """
    if (image_format := suffix.lower().lstrip(".")) not in ("png", "svg"):
        raise TextEnvError("--plot writes PNG or SVG only. Use a file name that ends in .png or .svg.")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise TextEnvError("--plot needs matplotlib. Install it with: pip install matplotlib") from None
    groups = seed_groups(runs)
    metrics = [[run.metrics for run in group.runs] for group in groups]
    if not (keys := keys or main_keys([lines for group in metrics for lines in group])):
        raise TextEnvError("No training step has finished yet, so there is no curve to plot.")
    columns = min(len(keys), 3)
    rows = math.ceil(len(keys) / columns)
    image = io.BytesIO()
    # A run's name may contain dollar signs, which matplotlib would otherwise parse as maths.
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure((max(4 * columns, 7), 3 * rows), dpi=130, layout="constrained")
        legend: dict[str, Any] = {}
        for position, key in enumerate(keys, 1):
            axes = figure.add_subplot(rows, columns, position)
            for group, runs_lines, colour, dash in zip(groups, metrics, cycle(LINES), cycle(_DASHES)):
                dots = LINES[1] if len(groups) == 1 else colour
                label = "".join([group.label, *(f"; {note}" for note in group.early_ends)])
                legend |= _draw(axes, mean_curve(runs_lines, key), label, dash, colour, dots)
            if axes.dataLim.y0 == axes.dataLim.y1 == 0:  # Otherwise a count of 0 gets negative ticks.
                axes.set_ylim(-0.03, 1)
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(alpha=0.25)
        if len(legend) > 1 or len(runs) > 1:
            key_box = figure.legend(
                legend.values(), legend, loc="outside lower left", fontsize=9, frameon=False
            )
            figure.set_figheight(figure.get_figheight() + key_box.get_window_extent().height / figure.dpi)
        figure.savefig(image, format=image_format, metadata={"Date": None} if image_format == "svg" else None)
    return image.getvalue()


def _draw(axes: Any, series: Curve, label: str, dash: str, colour: str, dots: str) -> dict[str, Any]:
    """Draw one curve, and return its entries for the legend."""
    axes.set_title(series.title, loc="left", fontsize=11)
    steps, values = [step for step, _ in series.points], [value for _, value in series.points]
    (line,) = axes.plot(
        steps, values, dash, color=colour, linewidth=1.2, marker="." if len(steps) < 30 else None
    )
    if series.band:
        axes.fill_between(*zip(*series.band, strict=True), color=colour, alpha=0.15, linewidth=0)
    legend = {f"{label}: mean, and range of the seeds" if series.band else label: line} if steps else {}
    if series.validation:
        steps, mean, low, high = map(list, zip(*series.validation, strict=True))
        if series.band:
            axes.vlines(steps, low, high, color=dots, linewidth=1)
        else:
            axes.fill_between(steps, low, high, color=dots, alpha=0.2, linewidth=0)
        spread = "range of the seeds" if series.band else "95% interval"
        legend[f"{label}: validation, {spread}"] = axes.plot(
            steps, mean, "D", color=dots, markerfacecolor="white"
        )[0]
    return legend
