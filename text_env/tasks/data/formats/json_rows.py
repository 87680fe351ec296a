"""JSON and JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ....errors import TextEnvError
from ..table_row import TableRow, rows_from_objects


def read_json(lines: list[str], path: Path) -> list[TableRow]:
    try:
        items = json.loads("".join(lines))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `datasets` and pandas also write JSON Lines to .json files.
            return read_json_lines(lines, path)
        raise TextEnvError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise TextEnvError(f"{path} is nested too deeply.") from None
    if not isinstance(items, list):
        raise TextEnvError(f"{path} must hold a list of objects, one for each row.")
    return rows_from_objects(enumerate(items, 1), f"{path}, item")


def read_json_lines(lines: Iterable[str], path: Path) -> list[TableRow]:
    return rows_from_objects(_objects(lines, path), f"{path}, line")


def _objects(lines: Iterable[str], path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise TextEnvError(f"{path}, line {number} is not one JSON object: {cause}.") from None
