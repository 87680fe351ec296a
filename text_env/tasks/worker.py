"""Runs users' code, sync or async, where the rollout can stop waiting for it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any

_Job = tuple[Callable[[], Any], Future[Any]]


class OutOfTime(Exception):
    """A call was abandoned. Distinct from a TimeoutError that the call itself raises."""


class Worker:
    """Runs one episode's calls in order, on one thread, as resources such as SQLite connections need.

    The thread is a daemon, so an abandoned call never blocks exit; ThreadPoolExecutor's would.
    """

    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._jobs: SimpleQueue[_Job | None] | None = None

    def run(self, function: Callable[[], Any], timeout: float | None = None) -> Any:
        value = self._result(self._submit(function), timeout) if self._threaded else function()
        if inspect.isawaitable(value):
            value = self._result(asyncio.run_coroutine_threadsafe(_await(value), _event_loop()), timeout)
        return value

    def close(self) -> None:
        """Let the thread end once it is idle. A later call gets a new one."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            Thread(target=_serve, args=(self._jobs,), daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        return future

    def _result(self, future: Future[Any], timeout: float | None) -> Any:
        try:
            if not wait([future], timeout).done:
                raise OutOfTime
        finally:
            if not future.done():  # out of time, or interrupted
                future.cancel()
                self.close()
        return future.result()


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        function, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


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
