"""How soundings and indices read. No text gives a date or a station, as the year tells of the outcome."""

import math
import re

from .formats import Report
from .indices import Indices
from .sounding import KNOT, Sounding

KEYWORD = "FORECAST_SUMMARY:"
INSTRUCTIONS = f"""\
You are a severe-weather forecaster. Study the case with the tools, and reason briefly about what they show.
Your last line must state one probability, as a percentage, after {KEYWORD}"""
RUBRIC = {
    "reasoning": "0-5 The reasoning is sound meteorology, and agrees with the soundings and discussions.",
    "tool_use": "0-3 The forecaster fetched what the question needs, and cited no figure unseen.",
    "summary": f"0-2 A last line opens with {KEYWORD} and states one probability that follows from the rest.",
}
_LEVELS = 925, 850, 700, 600, 500, 400, 300, 250, 200
_INDICES = {  # label, decimals, unit
    "ship": ("SHIP", 1, ""),
    "cape": ("CAPE", 0, " J/kg"),
    "cin": ("CIN", 0, " J/kg"),
    "lcl": ("Cloud base", 0, " m above ground"),
    "lifted": ("Lifted index", 1, " C"),
    "mixing_ratio": ("Mixing ratio", 1, " g/kg"),
    "lapse_rate": ("700-500 hPa lapse rate", 1, " C/km"),
    "t500": ("500 hPa temperature", 0, " C"),
    "freezing_level": ("Freezing level", 0, " m above ground"),
    **{f"shear_{km}": (f"0-{km} km shear", 0, " m/s") for km in (1, 3, 6)},
    **{f"helicity_{km}": (f"0-{km} km helicity", 0, " m2/s2") for km in (1, 3)},
}


def of_indices(indices: Indices, separator: str = "\n") -> str:
    return separator.join(
        f"{_INDICES[key][0]}: {_figure(value, *_INDICES[key][1:])}" for key, value in indices.items()
    )


def indices_in(text: str) -> Indices:
    """The figures that `of_indices` wrote."""
    figures = dict(re.findall(r"^(.+): (-?[\d.]+)", text, re.MULTILINE))
    return {key: float(figures[label]) for key, (label, _, _) in _INDICES.items() if label in figures}


def of_sounding(report: Report) -> str:
    own = report.sounding
    lines = ["hPa, m above ground, temperature C, dew point C, wind"]
    for pressure in own.pressure[0], *(p for p in _LEVELS if own.pressure[0] > p >= own.pressure[-1]):
        height, *air = (own.at(pressure, column) for column in (own.height, own.temperature, own.dew_point))
        cells = (
            f"{pressure:.0f}",
            f"{height:.0f}",
            *(_figure(value, 1) for value in air),
            _wind(own, pressure),
        )
        lines.append(", ".join(cells))
    if report.given:
        lines.append("Given with it: " + ", ".join(f"{key} {value:g}" for key, value in report.given.items()))
    return "\n".join(lines)


def of_surface(own: Sounding) -> str:
    return (
        f"{own.pressure[0]:.0f} hPa, temperature {own.temperature[0]:.1f} C, "
        f"dew point {own.dew_point[0]:.1f} C, wind {_wind(own, own.pressure[0])}"
    )


def hour_of(report: Report) -> str:
    return f"{report.time:%H}Z" if report.time else ""


def _wind(own: Sounding, pressure: float) -> str:
    u, v = own.at(pressure, own.u), own.at(pressure, own.v)
    if math.isnan(u):
        return "missing"
    knots = round(math.hypot(u, v) / KNOT)
    return f"from {math.degrees(math.atan2(-u, -v)) % 360:.0f} at {knots} kt" if knots else "calm"


def _figure(value: float, decimals: int, unit: str = "") -> str:
    return "missing" if math.isnan(value) else f"{value:z.{decimals}f}{unit}"
