"""Mistakes that a user can mend, and the wording that they share."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class TextEnvError(ValueError):
    """A mistake in a setting, a task or a reward. The message names the cause and stands on its own."""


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
