"""Reads the pictures of a row's `image` or `images` column, and those that are parts of its messages."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...records.picture import Picture, holding_pictures
from ..pictures import check_bytes, from_base64, from_file, is_picture, read_picture
from .cells import BadCell, is_blank
from .table_row import folder_of

PICTURE_COLUMNS = "image", "images"
PLACEHOLDER = "<|picture|>"
"""A part without data becomes this text, until a picture from a column takes its place."""
# A placeholder was joined as a text, with line breaks. LLaVA's data sets write the second form.
_PLACE = re.compile(f"\n?{re.escape(PLACEHOLDER)}\n?|<image>")
_FILE = re.compile(r"\Adata:|\Ahttps?://|\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|heic|avif|svg)\s*\Z", re.I)
_BASE64_FILE = re.compile(r"iVBORw0KGgo|/9j/|R0lGOD|UklGR")  # PNG, JPEG, GIF and WebP begin so.
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.I)


def part_picture(part: Mapping[str, Any], folder: Path | None) -> Picture | str:
    """Read a part as OpenAI, Anthropic or transformers write it. Without a `folder`, no file is opened."""
    keys = "image_url", "image", "url", "path", "source", "base64", "data"
    key = next((key for key in keys if not is_blank(part.get(key))), None)
    value = None if key is None else part[key]
    if isinstance(value, Mapping) and not is_picture(value):
        return part_picture(value, folder)
    if key is None and folder and not part.get("file_id"):
        return PLACEHOLDER
    return from_base64(value) if key in keys[-2:] and isinstance(value, str) else _read(value, folder)


def with_pictures(row: Mapping[str, Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the columns' pictures where the messages mark them, or else before the user's first text."""
    folder = folder_of(row)
    one, several = (list(_cells(row.get(name), folder)) for name in PICTURE_COLUMNS)
    if one and several:
        raise BadCell("has pictures in both 'image' and 'images'. Remove one of the columns")
    cells = one or several
    if not cells and not any(PLACEHOLDER in message["content"] for message in messages):
        return messages
    pictures, messages = [_read(cell, folder) for cell in cells], list(map(dict, messages))
    labels = (picture.label for picture in pictures)
    if not (places := sum(len(_PLACE.findall(message["content"])) for message in messages)):
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = "".join(labels) + first["content"]
    elif places != len(pictures):
        raise BadCell(f"marks places for {places} pictures, but its 'image' or 'images' has {len(pictures)}")
    for message in messages:
        message["content"] = holding_pictures(_PLACE.sub(lambda _: next(labels), message["content"]))
    return messages


def _cells(cell: Any, folder: Path) -> Iterator[Any]:
    """A column named `image` may also name a container, so its value decides."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list | tuple) or str(getattr(cell, "dtype", "")) == "object":
        for item in cell:
            yield from [item] if isinstance(item, list) else _cells(item, folder)
    elif isinstance(cell, Mapping):
        yield from list(filter(None, map(cell.get, ("bytes", "path", "url", "src"))))[:1]
    elif isinstance(cell, str):
        is_named = _FILE.search(cell[:-2] if cell.startswith("[") else cell) or _BASE64_FILE.match(cell)
        yield from [cell] if is_named or os.path.isfile(folder / cell) else []  # noqa: PTH113  (for long names)
    elif isinstance(cell, bytes | Path) or getattr(cell, "ndim", 0) > 1 or is_picture(cell):
        yield from [] if is_blank(cell) else [cell]


def _read(value: Any, folder: Path | None) -> Picture:
    if isinstance(value, bytes):
        return from_file(value)
    if is_picture(value):
        return read_picture(value)
    if isinstance(value, str) and (prefix := _DATA_URL.match(value)):
        return from_base64(value[prefix.end() :])
    if isinstance(value, str) and _BASE64_FILE.match(value):
        return from_base64(value)
    if folder is None:
        raise BadCell("has a picture that is not a `data:` address with base64. No URL or file is opened")
    if not isinstance(value, str | Path):
        raise BadCell(f"has a picture of type {type(value).__name__}. Use a Pillow image or a file")
    if re.match(r"https?://", str(value), re.I):
        raise BadCell(f"has a picture at a URL, which is never fetched. Download it: {value!s:.80}")
    try:
        file = folder / Path(str(value).strip().removeprefix("file://")).expanduser()
        check_bytes(file.stat().st_size)
        data = file.read_bytes() if file.is_file() else b""
    except (OSError, RuntimeError) as error:
        raise BadCell(f"has a picture that cannot be read: {error!s:.200}") from None
    return from_file(data)
