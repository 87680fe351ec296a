"""Runs users' code, sync or async, where the rollout can stop waiting for it."""

import asyncio
import ctypes
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any

_Job = tuple[Callable[[], Any], Future[Any]]


class OutOfTime(Exception):
    """A call was abandoned. Distinct from a TimeoutError that the call itself raises."""


class _Abandoned(BaseException):
    """Raised inside an abandoned call."""


class Worker:
    """Runs one episode's calls in order, on one thread, as resources such as SQLite connections need.

    The thread is a daemon, so an abandoned call never blocks exit; ThreadPoolExecutor's would.
    """

    def __init__(self, threaded: bool) -> None:
        self.abandoned: list[Thread] = []
        self._threaded = threaded
        self._serving: tuple[Thread, SimpleQueue[_Job | None]] | None = None

    def run(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        value = self._result(self._submit(function), timeout, self._abandon) if self._threaded else function()
        if inspect.isawaitable(value):
            value = self._result(asyncio.run_coroutine_threadsafe(_await(value), _event_loop()), timeout)
        return value

    def close(self) -> None:
        """Let the thread end once it is idle. A later call gets a new one."""
        serving, self._serving = self._serving, None
        if serving is not None:
            serving[1].put(None)

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._serving is None:
            jobs = SimpleQueue[_Job | None]()
            self._serving = Thread(target=_serve, args=(jobs,), daemon=True), jobs
            self._serving[0].start()
        future: Future[Any] = Future()
        self._serving[1].put((function, future))
        return future

    def _result(self, future: Future[Any], timeout: float | None, give_up: Callable[[], Any] = bool) -> Any:
        try:
            if not wait([future], timeout).done:
                raise OutOfTime
        finally:
            if not future.done():  # out of time, or interrupted
                future.cancel()
                give_up()
        return future.result()

    def _abandon(self) -> None:
        """A loop that ran on would hold the GIL, and slow every token after it. So it is interrupted.

        That reaches Python code only: a call that waits in C goes on until it returns.
        """
        if self._serving is not None:
            thread = self._serving[0]  # alive until `close`, so its id is no other thread's
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
            )
            self.abandoned.append(thread)
            self.close()


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    with suppress(_Abandoned):
        while job := jobs.get():
            function, future = job
            if future.set_running_or_notify_cancel():
                try:
                    value = function()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)


async def _await(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # would stop the loop that all tools share
        raise RuntimeError(f"exited with {error.code}") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all async tools, since a client that they share is tied to the loop it first ran on."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
