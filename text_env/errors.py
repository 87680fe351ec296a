"""Errors that a user can fix, the functions that build their messages, and warnings."""

import difflib
import errno
import logging
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .formatting import printable
from .masking import masked


class TextEnvError(ValueError):
    """A mistake in a setting, a task or a reward. The message explains it without a traceback."""

    def __str__(self) -> str:
        """A message may quote the user's code or a server, so its passwords and keys are masked."""
        return masked(super().__str__())


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM or SIGHUP, so that they stop a run as Ctrl-C does. Its argument is the signal."""


def unknown(kind: str, name: str, known: Iterable[str]) -> TextEnvError:
    """Return an error for a name that is not in `known`. It suggests a close match, or lists the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        hint = f"Did you mean '{nearest[0]}'?"
    elif len(choices) > 12:
        hint = "See --help for the choices."
    else:
        hint = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return TextEnvError(f"Unknown {kind} '{name}'. {hint}")


@contextmanager
def users_code(what: str, except_for: type[Exception] = TextEnvError) -> Iterator[None]:
    """Convert an exception from the user's code into a `TextEnvError` that gives the file and the line."""
    try:
        yield
    except (TextEnvError, except_for):
        raise
    except (Exception, SystemExit) as error:
        libraries = [str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib"))]
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith("<")
            and not any(Path(frame.filename).is_relative_to(folder) for folder in libraries)
        ]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise TextEnvError(
            f"{what} raised {type(error).__name__}: {error}{location}{thread_hint(str(error))}"
        ) from error


def thread_hint(message: str) -> str:
    """Return advice to append to an error's message, if the error comes from running on the wrong thread."""
    if not re.search(r"main thread|same thread|no current event loop in thread", message, re.IGNORECASE):
        return ""
    return " This code needs the main thread. Pass --tool_mode process, or --tool_timeout none."


def explained(error: BaseException) -> TextEnvError | None:
    """Return a `TextEnvError` for a full disk or a lack of memory, and None for an unrecognised error.

    It also looks at the error's text, because libraries use many exception classes for these failures.
    """
    if isinstance(error, TextEnvError):
        return error
    text = str(error).lower()
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or any(
        words in text for words in ("no space left", "quota exceeded", "not enough space", "file too large")
    ):
        return TextEnvError(
            "The disk is full. Free some space, and resume the run. To use less space, set "
            "--save_total_limit and --max_transcript_mb."
        )
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return TextEnvError("Out of memory. Lower --pack_tokens, --cache_tokens or --max_length, and resume.")
    return None


@contextmanager
def explaining() -> Iterator[None]:
    """Raise a full disk or a lack of memory as a `TextEnvError`. Other errors pass through unchanged."""
    try:
        yield
    except Exception as error:
        if (explanation := explained(error)) is None or explanation is error:
            raise
        raise explanation from error


def warn(message: str) -> None:
    """Log a warning. It may quote a file, a model or a server, so a terminal must not act on any of it."""
    logging.getLogger("text_env").warning(printable(message))


class Notices:
    """Warnings that are given once per run, however many episodes they apply to."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def give(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(text)
