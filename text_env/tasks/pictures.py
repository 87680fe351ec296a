"""Recognises the values that are pictures, and reads them within the limits on their size."""

import base64
import hashlib
import io
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..records.picture import FORMATS, Picture, joined_parts, known_picture, pillow, shared_picture
from .data.cells import BadCell

MAX_PIXELS, MAX_BYTES = 4096 * 4096, 20_000_000
_LONGEST_ARRAY = 1000  # A smaller array of bytes is shown as numbers.
_SIGNATURE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)  # These are EXIF's codes for a photo that lies on its side.


def is_picture(value: Any) -> bool:
    """Whether a value is a Pillow image, a figure, a frame of bytes or the contents of an image file."""
    kind = type(value)
    if isinstance(value, Mapping):  # This is how `datasets` stores an image.
        return value.keys() == {"bytes", "path"} and is_picture(value["bytes"])
    if isinstance(value, bytes):
        return bool(_SIGNATURE.match(value))
    if hasattr(kind, "getpixel") or hasattr(kind, "savefig"):
        return True
    if hasattr(kind, "_repr_png_") or hasattr(kind, "_repr_jpeg_"):
        return str(value).startswith("<")  # A formula can be drawn too, but has a text of its own.
    shape = tuple(value.shape) if str(getattr(value, "dtype", "")).endswith("uint8") else ()
    return len(shape) == 3 and shape[2] in (1, 3, 4) and math.prod(shape) > _LONGEST_ARRAY


def illustrated(value: Any) -> str | None:
    """Return the text of a picture, or of a list of texts and pictures. Any other value has none."""
    parts = value if isinstance(value, list | tuple) else [value]
    pictures = [not isinstance(part, str | int | float) for part in parts]
    if not any(pictures) or not all(is_picture(part) for part, p in zip(parts, pictures, strict=True) if p):
        return None
    return joined_parts(
        [read_picture(part) if p else str(part) for part, p in zip(parts, pictures, strict=True)]
    )


def read_picture(value: Any) -> Picture:
    """Read a value for which `is_picture` holds."""
    if isinstance(value, Mapping | bytes):
        return from_file(value if isinstance(value, bytes) else value["bytes"])
    if hasattr(value, "getpixel"):
        return _from_image(value)
    if hasattr(value, "savefig"):
        value = getattr(value, "figure", value)  # seaborn's grids contain a figure.
        check_pixels(*(int(side * value.dpi) for side in value.get_size_inches()))
        value.savefig(file := io.BytesIO(), format="png", dpi=value.dpi, metadata={"Software": None})
        return from_file(file.getvalue())
    if hasattr(value, "dtype"):
        check_pixels(value.shape[1], value.shape[0])
        frame = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        return _from_image(pillow().fromarray(frame[..., 0] if frame.shape[2] == 1 else frame))
    drawn = (getattr(value, name)() for name in ("_repr_png_", "_repr_jpeg_") if hasattr(value, name))
    data = next(filter(None, drawn), b"")
    data = data[0] if isinstance(data, tuple) else data
    return from_file(base64.b64decode(data) if isinstance(data, str) else data)


def from_base64(text: str) -> Picture:
    check_bytes(len(text) * 3 // 4)
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise BadCell("has a picture whose data is not base64") from None
    return from_file(data)


def from_file(data: bytes) -> Picture:
    """Only the header is read here. The file is kept as it is."""
    check_bytes(len(data))
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            pillow().open(io.BytesIO(data), formats=FORMATS) as image,
        ):
            check_pixels(*image.size)
            # Pillow decodes a whole PNG file to look for its orientation, unless that came before the pixels.
            is_turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _TURNED
            width, height = image.size[::-1] if is_turned else image.size
            kind = "jpeg" if image.format == "MPO" else image.format.lower()
    except pillow().DecompressionBombError:
        raise BadCell(f"has a picture of more than {MAX_PIXELS:,} pixels") from None
    except OSError:
        raise BadCell(f"has a picture that is damaged, or is not one of: {', '.join(FORMATS)}") from None
    return shared_picture(_digest(data), width, height, kind, data)


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadCell(
            f"has a picture of {width}x{height} pixels, but the range is 1 to {MAX_PIXELS:,} pixels"
        )


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise BadCell(f"has a picture of {size:,} bytes, but the limit is {MAX_BYTES:,}")


def _from_image(image: Any) -> Picture:
    """The hash is that of the pixels, so that it does not depend on the version of a compressor."""
    from PIL.ImageOps import exif_transpose

    check_pixels(*image.size)
    if image.mode in ("F", "I"):
        raise BadCell(f"has a picture of mode {image.mode}, whose range is unknown. Convert it to RGB")
    try:
        image = exif_transpose(image)
    except OSError as error:
        raise BadCell(f"has a picture that is damaged: {error}") from None
    if image.mode != "I;16":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if known := known_picture(digest := _digest(f"{image.mode}{image.size}".encode() + image.tobytes())):
        return known
    image.save(file := io.BytesIO(), "PNG")
    return shared_picture(digest, image.width, image.height, "png", file.getvalue())


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
