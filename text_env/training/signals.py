"""Handling Ctrl-C, SIGTERM and SIGHUP. They interrupt a run, except during work that has to finish."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import Terminated
from ..models.distributed.collectives import WHILE_WAITING

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SHORT_WAIT_SECONDS = 2  # `accelerate launch` sends SIGKILL 5 seconds after SIGTERM.
_LONG_WAIT_SECONDS = 300


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside this block, the first signal raises KeyboardInterrupt and later ones are ignored."""
    with _handled_by(_interrupt):
        yield


@contextmanager
def deferred(notify: Callable[[], None] | None = None) -> Iterator[None]:
    """Delay any signal until this block ends.

    Pass `notify` for long work, without which no checkpoint can be saved. It is called at the first signal.
    """

    def on_first() -> None:
        # Ctrl-C also stops the reader of a pipe, and rich exits when it writes to a broken pipe.
        with suppress(Exception, SystemExit):
            if notify:
                notify()

    is_inside_other_hold = bool(WHILE_WAITING)
    with (held := Postponed(on_first, can_save_alone=not (notify or is_inside_other_hold))).active():
        yield
    if held.number:
        signal.raise_signal(held.number)


class Postponed:
    """Holds a signal back, for example until all processes can act on it together.

    Another process may have stalled, so a signal also limits each wait for one. The limit is short if this is
    the main process and it `can_save_alone`, or if the user repeats the signal.
    """

    def __init__(self, on_first: Callable[[], None], can_save_alone: bool = False) -> None:
        self.number = 0
        """The first signal that has arrived, or 0."""
        self._on_first, self._can_save_alone = on_first, can_save_alone
        self._first_time = self._last_time = 0.0

    @contextmanager
    def active(self) -> Iterator[None]:
        WHILE_WAITING.append(self._limit_wait)
        try:
            with _handled_by(self._receive):
                yield
        finally:
            WHILE_WAITING.remove(self._limit_wait)

    def pending(self) -> tuple[int, bool]:
        return self.number, signal.getsignal(signal.SIGINT) != self._receive

    def deliver(self, number: int) -> None:
        _interrupt(number, None)

    def _receive(self, number: int, _frame: Any) -> None:
        self._last_time = time.monotonic()
        if not self.number:
            self.number, self._first_time = number, self._last_time
            self._on_first()

    def _limit_wait(self, seconds: float, is_main: bool) -> None:
        # A launcher repeats a signal at once. Only a later one is the user's.
        is_repeated = self._last_time - self._first_time > _SHORT_WAIT_SECONDS
        is_short = is_repeated or (is_main and self._can_save_alone)
        waited = min(seconds, time.monotonic() - self._first_time)
        if self.number and waited > (_SHORT_WAIT_SECONDS if is_short else _LONG_WAIT_SECONDS):
            self.deliver(self.number)


def interruption(number: int) -> KeyboardInterrupt:
    """Return the exception with which a signal stops a command."""
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)


def _interrupt(number: int, _frame: Any) -> None:
    # A launcher forwards a signal that the terminal has already sent. The second must not interrupt the save.
    for ignored in _active_signals():
        signal.signal(ignored, lambda *_: None)
    raise interruption(number)


def _active_signals() -> list[int]:
    """Only the main thread can handle signals. Under nohup, SIGHUP is ignored and must stay so."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) is not signal.SIG_IGN]


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _active_signals()}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
