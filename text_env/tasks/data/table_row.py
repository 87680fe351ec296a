"""A row of a data file, which knows its place in the file."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...errors import TextEnvError


class Header:
    def __init__(self, names: Iterable[str], source: str, number: int) -> None:
        self.source = source
        self.names: list[str] = []
        self.indices: dict[str, int] = {}
        for index, name in enumerate(names):
            if column_key(name) in self.indices:
                raise TextEnvError(f"{source} {number} has two columns named '{name.strip()}'.")
            if column_key(name):
                self.names.append(name.strip())
                self.indices[column_key(name)] = index


class TableRow(Mapping[str, Any]):
    """One row of a file. Column names ignore case, and treat spaces and underscores as the same."""

    __slots__ = "_cells", "_header", "_number"

    def __init__(self, header: Header, cells: Sequence[Any], number: int) -> None:
        self._header, self._cells, self._number = header, cells, number

    def __getitem__(self, name: str) -> Any:
        if (index := self._header.indices.get(column_key(name))) is None:
            raise KeyError(name)
        return self._cells[index]

    def get(self, name: str, default: Any = None) -> Any:
        """Return a cell. The inherited method is slow for an absent one, because it raises an error."""
        index = self._header.indices.get(column_key(name))
        return default if index is None else self._cells[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._header.names)

    def __len__(self) -> int:
        return len(self._header.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def place(self) -> str:
        """The row's location in its file, for error messages."""
        return f"{self._header.source} {self._number}"

    @property
    def folder(self) -> Path:
        """The folder of the row's file. The source is a path, a comma and a word such as `line`."""
        return Path(self._header.source.rpartition(", ")[0]).parent


def original_cells(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a row as the data has it, without the standard columns that a `RowReader` added."""
    return row.maps[-1] if isinstance(row, ChainMap) else row


def folder_of(row: Mapping[str, Any]) -> Path:
    """Return the folder in which a row's relative paths begin."""
    return getattr(original_cells(row), "folder", Path())


@lru_cache(1024)
def column_key(name: str) -> str:
    """Return the form in which two spellings of a column's name are equal."""
    return "_".join(str(name).casefold().split())


def rows_from_objects(items: Iterable[tuple[int, Any]], source: str) -> list[TableRow]:
    rows, headers = [], dict[tuple[str, ...], Header]()
    for number, item in items:
        if not isinstance(item, dict):
            raise TextEnvError(f"{source} {number} must be an object, but is {item!r:.80}.")
        if (names := tuple(item)) not in headers:
            headers[names] = Header(names, source, number)
        if any(value not in (None, "") for value in item.values()):
            rows.append(TableRow(headers[names], tuple(item.values()), number))
    return rows
