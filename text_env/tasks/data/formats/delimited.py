"""CSV and TSV files, with the quirks that spreadsheets and joined files have."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....errors import TextEnvError
from ..table_row import Header, TableRow, column_key

_HEADER_SEARCH_LINES = 20
_MAX_CELL_CHARACTERS = 2**26  # The csv module's default limit is too small for a long document.


def read_delimited(
    lines: list[str], path: Path, columns: Sequence[str], delimiters: str
) -> Iterator[TableRow]:
    """Yield the rows after the header, which is the line that has the most of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    delimiter, skipped, names = _find_header(lines[:_HEADER_SEARCH_LINES], path, columns, delimiters)
    header = Header(names, f"{path}, line", skipped)
    is_quoted = delimiter != "\t" or _has_quoted_cells(lines[skipped:])
    reader = _reader(lines[skipped:], delimiter, is_quoted)
    # Joined files repeat their header, perhaps in another order. It is known by the wanted columns, but a
    # single one could be an ordinary cell.
    wanted = header.indices.keys() & set(map(column_key, columns))
    header_keys = wanted if len(wanted) > 1 else set(header.indices)
    spellings = {spelling for key in wanted for spelling in (key, key.replace("_", " "))}
    width, line = max(header.indices.values()) + 1, skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not spellings.isdisjoint(map(str.casefold, cells)) and header_keys <= {
                *map(column_key, cells)
            }:
                header = Header(cells, header.source, line)
                width = max(header.indices.values()) + 1
            elif any(cells[width:]):
                hint = "" if columns else f" Line {skipped} is read as the header, so remove any title."
                raise TextEnvError(
                    f"{path}, line {line} has more cells than the header's {width}. "
                    f"Put quotes around a cell that holds a {delimiter!r}.{hint}"
                )
            elif any(cells):
                yield TableRow(header, (*cells, *[""] * (width - len(cells))), line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TextEnvError(
            f"{path}, line {line} has a quote that does not enclose a whole cell ({error}). "
            "Quote the cell, and double the quotes inside it."
        ) from None


def _find_header(
    lines: list[str], path: Path, columns: Sequence[str], delimiters: str
) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number and the column names."""
    wanted = set(map(column_key, columns))
    candidates = [
        (delimiter, number, [name.strip() for name in names])
        for delimiter in delimiters
        for number, line in enumerate(lines, 1)
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not wanted:  # Any names will do, so the first line is the header.
        contents = (line.strip(f" \r\n{delimiters}") for line in lines)
        # Excel reads a first line such as `sep=;` as the delimiter.
        top = next((number for number, text in enumerate(contents, 1) if text not in ("", "sep=")), None)
        if top is None:
            raise TextEnvError(f"{path} is empty.")
        return max((entry for entry in candidates if entry[1] == top), key=lambda entry: len(entry[2]))
    best = max(
        candidates, key=lambda entry: len(wanted.intersection(map(column_key, entry[2]))), default=None
    )
    if best is None or wanted.isdisjoint(map(column_key, best[2])):
        first = next((line.strip() for line in lines if line.strip()), "")
        begins = f"It begins: {first!r:.120}" if first else "It is empty."
        raise TextEnvError(f"{path} has no header row that names {' or '.join(columns)}. {begins}")
    return best


def _has_quoted_cells(lines: list[str]) -> bool:
    """Spreadsheets quote the cells of a TSV file. In that of another program, a quote is ordinary text."""
    reader, rows_end = _reader(lines, "\t", is_quoted=True), 0
    try:
        for cells in reader:
            extra_lines, rows_end = reader.line_num - rows_end - 1, reader.line_num
            if extra_lines and "".join(cells).count("\t") == extra_lines * (len(cells) - 1) > 0:
                return False  # An unmatched quote has merged several rows into one cell.
    except csv.Error:
        return False
    return True


def _reader(lines: list[str], delimiter: str, is_quoted: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True, quoting=quoting)
