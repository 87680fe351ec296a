"""Finds the files that a data path names, and reads each in the format that its suffix names."""

import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...errors import TextEnvError
from .cells import is_blank, plain
from .formats.arrow import read_parquet
from .formats.delimited import read_delimited
from .formats.json_rows import read_json, read_json_lines
from .table_row import Header, TableRow

_BYTE_ORDER_MARK = "\ufeff"
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def read_table(path: str | Path, columns: Sequence[str]) -> list[TableRow]:
    """Return the rows of a file. CSV and TSV cells stay strings, so `007` and `NA` are not converted.

    Args:
        path: A .csv, .tsv, .json, .jsonl or .parquet file, which may be compressed as .gz. It can also be
            a folder of Parquet shards, or a glob pattern.
        columns: The column names to look for. The row that contains the most of them is the header, so
            title lines may come before it. Without any names, the first line is the header.

    Raises:
        TextEnvError: The file cannot be read. The message names the line.
    """
    return read_files(locate(path), columns)


def read_files(paths: Iterable[Path], columns: Sequence[str]) -> list[TableRow]:
    return [row for path in paths for row in _read_file(path, columns)]


def rows_of_frame(frame: Any) -> list[TableRow]:
    """Return the rows of a pandas DataFrame, with arrays as lists and missing values as None."""
    header = Header(map(str, frame.columns), "The DataFrame, row", 0)
    cells = zip(*(map(plain, column.array) for _, column in frame.items()), strict=True)
    return [TableRow(header, row, number) for number, row in enumerate(cells) if not all(map(is_blank, row))]


def table_suffix(path: Path) -> str | None:
    """Return the suffix that names a data file's format, or None if there is no such format."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet") else None


def _read_file(path: Path, columns: Sequence[str]) -> list[TableRow]:
    if (suffix := table_suffix(path)) is None:
        raise TextEnvError(
            f"{path} must be a .csv, .tsv, .json, .jsonl or .parquet file, such a file compressed as .gz, "
            "or a folder of Parquet files."
        )
    open_file: Any = gzip.open if path.name.lower().endswith(".gz") else open
    try:
        if suffix == ".parquet":
            with open_file(path, "rb") as file:
                return read_parquet(file, path)
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            lines = (line.removeprefix(_BYTE_ORDER_MARK) for line in file)  # Joined files each have a mark.
            if suffix in (".csv", ".tsv"):
                return list(
                    read_delimited(list(lines), path, columns, "\t,;|" if suffix == ".tsv" else ",;\t|")
                )
            return read_json(list(lines), path) if suffix == ".json" else read_json_lines(lines, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TextEnvError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise TextEnvError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise TextEnvError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def locate(path: str | os.PathLike[str], folder: Path = Path()) -> list[Path]:
    """Return the files in the order of their names. A relative path is looked up in `folder` first."""
    name = os.path.expanduser(path)  # noqa: PTH111  (`Path` raises for a file called ~notes.csv.)
    for root in folder, Path():
        if os.path.isdir(root / name):  # noqa: PTH112  (`Path` raises for a name that is too long.)
            return _shards_in(root / name)
        if os.path.exists(root / name):  # noqa: PTH110
            return [root / name]
        matches = (root / match for match in glob.glob(name, root_dir=root, recursive=True))  # noqa: PTH207
        if files := sorted({match for match in matches if _is_data(match)}):
            return files
    if glob.escape(name) != name:
        raise TextEnvError(f"No file matches {name}.")
    return [Path(name)]


def _is_data(path: Path) -> bool:
    """Spark and macOS put files such as `_SUCCESS` and `._part-0.parquet` beside the shards."""
    return not path.is_dir() and not path.name.startswith((".", "_"))


def _shards_in(folder: Path) -> list[Path]:
    shards = sorted(filter(_is_data, folder.rglob("*.[pP][aA][rR][qQ][uU][eE][tT]")))
    if not shards:
        raise TextEnvError(
            f"{folder} holds no .parquet files. Pass a file, or a pattern such as {folder}/*.jsonl."
        )
    if nested := next((shard for shard in shards if shard.parent != folder), None):
        raise TextEnvError(
            f"{folder} has Parquet files in subfolders, which may be different data sets. Pass one "
            f"of them, such as {nested.parent}, or pass {folder}/**/*.parquet to read them all."
        )
    splits = {match[1] for shard in shards if (match := _SPLIT_NAME.search(shard.name.lower()))}
    if len(splits) > 1:  # The task makes its own splits, so it would train on the published test set.
        raise TextEnvError(
            f"The folder {folder} holds several splits: {', '.join(sorted(splits))}. Choose one with a "
            f"pattern such as {folder}/*train*.parquet, or pass {folder}/*.parquet to mix them."
        )
    return shards
