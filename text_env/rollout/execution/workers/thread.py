"""Runs a task's synchronous or asynchronous code on a thread, and stops it at its time limit."""

import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from threading import RLock, Thread, get_ident
from typing import Any

from greenlet import GreenletExit

from ....errors import users_code
from ..threads import Job, blocking, must_queue, serve
from .clock import SharedProcessor
from .event_loop import EventLoop, event_loop
from .scope import Scope
from .tracking import track
from .watchdog import WATCHDOG
from .worker import OutOfTime, Worker, unchanged

_POLL_SECONDS, _ASYNC_POLL_SECONDS, _UNWIND_SECONDS = 0.5, 0.05, 0.25
_QUICK_SECONDS = 0.001  # A call that takes longer lets the other episodes go on.
_GIL = SharedProcessor(lanes=1)


class ThreadWorker(Worker):
    """Runs one episode's calls in order on one thread, as resources such as SQLite connections require.

    The thread is a daemon, so an abandoned call never blocks exit. A ThreadPoolExecutor thread would.
    Without `threaded`, calls run on the caller's thread, where no time limit can apply.
    """

    def __init__(self, threaded: bool) -> None:
        super().__init__()
        self._threaded, self._lock, self._was_cut_short = threaded, RLock(), False
        self._jobs: SimpleQueue[Job | None] | None = None
        self._scope: Scope | None = None  # That of the running call.
        self._loop: EventLoop | None = None  # It is set while the call is awaited.
        self._cpu_clock: Callable[[], float] = _no_time
        if threaded:
            track()

    def run(
        self,
        function: Callable[[], Any],
        timeout: float | None,
        convert: Callable[[Any], Any] = unchanged,
        hook: str | None = None,
    ) -> Any:
        if must_queue():
            return blocking(partial(self.run, function, timeout, convert, hook))

        def call() -> Any:
            return value if inspect.isawaitable(value := function()) else convert(value)

        with users_code(hook, except_for=OutOfTime) if hook else nullcontext(), WATCHDOG.watching(timeout):
            if not self._threaded and not inspect.isawaitable(value := call()):
                return value
            self._scope = scope = Scope()
            try:
                if self._threaded:
                    value = self._run_on_thread(call, timeout, scope)
                if inspect.isawaitable(value):
                    return blocking(lambda: convert(self._await(value, timeout, scope)))
                return value
            finally:
                if self._scope is scope:
                    self._scope = self._loop = None

    def cpu_seconds(self) -> float:
        return self._cpu_clock()

    def is_held_up(self, limit: float) -> bool:
        loop, scope = self._loop, self._scope
        return bool(loop and scope and loop.holds_up(scope, limit))

    def abandon(self) -> bool:
        """Stop the running call without waiting for it, and return whether there was one."""
        with self._lock:
            if (scope := self._scope) is None:
                return self._was_cut_short
            if not self._stop(scope):
                self.close()
            return True

    def close(self) -> None:
        """Let the thread end once it is idle. Later calls get a new one."""
        with self._lock:
            if self._jobs is not None:
                self._jobs.put(None)
            self._jobs = None

    def _stop(self, scope: Scope) -> bool:
        """Stop a call, and return whether it was being awaited, which leaves the thread free."""
        with self._lock:
            loop = self._loop
            if not scope.stopped.done():
                self.abandoned.append(scope)
                scope.stop()
                if loop:
                    loop.unblock(scope)
            return loop is not None

    def _run_on_thread(self, function: Callable[[], Any], timeout: float | None, scope: Scope) -> Any:
        clocks: dict[str, Callable[[], float]] = {"charged": _no_time}  # They start when the thread does.

        def timed() -> Any:
            self._cpu_clock = clocks["cpu"] = _cpu_clock_of_this_thread()
            with _GIL.stopwatch(clocks["cpu"]) as clocks["charged"]:
                return scope.run(function)

        with self._lock:
            if self._jobs is None:
                self._jobs = SimpleQueue()
                Thread(target=serve, args=(self._jobs,), daemon=True).start()
            self._jobs.put((timed, future := Future[Any]()))

        def result() -> Any:
            try:
                return self._result(future, timeout, scope, lambda: clocks["charged"](), _POLL_SECONDS)
            except OutOfTime:
                # A call that unwinds leaves its thread to the next one, which may need what was opened there.
                if not wait([future], _UNWIND_SECONDS).done:
                    self.close()
                raise

        try:
            with suppress(TimeoutError):
                future.exception(min(timeout or _QUICK_SECONDS, _QUICK_SECONDS))
            return future.result() if future.done() and not scope.stopped.done() else blocking(result)
        except (KeyboardInterrupt, GreenletExit):
            if scope.stopped.done() or not future.done():
                self._was_cut_short = True
                self._stop(scope)
                self.close()
            raise
        finally:
            if "cpu" in clocks:
                _GIL.stop(clocks["cpu"])

    def _await(self, value: Awaitable[Any], timeout: float | None, scope: Scope) -> Any:
        """Await `value`. It is not charged for the time in which other calls hold the event loop."""
        self._loop = loop = event_loop()
        seconds, last = 0.0, time.monotonic()

        def charged() -> float:
            nonlocal seconds, last
            interval, last = time.monotonic() - last, time.monotonic()
            seconds += 0 if loop.holds_up(scope, timeout or 0) else interval
            return seconds

        return self._result(loop.start(value, scope), timeout, scope, charged, _ASYNC_POLL_SECONDS)

    def _result(
        self,
        future: Future[Any],
        timeout: float | None,
        scope: Scope,
        charged: Callable[[], float],
        poll: float,
    ) -> Any:
        """Wait for `future` until the seconds that are `charged` to it reach `timeout`."""
        ends = partial(wait, [future, scope.stopped], return_when=FIRST_COMPLETED)
        try:
            interval = timeout and min(timeout, poll)
            while not ends(interval).done and timeout and (left := timeout - charged()) > 0:
                interval = min(max(left, 0.01), poll)
        finally:
            if not future.done():  # The call timed out, or the wait was interrupted.
                self._stop(scope)
        if scope.stopped.done():
            raise OutOfTime
        return future.result()


def _no_time() -> float:
    return 0.0


def _cpu_clock_of_this_thread() -> Callable[[], float]:
    """Return a clock that other threads can read. macOS has none, so there a call pays for all waiting."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return _no_time
    clock, seconds = time.pthread_getcpuclockid(get_ident()), 0.0

    def read() -> float:
        nonlocal seconds
        with suppress(OSError):  # An interrupted thread may have ended already.
            seconds = time.clock_gettime(clock)
        return seconds

    return read
