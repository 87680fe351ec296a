"""A call of the task's code together with all that it has started, so that they can be stopped together."""

import asyncio
import ctypes
import linecache
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from threading import Lock, Thread, get_ident
from types import FrameType
from typing import Any, TypeVar

import psutil

from .descendants import kill_all
from .watchdog import WATCHDOG

Result = TypeVar("Result")
CURRENT = ContextVar["Scope | None"]("scope", default=None)
"""The scope that the running code belongs to. Async tasks inherit it."""
_NUMBERS = count()


class Stopped(BaseException):
    """Raised in the threads of a scope that is stopped. If the code swallows it, it is raised again."""

    def __del__(self) -> None:
        frames, frame = list[FrameType](), sys._getframe().f_back
        while frame and frame.f_code is not Scope.run.__code__:
            frames.append(frame)
            frame = frame.f_back
        if frame and frames and frame.f_locals["self"].stopped.done():
            for inner in frames:
                inner.f_trace = _raise_at_next_line
            sys.settrace(lambda *_: None)


def _raise_at_next_line(frame: FrameType, event: str, _argument: Any) -> Any:
    # Python returns to a `with` line to leave the block, which may release a lock.
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    if event == "line" and not line.lstrip().startswith("with "):
        raise Stopped
    return _raise_at_next_line


class Scope:
    """The threads, async tasks and processes that work for one call. `tracking.py` adds them."""

    def __init__(self) -> None:
        self.stopped = Future[None]()
        self._number, self._lock = str(next(_NUMBERS)), Lock()
        self._threads: set[int] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._processes: list[psutil.Process] = []
        self._has_marked = False

    @property
    def is_running(self) -> bool:
        return bool(self._threads or self._tasks)

    def has_thread(self, thread: Thread) -> bool:
        return thread.ident in self._threads

    def run(self, function: Callable[[], Result]) -> Result:
        """Call `function` on this thread, which belongs to the scope until it returns."""
        outer = CURRENT.get()
        try:
            try:
                with self._lock:
                    self._raise_if_stopped()
                    self._threads.add(get_ident())
                CURRENT.set(self)
                return function()
            finally:
                self._leave(outer)
        except Stopped:  # It may have arrived during the first attempt.
            self._leave(outer)
            sys.settrace(None)
            raise

    def add_task(self, task: "asyncio.Task[Any]") -> None:
        with self._lock:
            self._tasks.add(task)
            task.add_done_callback(self._remove_task)
            if self.stopped.done():
                task.cancel()

    def mark(self) -> dict[str, str]:
        """Return the environment variable for a process that is about to start. Its own ones inherit it."""
        self._raise_if_stopped()
        if not self._has_marked:
            self._has_marked = True
            WATCHDOG.outlive()
        return {WATCHDOG.variable: self._number}

    def add_process(self, pid: int) -> None:
        WATCHDOG.outlive(pid)
        with suppress(psutil.Error):
            self._processes = [*filter(psutil.Process.is_running, self._processes), psutil.Process(pid)]

    def stop(self) -> None:
        """Interrupt the threads, cancel the tasks and kill the processes.

        A thread that waits in C code is interrupted when that returns, before it runs any more Python code.
        """
        with self._lock:
            if not self.stopped.done():
                self.stopped.set_result(None)
                for thread in self._threads:
                    interrupt(thread)
                for task in self._tasks:
                    task.get_loop().call_soon_threadsafe(task.cancel)
        if self._has_marked:
            kill_all(self._processes, WATCHDOG.variable, self._number)

    def _raise_if_stopped(self) -> None:
        if self.stopped.done():
            raise Stopped

    def _leave(self, outer: "Scope | None") -> None:
        CURRENT.set(outer)
        with self._lock:
            self._threads.discard(get_ident())

    def _remove_task(self, task: "asyncio.Task[Any]") -> None:
        with self._lock:
            self._tasks.discard(task)


def interrupt(thread: int) -> None:
    """Raise `Stopped` in the thread that has this id."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stopped))
