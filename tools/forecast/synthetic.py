"""Invented soundings of a warm-season storm day, with outcomes drawn from their indices."""

import math
import random
from collections.abc import Iterator

from .cache import computed
from .cases import Case
from .formats import Report
from .indices import hail_indices
from .sounding import KNOT, Level, Sounding

_HEIGHTS = [0, 250, 500, 750, 1000, 1500, 2000, 2500, *range(3000, 17_000, 1000)]  # m above the ground
_G_OVER_R = 9.80665 / 287.05  # K/m


def chance(ship: float) -> float:
    """Of large hail: even at a SHIP of 1, and four in five at 2."""
    return ship**2 / (1 + ship**2)


def invent(number: int) -> Case:
    draw, name = random.Random(number), f"synthetic-{number}"
    sounding = Sounding.of(_levels(draw), name)
    outcome = draw.random() < chance(computed(hail_indices, sounding)["ship"])
    return Case(name, name, [Report(sounding)], outcome)


def _levels(draw: random.Random) -> Iterator[Level]:
    """A mixed layer, a cap, a steep layer aloft and an isothermal stratosphere, in hydrostatic balance."""
    elevation, temperature = draw.uniform(0, 900), draw.uniform(23, 33)
    pressure, dew_point = 1010 * math.exp(-elevation / 8600), min(temperature - draw.uniform(5, 12), 23)
    cap, aloft, tropopause = draw.uniform(1, 5), draw.uniform(6, 8.2), draw.uniform(10_500, 13_000)
    dryness, shear, turning = draw.uniform(8, 22), draw.uniform(4, 32), draw.uniform(2, 10)
    for below, height in zip([0, *_HEIGHTS], _HEIGHTS, strict=False):
        lapse = 8.8 if height <= 1000 else cap if height <= 1500 else aloft if height <= tropopause else 0
        cooling = lapse * (height - below) / 1000
        pressure *= math.exp(-_G_OVER_R * (height - below) / (273.15 + temperature - cooling / 2))
        temperature -= cooling
        moisture = (
            min(dew_point - 1.8 * height / 1000, temperature) if height <= 1000 else temperature - dryness
        )
        u, v = shear * min(height / 6000, 1.5) ** 0.8 - 2, 4 + turning * min(height / 1000, 1)
        direction = math.degrees(math.atan2(-u, -v)) % 360
        yield Level(pressure, elevation + height, temperature, moisture, direction, math.hypot(u, v) / KNOT)
