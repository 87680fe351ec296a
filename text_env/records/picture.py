"""A picture, and how it appears in a text and among token ids.

In a text, a picture is a label with its size and its file in the run folder. A label means a picture only
while that picture is in memory, so a text that merely looks like one stays text.
"""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from ..errors import TextEnvError

FOLDER = "pictures"
LABEL = re.compile(rf"\[picture \d+x\d+ {FOLDER}/(([0-9a-f]{{16}})\.(?:png|jpeg|webp|gif|bmp))\]")
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
# A model has one placeholder token for all pictures. Each picture gets ids of its own instead, which hold
# a part of its hash and an index, so that a prefix tree shares only equal pictures. They fit in an int64.
FIRST_PICTURE_TOKEN = 2**62
_INDEX_BITS, _HASH_BITS = 16, 46
_LONGEST_UNCUT = 1024  # No model attends in both directions over more tokens.
_in_memory, _lock = WeakValueDictionary[int, "Picture"](), Lock()


@dataclass(frozen=True)
class Picture:
    """Create one with `shared_picture`."""

    digest: str
    width: int
    height: int
    kind: str
    """The file's format, in lower case."""
    data: bytes = field(repr=False, compare=False)

    def __reduce__(self) -> Any:
        return shared_picture, (self.digest, self.width, self.height, self.kind, self.data)

    @property
    def file_name(self) -> str:
        return f"{self.digest}.{self.kind}"

    @property
    def label(self) -> str:
        return f"[picture {self.width}x{self.height} {FOLDER}/{self.file_name}]"

    @property
    def first_token(self) -> int:
        return _first_token(self.digest)

    def image(self) -> Any:
        """Decode it as an upright RGB image. Anything transparent is white."""
        with_pillow = pillow()
        from PIL.ImageOps import exif_transpose

        try:
            image = exif_transpose(with_pillow.open(io.BytesIO(self.data), formats=FORMATS))
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
                image = image.point(lambda value: value / 257)
            white = with_pillow.new("RGBA", image.size, "white")
            return with_pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        except (OSError, ValueError, SyntaxError) as error:
            raise TextEnvError(
                f"A picture of {self.width}x{self.height} pixels is damaged: {error}."
            ) from None


class Illustrated(str):
    """A text that keeps its pictures in memory, and takes them along to another process."""

    pictures: list[Picture]


def shared_picture(digest: str, width: int, height: int, kind: str, data: bytes) -> Picture:
    """Return the one object for this picture."""
    with _lock:
        if (picture := known_picture(digest)) is None:
            picture = _in_memory[_first_token(digest)] = Picture(digest, width, height, kind, data)
        return picture


def known_picture(digest: str) -> Picture | None:
    picture = _in_memory.get(_first_token(digest))
    return picture if picture and picture.digest == digest else None


def parts_of(text: str) -> list[str | Picture]:
    """Split a text at its pictures. No part is empty."""
    parts, start = list[str | Picture](), 0
    for match in LABEL.finditer(text):
        if (picture := known_picture(match[2])) and picture.label == match[0]:
            parts += [text[start : match.start()], picture]
            start = match.end()
    return list(filter(None, [*parts, text[start:]]))


def pictures_in(text: str) -> list[Picture]:
    return [part for part in parts_of(text) if isinstance(part, Picture)] if _in_memory else []


def holding_pictures(text: str) -> str:
    """Return a text in the form that keeps its pictures. An operation on strings gives a plain one."""
    if not (pictures := pictures_in(text)):
        return text
    illustrated = Illustrated(text)
    illustrated.pictures = pictures
    return illustrated


def joined_parts(parts: Sequence[str | Picture]) -> str:
    """Two texts are joined by a line break. What goes around a picture is the chat template's choice."""
    texts, follows_text = [], False
    for part in parts:
        texts.append("\n" * follows_text + part if isinstance(part, str) else part.label)
        follows_text = isinstance(part, str)
    return holding_pictures("".join(texts))


def without_pictures(text: str) -> str:
    """Return the text for a reader that is told only where a picture was."""
    return "".join(part if isinstance(part, str) else "(picture)" for part in parts_of(text))


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def is_picture_token(token: int) -> bool:
    return token >= FIRST_PICTURE_TOKEN


def picture_and_index(token: int) -> tuple[Picture, int]:
    index = token % 2**_INDEX_BITS
    return _in_memory[token - index], index


def outside_pictures(tokens: Sequence[int], cut: int) -> int:
    """Move a cut to the end of the picture that it would split, because its tokens may see each other."""
    for end in range(cut, cut + _LONGEST_UNCUT):
        if end >= len(tokens) or not is_picture_token(tokens[end]) or tokens[end] != tokens[end - 1] + 1:
            return end
    return cut


def pillow() -> Any:
    try:
        from PIL import Image
    except ModuleNotFoundError:
        raise TextEnvError("Pictures need Pillow. Install it with: pip install pillow") from None
    return Image


def _first_token(digest: str) -> int:
    return FIRST_PICTURE_TOKEN + (int(digest, 16) % (1 << _HASH_BITS) << _INDEX_BITS)
