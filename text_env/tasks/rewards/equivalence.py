"""Compares two mathematical expressions with math-verify, in a helper process.

math-verify limits its time with signals, which work only on the main thread, and rewards run on other
threads. Without a limit, an answer such as 9^{9^{9^9}} would hold the GIL and stop training.
"""

import faulthandler
import math
import os
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from threading import Lock
from typing import Any

from ...errors import TextEnvError, users_code

_SECONDS = 5.0
_IDLE_SECONDS = 60  # After this long the helper ends, so that it cannot outlive a killed command for good.
_DIGITS = 6
_LOCKS: dict[int, Lock] = {}  # A comparison that ends the helper must not take a waiting one with it.


@cache
def require_math_verify() -> None:
    if find_spec("math_verify") is None:
        raise TextEnvError('reward="math" needs math-verify. Install it with: pip install math-verify')


def is_equivalent(expected: str, prediction: str) -> bool:
    """Return whether two LaTeX expressions are equal. It is false if the comparison runs out of time."""
    from loky import BrokenProcessPool

    if not prediction or expected == prediction:
        return bool(prediction)
    compare = partial(_compare_in_time, expected, prediction, _SECONDS)
    with _LOCKS.setdefault(pid := os.getpid(), Lock()):  # A forked process gets its own lock and helper.
        try:
            future = _helper(pid).submit(compare)
        except BrokenProcessPool:  # The helper has ended since it was last used.
            _helper.cache_clear()
            future = _helper(pid).submit(compare)
        with suppress(BrokenProcessPool):
            return bool(future.result())
    return False


@cache
def _helper(_pid: int) -> Any:
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(max_workers=1, timeout=_IDLE_SECONDS, env={"PYTHONSAFEPATH": "1"})
    with users_code("Starting math-verify"):  # That must stop the run, and not score answers as wrong.
        pool.submit(_set_up).result()
    return pool


@cache
def _set_up() -> None:
    if hasattr(os, "setsid"):  # Otherwise Ctrl-C would end the helper, and a right answer would score 0.
        os.setsid()
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    _compare(r"\frac{x}{2}", "0.5x")  # The first comparison loads the parser, which has no time limit.


def _compare_in_time(expected: str, prediction: str, seconds: float) -> bool:
    _set_up()
    faulthandler.dump_traceback_later(seconds, exit=True)  # This ends the process even inside C code.
    try:
        return _compare(expected, prediction)
    except Exception:  # The model's answer may be anything.
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()


def _compare(*expressions: str) -> bool:
    from math_verify import parse, verify

    boxed = (f"\\boxed{{{text.removeprefix('$').removesuffix('$')}}}" for text in expressions)
    expected, prediction = (parse(text, parsing_timeout=None) for text in boxed)
    # math-verify rounds to a number of decimal places, at which all small numbers would be equal.
    places = _DIGITS
    with suppress(IndexError, TypeError, ValueError, OverflowError):  # It is 0, or not a real number.
        places += max(0, -math.ceil(math.log10(abs(float(expected[0])))))
    return bool(verify(expected, prediction, float_rounding=places, timeout_seconds=None))
