"""Running blocking calls concurrently."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import Any, TypeVar
from weakref import finalize

import greenlet

Item = TypeVar("Item")
Result = TypeVar("Result")
Job = tuple[Callable[[], Any], Future[Any]]


class ThreadPool:
    """Runs at most `size` functions at once. With a size of 1, it runs them on the caller's thread.

    The threads are daemons, so that Ctrl-C does not wait for them, as it would with ThreadPoolExecutor.
    """

    def __init__(self, size: int) -> None:
        self.is_serial = size == 1
        self._jobs, self._idle, self._unstarted = SimpleQueue[Job | None](), Semaphore(0), Semaphore(size)
        self._unfinished: set[Future[Any]] = set()
        finalize(self, self._jobs.put, None)

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def submit(self, function: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        if self.is_serial:
            future.set_result(function())
        else:
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
            self._jobs.put((function, future))
            if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
                Thread(target=serve, args=(self._jobs, self._idle.release), daemon=True).start()
        return future

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to every item. After an error, the items that have not started are skipped."""
        futures = [self.submit(partial(function, item)) for item in items]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            running = cancel_all(futures)
        return [future.result() for future in running]


class QuickJob(greenlet.greenlet):  # type: ignore[misc]
    """A job that runs on the scheduler's thread, and gives only its long waits to a pool.

    Most calls of a simulation take microseconds. Waking a thread of the pool for each, which then competes
    with all the others for the GIL, would take far longer than the call.
    """

    def __init__(self, function: Callable[[], Any], pool: ThreadPool) -> None:
        super().__init__(function)
        self.pool = pool


def blocking(function: Callable[[], Result]) -> Result:
    """Call a function that may wait for long. In a `QuickJob`, the other episodes go on meanwhile."""
    if not isinstance(job := greenlet.getcurrent(), QuickJob):
        return function()
    future: Future[Result] = job.parent.switch(function)
    return future.result()


def awaiting(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Have the episode await a coroutine for its `QuickJob`.

    Anywhere else, the coroutine must not suspend.
    """
    if isinstance(job := greenlet.getcurrent(), QuickJob):
        future: Future[Result] = job.parent.switch(coroutine)
        return future.result()
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    raise RuntimeError("A coroutine was suspended outside an episode.")


def must_queue() -> bool:
    """Whether this is a `QuickJob` whose pool has work, so that only the pool can limit the concurrency."""
    return isinstance(job := greenlet.getcurrent(), QuickJob) and not job.pool.is_idle


def serve(jobs: SimpleQueue[Job | None], on_idle: Callable[[], None] = lambda: None) -> None:
    """Run the jobs of a queue until it has a None, which also ends any other thread that serves it."""
    while job := jobs.get():
        fulfil(job[1], job[0])
        del job  # An idle thread must not keep an episode, or its own pool, alive.
        on_idle()
    jobs.put(None)


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Call a function that only waits. Its future can be cancelled even while it runs."""
    future, running = Future[Result](), Future[Result]()
    running.add_done_callback(lambda _: fulfil(future, running.result))
    Thread(target=fulfil, args=(running, function), daemon=True).start()
    return future


def fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    """Run `function` and put its result or its exception in `future`, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def cancel_all(futures: Iterable[Future[Any]]) -> list[Future[Any]]:
    """Cancel the futures that have not started, and return the others."""
    return [future for future in futures if not future.cancel()]
