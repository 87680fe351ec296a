"""A vertical profile of the atmosphere, cleaned of what real ones are full of."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from text_env import TextEnvError

KNOT = 1852 / 3600  # m/s
Column = NDArray[np.float64]
_LOWEST_TOP = 400  # hPa; every index here needs the levels up to 6 km
_MISSING = (-9999, -999)


class Level(NamedTuple):
    """What is missing is NaN."""

    pressure: float  # hPa
    height: float  # m above sea level
    temperature: float  # °C
    dew_point: float  # °C
    direction: float  # degrees that the wind blows from
    speed: float  # knots

    @classmethod
    def checked(cls, place: str, *numbers: float) -> Self:
        """Flags become NaN. A value that no atmosphere has is refused, as it means other units or columns."""
        level = cls(*(math.nan if number in _MISSING else number for number in numbers))
        if 65_000 < level.height < 65_536:  # a height below sea level, once stored in 16 bits
            level = level._replace(height=level.height - 65_536)
        for name, value, (low, high, unit) in zip(cls._fields, level, _RANGES, strict=True):
            if value < low or value > high:
                what = name.replace("_", " ")
                raise TextEnvError(f"{place}: a {what} of {value:g} is not within {low} to {high} {unit}.")
        return level


_RANGES = [
    (0.1, 1100, "hPa"),
    (-1000, 60_000, "m"),
    (-120, 60, "°C"),
    (-150, 45, "°C"),
    (0, 360, "degrees"),
    (0, 400, "knots"),
]


@dataclass(frozen=True, eq=False)
class Sounding:
    """From the ground up, with pressure falling strictly. Gaps between reports are interpolated in log p."""

    pressure: Column
    height: Column
    """Metres above the ground."""
    temperature: Column
    dew_point: Column
    """NaN above the last report, as is the wind."""
    u: Column
    v: Column
    """The wind towards the east and the north, in m/s."""
    elevation: float

    @classmethod
    def of(cls, levels: Iterable[Level], place: str) -> Self:
        """The ground is the lowest level with a temperature. Of repeated pressures the first counts."""
        table = np.array([level for level in levels if not math.isnan(level.pressure)]).reshape(-1, 6)
        measured = table[~np.isnan(table[:, 2]), 0]
        if len(set(measured)) < 5 or measured.min() > _LOWEST_TOP:
            raise TextEnvError(f"{place} needs temperatures at 5 levels or more, up to {_LOWEST_TOP} hPa.")
        table = table[table[:, 0] <= measured.max()]
        pressure = np.unique(table[table[:, 0] >= measured.min(), 0])[::-1]
        angle, speed = np.radians(np.where(table[:, 5] == 0, 0, table[:, 4])), table[:, 5] * KNOT
        columns = *table[:, 1:4].T, -speed * np.sin(angle), -speed * np.cos(angle)
        height, temperature, dew_point, u, v = (_filled(pressure, table[:, 0], own) for own in columns)
        for name, column in ("height", height), ("dew point", dew_point):
            if np.isnan(column[0]):
                raise TextEnvError(f"{place} has no {name} at the ground, {pressure[0]:g} hPa.")
        # A height that is no greater than one below it is a slip in the report.
        keep = height > np.concatenate([[-np.inf], np.fmax.accumulate(height)[:-1]])
        kept = pressure, height - height[0], temperature, np.minimum(dew_point, temperature), u, v
        pressure, above, temperature, dew_point, u, v = (column[keep] for column in kept)
        if pressure[-1] > _LOWEST_TOP:
            raise TextEnvError(f"{place} needs heights that rise, up to {_LOWEST_TOP} hPa.")
        return cls(pressure, above, temperature, dew_point, u, v, float(height[0]))

    def at(self, pressure: float, column: Column) -> float:
        """NaN below the ground and above the top."""
        return float(_filled(np.array([pressure]), self.pressure, column)[0])


def _filled(wanted: Column, pressure: Column, values: Column) -> Column:
    known = ~np.isnan(values)
    levels, first = np.unique(pressure[known], return_index=True)
    if not len(levels):
        return np.full(len(wanted), np.nan)
    return np.interp(np.log(wanted), np.log(levels), values[known][first], np.nan, np.nan)
