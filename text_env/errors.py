"""Mistakes that a user can mend, and the wording that they share."""

import difflib
import errno
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class TextEnvError(ValueError):
    """A mistake in a setting, a task or a reward. The message names the cause and stands on its own."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


def unknown(kind: str, name: str, known: Iterable[str]) -> TextEnvError:
    """An error for a name that is not among `known`, with the nearest one or else the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        hint = f"Did you mean '{nearest[0]}'?"
    elif len(choices) > 12:
        hint = "See --help for the choices."
    else:
        hint = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    return TextEnvError(f"Unknown {kind} '{name}'. {hint}")


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception from a user's code into one message that gives its file and line."""
    try:
        yield
    except TextEnvError:
        raise
    except (Exception, SystemExit) as error:
        libraries = [str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib"))]
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith("<")
            and not any(Path(frame.filename).is_relative_to(folder) for folder in libraries)
        ]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise TextEnvError(f"{what} raised {type(error).__name__}: {error}{place}") from error


def explained(error: BaseException) -> TextEnvError | None:
    """A full disk or a lack of memory as a message. Libraries give them as errors of many classes."""
    if isinstance(error, TextEnvError):
        return error
    text = str(error).lower()
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or any(
        words in text for words in ("no space left", "quota exceeded", "not enough space", "file too large")
    ):
        return TextEnvError(
            "The disk is full. Free some space, and resume; --save_total_limit and --max_transcript_mb save "
            "some."
        )
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return TextEnvError("Out of memory. Lower --pack_tokens, --cache_tokens or --max_length, and resume.")
    return None


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (clear := explained(error)) is None or clear is error:
            raise
        raise clear from error
