"""Converts the cells of a row to plain Python values and to text.

`str()` would turn a list, a missing value or bytes into their Python spelling, which nobody meant as text.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, datetime, time, timedelta
from enum import Enum
from numbers import Number
from typing import Any

_PLAIN_TYPES = frozenset([str, int, bool, type(None)])


class BadCell(ValueError):
    """A cell cannot be used. The message is a clause that follows the name of the cell."""


def plain(cell: Any, keeps: Callable[[Any], bool] | None = None) -> Any:
    """Return a cell with its arrays as lists, its scalars as Python's, and its missing values as None.

    `keeps` says which arrays stay as they are.
    """
    if type(cell) in _PLAIN_TYPES:
        return cell
    if isinstance(cell, Enum):
        return plain(cell.value)
    if isinstance(cell, Mapping):
        return {plain(key): plain(value, keeps) for key, value in cell.items()}
    if isinstance(cell, Set):
        return sorted(map(plain, cell), key=repr)
    if isinstance(cell, list | tuple):
        return [plain(item, keeps) for item in cell]
    if hasattr(cell, "tolist"):
        return cell if keeps and keeps(cell) else _from_array(cell)
    return None if is_blank(cell) and not isinstance(cell, str | bytes) else cell


def _from_array(array: Any) -> Any:
    if getattr(array, "ndim", 1):
        return list(map(plain, array))
    value, kind = array.tolist(), getattr(array.dtype, "kind", None)
    if kind == "f" and value is not None:
        value = float(str(array))  # `tolist` widens a 32-bit 0.1 to 0.10000000149.
    elif kind in ("M", "m") and isinstance(value, int):  # `tolist` gives a count of nanoseconds.
        value = array.astype(f"{kind}8[us]").tolist()
    return plain(value)


def is_blank(cell: Any) -> bool:
    """Return whether a cell is missing or holds only white space."""
    if cell is None or isinstance(cell, (str, bytes)):
        return not cell or cell.isspace()
    if hasattr(cell, "tolist") and getattr(cell, "ndim", 1) == 0:
        return is_blank(_from_array(cell))
    # The types are compared by name, because pandas is optional and slow to import.
    is_missing = type(cell).__name__ in ("NAType", "NaTType")
    return is_missing or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any) -> str:
    """Return the text of a string, UTF-8 bytes, a number, or a single value whose class defines its text."""
    if isinstance(cell := plain(cell), str):
        return cell
    if isinstance(cell, int):
        return str(cell)
    if isinstance(cell, bytes | bytearray):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise BadCell("holds bytes that are not UTF-8 text. Decode them first") from None
    if isinstance(cell, datetime | timedelta):
        raise BadCell("can be spelt in several ways. Write it as text")
    defines_text = "__str__" in {name for kind in type(cell).__mro__[:-1] for name in vars(kind)}
    if isinstance(cell, Number) or (defines_text and not isinstance(cell, Iterable)):
        return str(cell)
    raise BadCell("is empty" if cell is None else f"is of type {type(cell).__name__}. Write it as text")


def as_text_or_json(cell: Any) -> str:
    """Return a single value as its text, and a list or a dict as JSON."""
    if isinstance(cell := plain(cell), list | dict):
        try:
            return json.dumps(cell, ensure_ascii=False, default=as_text_or_json)
        except TypeError:
            raise BadCell("has a key that is not text") from None
    return str(cell) if isinstance(cell, date | time | timedelta) else as_text(cell)
