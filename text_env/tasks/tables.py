"""Rows from a CSV, TSV, JSON, JSON Lines or Parquet file, as people save them."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ..errors import TextEnvError

_HEADER_WITHIN = 20  # rows
_LONGEST_CELL = 2**26  # characters; the csv module's own limit is less than a long document


class TableRow(Mapping[str, Any]):
    """A column is found whatever its case, and whether spaces or underscores part its words."""

    __slots__ = "_cells", "_header", "_number"

    def __init__(self, header: "_Header", cells: Sequence[Any], number: int) -> None:
        self._header, self._cells, self._number = header, cells, number

    def __getitem__(self, name: str) -> Any:
        if (at := self._header.places.get(_key(name))) is None:
            raise KeyError(name)
        return self._cells[at]

    def __iter__(self) -> Iterator[str]:
        return iter(self._header.names)

    def __len__(self) -> int:
        return len(self._header.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def place(self) -> str:
        """Where the row stands, for a message."""
        return f"{self._header.source} {self._number}"


def read_table(path: str | Path, columns: Sequence[str]) -> list[TableRow]:
    """The rows of a file. Cells of CSV and TSV stay text, so `007` and `NA` are kept.

    Args:
        path: A .csv, .tsv, .json, .jsonl or .parquet file.
        columns: Names to look for. The row that holds most of them is the header; titles may precede it.

    Raises:
        TextEnvError: The file cannot be read. The message names the line.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"):
        raise TextEnvError(f"{path} must be a .csv, .tsv, .json, .jsonl or .parquet file.")
    try:
        if suffix == ".parquet":
            return _parquet(path)
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                try:
                    return list(_delimited(file, path, columns, csv.QUOTE_MINIMAL))
                except _PlainTabs:
                    return list(_delimited(file, path, columns, csv.QUOTE_NONE))
            return _array(file, path) if suffix == ".json" else _objects(_lines(file, path), f"{path}, line")
    except OSError as error:
        raise TextEnvError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise TextEnvError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class _PlainTabs(Exception):
    """Spreadsheets quote the cells of a TSV file. Other programs do not, and a quote is then text."""


class _Header:
    def __init__(self, names: Iterable[str], source: str, number: int) -> None:
        self.source = source
        self.names: list[str] = []
        self.places: dict[str, int] = {}
        for at, name in enumerate(names):
            if _key(name) in self.places:
                raise TextEnvError(f"{source} {number} has two columns named '{name.strip()}'.")
            if _key(name):
                self.names.append(name.strip())
                self.places[_key(name)] = at


@lru_cache(1024)
def _key(name: str) -> str:
    return "_".join(str(name).casefold().split())


def _delimited(file: TextIO, path: Path, columns: Sequence[str], quoting: Any) -> Iterator[TableRow]:
    file.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    delimiter, skipped, names = _find_header(list(islice(file, _HEADER_WITHIN)), path, columns)
    header = _Header(names, f"{path}, line", skipped)
    file.seek(0)
    reader = csv.reader(
        islice(file, skipped, None), delimiter=delimiter, strict=True, skipinitialspace=True, quoting=quoting
    )
    keys = [name.casefold() for name in names]
    width, line = max(header.places.values()) + 1, skipped + 1
    try:
        for cells in reader:
            spanned = skipped + reader.line_num - line
            if spanned and delimiter == "\t" and "".join(cells).count("\t") == spanned * (len(names) - 1) > 0:
                raise _PlainTabs  # a stray quote has swallowed whole rows
            cells = [cell.strip() for cell in cells]
            if any(cells[width:]):
                raise TextEnvError(
                    f"{path}, line {line} has more cells than the header's {width}. "
                    f"Put quotes around a cell that holds a {delimiter!r}."
                )
            repeated = cells[:1] and cells[0].casefold() == keys[0] and [c.casefold() for c in cells] == keys
            if any(cells) and not repeated:  # joined files repeat their header
                yield TableRow(header, (*cells, *[""] * (width - len(cells))), line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if delimiter == "\t" and quoting != csv.QUOTE_NONE:
            raise _PlainTabs from None
        raise TextEnvError(
            f"{path}, line {line} has a quote that does not enclose a whole cell ({error}). "
            "Quote the cell, and double the quotes inside it."
        ) from None


def _find_header(lines: list[str], path: Path, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line number, and its names."""
    wanted = set(map(_key, columns))
    candidates = [
        (delimiter, number, [name.strip() for name in names])
        for delimiter in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
        for number, line in enumerate(lines, 1)
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    best = max(candidates, key=lambda own: len(wanted.intersection(map(_key, own[2]))), default=None)
    if best is None or wanted.isdisjoint(map(_key, best[2])):
        first = next((line.strip() for line in lines if line.strip()), "")
        begins = f"It begins: {first!r:.120}" if first else "It is empty."
        raise TextEnvError(f"{path} has no header row that names {' or '.join(columns)}. {begins}")
    return best


def _array(file: TextIO, path: Path) -> list[TableRow]:
    try:
        items = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # datasets and pandas write JSON Lines under this suffix
            file.seek(0)
            return _objects(_lines(file, path), f"{path}, line")
        raise TextEnvError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise TextEnvError(f"{path} is nested too deeply.") from None
    if not isinstance(items, list):
        raise TextEnvError(f"{path} must hold a list of objects, one for each row.")
    return _objects(enumerate(items, 1), f"{path}, item")


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        if not line.isspace():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise TextEnvError(f"{path}, line {number} is not one JSON object: {cause}.") from None


def _objects(items: Iterable[tuple[int, Any]], source: str) -> list[TableRow]:
    rows, headers = [], dict[tuple[str, ...], _Header]()
    for number, item in items:
        if not isinstance(item, dict):
            raise TextEnvError(f"{source} {number} must be an object, but is {item!r:.80}.")
        if (names := tuple(item)) not in headers:
            headers[names] = _Header(names, source, number)
        if any(value not in (None, "") for value in item.values()):
            rows.append(TableRow(headers[names], tuple(item.values()), number))
    return rows


def _parquet(path: Path) -> list[TableRow]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches()
            return _objects(enumerate((row for b in batches for row in b.to_pylist()), 1), f"{path}, row")
    except ArrowException as error:
        raise TextEnvError(f"{path} is not a Parquet file that can be read: {error}") from None
