"""What is slow to get, kept in the user's cache folder."""

import hashlib
import json
import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path

from ..extras import require
from . import indices
from .indices import Indices
from .sounding import Sounding

# The warning filters that MetPy is run under belong to the whole process.
_COMPUTING = threading.Lock()


def folder() -> Path:
    named = os.environ.get("TEXT_ENV_CACHE")
    path = Path(named or require("platformdirs", "platformdirs").user_cache_dir("text-env"), "forecast")
    path.mkdir(parents=True, exist_ok=True)
    return path


@lru_cache(2**16)
def computed(function: Callable[..., Indices], sounding: Sounding, *options: str) -> Indices:
    """`function(sounding, *options)`, stored under a hash of all that decides it."""
    digest = hashlib.sha256(repr((function.__name__, options)).encode() + _method())
    for value in vars(sounding).values():
        digest.update(repr(value).encode() if isinstance(value, float) else value.tobytes())
    path = folder() / f"{digest.hexdigest()[:32]}.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):  # the latter where a process was killed as it wrote
        with _COMPUTING:
            found = function(sounding, *options)
        path.write_text(json.dumps(found), encoding="utf-8")
        return found


@cache
def _method() -> bytes:
    try:
        return Path(indices.__file__).read_bytes() + version("metpy").encode()
    except ModuleNotFoundError:
        require("metpy", "metpy")
        raise
