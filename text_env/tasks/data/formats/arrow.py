"""Parquet files, and the Arrow tables inside a `datasets.Dataset`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from ....errors import TextEnvError
from ..table_row import TableRow, rows_from_objects


def read_parquet(file: BinaryIO, path: Path) -> list[TableRow]:
    from pyarrow import ArrowException, parquet

    try:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches() for row in rows_of_batch(batch))
        return rows_from_objects(enumerate(rows, 1), f"{path}, row")
    except ArrowException as error:
        raise TextEnvError(f"{path} is not a Parquet file that can be read: {error}") from None


def rows_of_batch(batch: Any) -> list[dict[str, Any]]:
    """Return the rows of an Arrow table or record batch. Values of Arrow's JSON type are decoded."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":  # Widened directly, 0.1 would become 0.10000000149.
            batch = batch.set_column(index, column.name, batch.column(index).cast("string").cast("float64"))
    rows, decode = batch.to_pylist(), _json_decoder_of_fields(batch.schema)
    return list(map(decode, rows) if decode else rows)


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Return a function that decodes the JSON texts in a value of an Arrow type, if that type has any."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _decoded
    if types.is_struct(kind):
        return _json_decoder_of_fields(kind)
    if decode := hasattr(kind, "value_field") and _json_decoder(kind.value_type):
        return lambda items: items and list(map(decode, items))
    return None


def _json_decoder_of_fields(fields: Iterable[Any]) -> Callable[[Any], Any] | None:
    decoders = {field.name: decode for field in fields if (decode := _json_decoder(field.type))}
    if not decoders:
        return None
    return lambda value: value and value | {name: decode(value[name]) for name, decode in decoders.items()}


def _decoded(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        raise TextEnvError(f"A column of Arrow's JSON type holds {text!r:.80}, which is not JSON.") from None
