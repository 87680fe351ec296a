"""Ctrl-C and SIGTERM, which both interrupt a run unless it is in the middle of something that must end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import Terminated


@contextmanager
def interruptible() -> Iterator[None]:
    with _handled_by(_interrupt):
        yield


@contextmanager
def deferred(notify: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A signal that comes inside is acted on at the end. `notify` is called at the first."""
    received: list[int] = []

    def receive(number: int, _frame: Any) -> None:
        received.append(number)
        if len(received) == 1:
            # Ctrl-C also ends a pipe's reader, and rich exits when it writes to a broken pipe.
            with suppress(Exception, SystemExit):
                notify()

    with _handled_by(receive):
        yield
    if received:
        signal.raise_signal(received[0])


def _interrupt(number: int, _frame: Any) -> None:
    # Launchers pass on a signal that the terminal has sent already. A second must not break off the saving.
    for own in signal.SIGINT, signal.SIGTERM:
        signal.signal(own, lambda *_: None)
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in before.items():
            signal.signal(number, own)
