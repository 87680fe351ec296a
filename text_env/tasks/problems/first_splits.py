"""Version 1 of the rule for splits, which the runs that were stored with it keep.

It hashes a question's exact text, or the whole of a simulation's row.
"""

import unicodedata
from collections.abc import Sequence

from ...config.seeds import keyed_uniform
from ...records.episode import Split
from ..data.cells import as_text, plain
from ..data.identity import CELL_ENCODER
from ..data.rows import Row, RowReader
from ..data.table_row import column_key
from .splits import split_at

_NAMES: dict[str, Split] = {"train": "train", "test": "test"}
_NAMES |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")


def first_key(reader: RowReader, row: Row) -> str:
    if reader.shows_question:
        return as_text(row["question"]).strip()
    cells = (CELL_ENCODER.encode([column_key(name), cell]) for name, cell in plain(row).items())
    return "\n".join(sorted(unicodedata.normalize("NFC", cell) for cell in cells))


def first_split(key: str) -> Split:
    return split_at(keyed_uniform(key.strip()))


def first_splits(reader: RowReader, rows: Sequence[Row]) -> list[Split]:
    named = [_NAMES.get(str(row.get("split")).strip().lower()) for row in rows]
    if not reader.shows_question and len(set(named) - {None}) > 1:
        return [name or "train" for name in named]
    keys = [first_key(reader, row) for row in rows]
    splits = {key: first_split(key) for key in keys}
    if "test" not in splits.values():
        splits[min(splits, key=keyed_uniform)] = "test"
    if "train" not in splits.values():
        splits[max(splits, key=keyed_uniform)] = "train"
    return [splits[key] for key in keys]
