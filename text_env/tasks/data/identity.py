"""What makes two rows the same problem, however they are spelt, numbered or ordered.

Splits, confidence intervals, warm starts and `check` all use this one notion. Where it is in doubt, it takes
two rows for one problem, because that only keeps them in one split.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from ..pictures import read_picture
from .cells import BadCell, plain
from .chats.conversations import Conversation, is_serialised, read_messages
from .table_row import column_key

Cells = Mapping[str, str]
"""The cells of a row that are not blank, as canonical texts, by the keys of their columns."""
Identify = Callable[..., Any]
"""A task's own function from a row, or from a seed, to whatever identifies its problem."""

_QUESTION_COLUMNS = "question", "prompt", "messages", "conversations"
_ID_COLUMN = re.compile(
    r"(?!(.*_)?(gr|val|b|pa|ac|flu|liqu|lip|sol|hum|hybr|centro|pyram)id$).*id"
    r"|.*(index|idx|timestamp|_at|_no|_nr|_number|_num)_*|unnamed:.*|__index.*|[#]?|no\.?|row"
)
_ANNOTATION_COLUMN = re.compile(
    "answer|solution|response|reply|output|completion|target|comment|note|label|reason|expla|expected|ref"
)
_FEWEST_PROBLEMS, _MOST_COPIES = 5, 5
# A text with this many different values identifies problems, however many copies of each there are.
_TEXTS_OVER_IDS, _TEXTS_OVER_CELLS = 10, 20
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----", "\u200b\ufeff\xad"
)
# A space counts only between two words, or between two equal signs, as in the walls of a maze.
_LOOSE_SPACE = re.compile(r" (?:(?=\W)(?<=\w )|(?<=(\W) )(?!\1))")
_FINAL_MARKS = ".", "?", "!", "\u3002"
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


def canonical(text: str) -> str:
    """Return a text without its case, spacing, typography and final punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    text = _LOOSE_SPACE.sub("", " ".join(text.casefold().split()))
    # A longer run of dots or marks may be part of the problem, as in a row of a board.
    mark = text[-1:] if text.endswith(_FINAL_MARKS) else ""
    stem = text.rstrip(mark)
    return (stem.rstrip() or text) if len(text) - len(stem) <= 3 else text


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def cells_of(row: Mapping[str, Any], columns: Sequence[str] | None = None) -> Cells:
    """A conversation gives two cells: what the user says, and its other messages as `NAME context`."""
    cells = {}
    for name, cell in row.items():
        if (name := column_key(name)) in _QUESTION_COLUMNS and (messages := _messages_in(cell)):
            for key, of_user in (name, True), (f"{name} context", False):
                texts = (m["content"] for m in messages if (m["role"] == "user") == of_user)
                cells[key] = canonical("\n".join(texts))
        elif name != "split" and (columns is None or name in columns):
            cells[name] = text_of(cell)
    return {name: text for name, text in cells.items() if text and (columns is None or name in columns)}


def text_of(cell: Any) -> str:
    """Return a value's canonical text. A number is the same whether a file stored it as text or not."""
    text = "" if (cell := plain(cell)) is None else cell if isinstance(cell, str) else _ENCODER.encode(cell)
    return canonical(number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text)


def identity_of(cells: Cells) -> str:
    return digest("".join(cells.values()) if len(cells) < 2 else repr(sorted(cells.items())))


def identifying_columns(rows: Sequence[Cells]) -> list[str]:
    """Return the columns that say which problem a row is: its main text, or else all but its ids.

    A narrower choice must still tell enough problems apart. Otherwise the text is a shared instruction, or
    the id is what the simulation looks the problem up by.
    """

    def count(columns: Sequence[str]) -> int:
        return len({tuple(row.get(name) for name in columns) for row in rows})

    def suffices(columns: Sequence[str], wider: Sequence[str]) -> bool:
        told_apart, possible = count(columns), count(wider)
        return bool(columns) and told_apart >= min(possible, max(_FEWEST_PROBLEMS, possible / _MOST_COPIES))

    present = sorted({name for row in rows for name in row})
    names = [name for name in present if count([name]) > 1] or present
    content = [name for name in names if not (_ID_COLUMN.fullmatch(name) and 2 * count([name]) > len(rows))]
    texts = [name for name in _QUESTION_COLUMNS if name in names][:1] or [
        name for name in content if _is_prose(name, rows) and not _ANNOTATION_COLUMN.search(name)
    ]
    if not (suffices(content, names) or (texts and count(content) >= _TEXTS_OVER_IDS)):
        return names
    # Of several texts, the one with the fewest values keeps the most copies together.
    varied = sorted((count([name]), name) for name in texts if count([name]) >= _TEXTS_OVER_CELLS)
    main = [varied[0][1]] if varied else sorted(texts, key=lambda name: -count([name]))[:1]
    return main if varied or suffices(main, content) else content


def _is_prose(name: str, rows: Sequence[Cells]) -> bool:
    """Return whether a column's cells have three words on average. In CJK text, each character counts."""
    words = (re.findall(r"[\u3000-\u9fff]|[^\W_]+", row.get(name, "")) for row in rows)
    return fmean(len(found) * any(word.isalpha() for word in found) for found in words) >= 3


def _messages_in(cell: Any) -> list[dict[str, Any]]:
    if isinstance(cell, Conversation):
        return cell.messages
    if not isinstance(cell, str) or (cell.startswith("[") and is_serialised(cell)):
        with suppress(BadCell):
            return read_messages(cell)
    return []


def _stable_text(cell: Any) -> str:
    """An object's address differs between runs, and would move its row to another split."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(cell))


CELL_ENCODER = json.JSONEncoder(sort_keys=True, ensure_ascii=False, default=_stable_text)


def _content_text(cell: Any) -> str:
    """The text of a Pillow image says only how large it is."""
    return read_picture(cell).label if hasattr(cell, "getpixel") else _stable_text(cell)


_ENCODER = json.JSONEncoder(sort_keys=True, ensure_ascii=False, default=_content_text)
