"""The single event loop of all async task code. A client that calls share works only on its first loop."""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from threading import Event, Lock, Thread
from typing import Any
from weakref import WeakKeyDictionary

from ....errors import TextEnvError
from .scope import CURRENT, Scope, Stopped, interrupt
from .tracking import is_users_file

_BLOCKED_SECONDS, _GRACE_SECONDS = 0.25, 10
_MAX_THREADS = 4096  # With the default of a few, `asyncio.to_thread` calls that hang would starve the rest.
_LOCK = Lock()


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        self._loop.set_task_factory(self._new_task)
        self._owners = WeakKeyDictionary[asyncio.Task[Any], Scope]()
        self._calls: set[Scope] = set()
        self._probe: tuple[Any, float, Event] = None, time.monotonic(), self._ping()
        self._thread = Thread(target=self._run_forever, daemon=True)
        self._thread.start()

    def start(self, value: Awaitable[Any], scope: Scope) -> Future[Any]:
        async def awaited() -> Any:
            task = asyncio.current_task()
            assert task is not None
            CURRENT.set(scope)
            self._owners[task] = scope
            scope.add_task(task)
            self._calls.add(scope)
            try:
                return await value
            except (SystemExit, Stopped) as error:  # The first would stop the loop.
                raise RuntimeError(f"exited with {getattr(error, 'code', 'an interruption')}") from None
            finally:
                self._calls.discard(scope)

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop)

    def holds_up(self, scope: Scope, limit: float) -> bool:
        """Whether a call cannot go on because of others. Raise if they will never let it."""
        task = asyncio.current_task(self._loop)
        owner = task and self._owners.get(task)
        if self._probe[0] is not task or self._probe[2].is_set():
            self._probe = task, time.monotonic(), self._ping()
        will_be_stopped = owner and owner in self._calls and not owner.stopped.done()
        if not will_be_stopped and time.monotonic() - self._probe[1] > 2 * limit + _GRACE_SECONDS:
            _cached_event_loop.cache_clear()
            raise TextEnvError(
                "An async tool or program blocks the event loop that all of them share, and cannot be "
                "interrupted. Await what it waits for, wrap that in `asyncio.to_thread`, or define it with "
                "a plain `def`."
            )
        return scope not in self._calls or (task is not None and owner is not scope)

    def unblock(self, scope: Scope) -> None:
        """Interrupt the loop if this scope holds it. Code that never awaits cannot be cancelled."""
        if not self._ping().wait(_BLOCKED_SECONDS):
            task = asyncio.current_task(self._loop)
            if task is not None and self._owners.get(task) is scope:
                interrupt(self._thread.ident or 0)

    def _ping(self) -> Event:
        responded = Event()
        self._loop.call_soon_threadsafe(responded.set)
        return responded

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if scope := CURRENT.get():
            self._owners[task] = scope
            if hasattr(coroutine, "cr_code") and is_users_file(coroutine.cr_code.co_filename):
                scope.add_task(task)
        return task

    def _run_forever(self) -> None:
        while True:
            with suppress(Stopped):
                self._loop.run_forever()


_cached_event_loop = cache(EventLoop)


def event_loop() -> EventLoop:
    with _LOCK:  # Without the lock, threads that arrive together would each create a loop.
        return _cached_event_loop()
