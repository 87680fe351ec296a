"""Soundings from text: the Storm Prediction Center's, the University of Wyoming's, and JSON Lines."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from text_env import TextEnvError

from .sounding import KNOT, Level, Sounding

_BLANKS = {"", "nan", "m", "na", "n/a", "null", "none"}
_SPC_TIME = re.compile(r"\b(?:\d\d)?\d{6}/\d{4}\b")
_WYOMING_TIME = re.compile(r"\bat (\d\d)(?:Z| UTC) (\d\d?) ([A-Z][a-z]{2}) (\d{4})")
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_WYOMING_COLUMNS = "PRES", "HGHT", "TEMP", "DWPT", "DRCT"
_WYOMING_ROW = re.compile(r"\s*-?\d+\.\d")
_NOT_INDICES = re.compile(r"tm|id|lat|lon|elv|st[ai]?n.*|wmo.*|.*(date|time|year|hail).*", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    sounding: Sounding
    time: datetime | None = None
    """UTC."""
    given: Mapping[str, float] = field(default_factory=dict)
    """Ready-made indices, under the file's own keys."""


def read_listing(text: str, name: str) -> list[Report]:
    """Every SPC or Wyoming table in a text, whatever stands around them."""
    reports: list[Report] = []
    time, titled = None, False
    lines = enumerate(text.split("\n"), 1)
    table: _Wyoming | None = None
    for number, line in lines:
        place = f"{name}, line {number}"
        if table and table.takes(line, place):
            continue
        if table:
            reports.append(Report(Sounding.of(table.levels, table.place), time))
            table = time = None
        if line.strip(", \t\r").upper() == "%RAW%":
            reports.append(Report(Sounding.of(_spc_levels(lines, name, place), place), time))
            time = None
        elif line.upper().split()[:2] == ["PRES", "HGHT"]:
            table = _Wyoming(line, place)
        elif reports and not time and _WYOMING_ROW.match(line) and len(line.split()) > 5:
            raise TextEnvError(f"{place} looks like a level, but stands after the end of its table.")
        elif line.strip(", \t\r").upper() == "%TITLE%":
            time, titled = None, True
        elif "Observation time" in line and reports:  # Wyoming's footer
            reports[-1] = replace(reports[-1], time=reports[-1].time or _time_in(line, place))
        elif found := _time_in(line, place):
            time = time if titled and time else found
    if table:
        reports.append(Report(Sounding.of(table.levels, table.place), time))
    return reports


def read_json_lines(text: str, name: str) -> Iterator[Report]:
    """A line is one valid time. Its heights are above the ground, and its winds in knots."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{name}, line {number}"
            try:
                yield _json_report(json.loads(line), place)
            except json.JSONDecodeError as error:
                raise TextEnvError(f"{place} is not one JSON object: {error.msg}.") from None
            except (KeyError, TypeError, AttributeError, RecursionError):
                raise TextEnvError(
                    f"{place} must be an object with `tm`, and `kl`, a list of levels."
                ) from None


def _json_report(record: Any, place: str) -> Report:
    if (time := _time_in(str(record["tm"]), place)) is None:
        raise TextEnvError(f"{place}: `tm` must be YYMMDD/HHMM, but is {record['tm']!r:.40}.")
    elevation = _number(record.get("elv") or 0, place)
    levels, ground = [], math.inf
    for own in record["kl"]:
        at_ground = str(own.get("lvl")).lower() == "sfc"
        pressure = own.get("p") or (None if at_ground else own.get("lvl"))
        height = own.get("h") or 0 if at_ground else own.get("h")
        cells = pressure, height, *map(own.get, ("t", "td", "wd", "ws"))
        level = Level.checked(place, *(_number(cell, place) for cell in cells))
        ground = level.pressure if at_ground else ground
        levels.append(level._replace(height=level.height + elevation))
    given = {
        key: value
        for key, value in record.items()
        if not _NOT_INDICES.fullmatch(key) and type(value) in (int, float) and value > -999
    }
    # Models extend their pressure levels below the ground.
    return Report(Sounding.of((own for own in levels if not own.pressure > ground), place), time, given)


def _spc_levels(lines: Iterator[tuple[int, str]], name: str, start: str) -> Iterator[Level]:
    for number, line in lines:
        if (bare := line.strip(", \t\r")).upper() == "%END%":
            return
        if bare:
            place, cells = f"{name}, line {number}", line.split("," if "," in line else None)
            if len(cells) < 6 or "".join(cells[6:]).strip():
                raise TextEnvError(f"{place} must hold six numbers, but is {line.strip()!r:.100}.")
            yield Level.checked(place, *(_number(cell, place) for cell in cells[:6]))
    raise TextEnvError(f"{start} opens a table that no %END% closes. Was the file cut short?")


class _Wyoming:
    """A blank is a missing value, so a row with any is read by where its numbers end."""

    def __init__(self, header: str, place: str) -> None:
        self.place = place
        self.levels: list[Level] = []
        self._names = {word.end(): word[0] for word in re.finditer(r"\S+", header.upper())}
        names = self._names.values()
        self._speed, self._unit = ("SPED", 1 / KNOT) if "SPED" in names else ("SKNT", 1.0)
        if missing := [name for name in (*_WYOMING_COLUMNS, self._speed) if name not in names]:
            raise TextEnvError(f"{place} has no {missing[0]} column.")

    def takes(self, line: str, place: str) -> bool:
        """Whether the line belongs to the table, which the first line of other text ends."""
        words = list(re.finditer(r"\S+", line))
        if not line.strip("- \t\r") or words[0][0].lower() == "hpa":
            return True
        numbers = sum(bool(re.fullmatch(r"-?[\d.]+", word[0])) for word in words)
        if not _WYOMING_ROW.match(line) and (numbers <= len(words) / 2 or not words[0][0][0].isdigit()):
            return False
        if len(words) == len(self._names):
            cells = {name: word[0] for name, word in zip(self._names.values(), words, strict=True)}
        elif all(word.end() in self._names for word in words):
            cells = {self._names[word.end()]: word[0] for word in words}
        else:
            raise TextEnvError(f"{place} lacks values, and the others do not stand under their headings.")
        level = Level.checked(
            place, *(_number(cells.get(n), place) for n in (*_WYOMING_COLUMNS, self._speed))
        )
        self.levels.append(level._replace(speed=level.speed * self._unit))
        return True


def _number(cell: Any, place: str) -> float:
    if str(cell).strip().lower() in _BLANKS:
        return math.nan
    try:
        return float(str(cell).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise TextEnvError(f"{place}: {str(cell).strip()!r:.40} is not a number.") from None


def _time_in(line: str, place: str) -> datetime | None:
    try:
        if found := _SPC_TIME.search(line):
            return datetime.strptime(found[0], "%y%m%d/%H%M" if len(found[0]) == 11 else "%Y%m%d/%H%M")
        if found := _WYOMING_TIME.search(line):  # strptime would want the locale's names for months
            return datetime(int(found[4]), _MONTHS.index(found[3]) + 1, int(found[2]), int(found[1]))
    except ValueError:
        raise TextEnvError(f"{place} gives a date that does not exist.") from None
    return None
