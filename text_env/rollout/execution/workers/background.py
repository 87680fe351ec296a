"""What happens at exit to the work that calls have left to threads and pools.

Python would wait for it without a limit, even for that of a call that ran out of time. Here that is
abandoned, and other work, such as saving results, gets some time to finish.
"""

import os
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, thread as executor_module, wait
from typing import Any

from ....errors import warn
from .scope import Scope

_EXIT_SECONDS = 60
_UNFINISHED: dict[Future[Any], tuple[Scope, Executor | None]] = {}


def finish_before_exit(work: Future[Any], scope: Scope, pool: Executor | None = None) -> None:
    _UNFINISHED[work] = scope, pool
    work.add_done_callback(lambda _: _UNFINISHED.pop(work, None))


def _at_exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    while wanted := [work for work, (scope, _) in _UNFINISHED.copy().items() if not scope.stopped.done()]:
        if wait(wanted, deadline - time.monotonic()).not_done:
            warn(
                f"Work that the task's code began in the background was stopped, {_EXIT_SECONDS} seconds "
                "after the end. Wait for it in the simulation's `close`, or run it on a daemon thread."
            )
            break
    for scope, pool in _UNFINISHED.copy().values():
        scope.stop()
        if isinstance(pool, ProcessPoolExecutor):
            for process in list((pool._processes or {}).values()):
                process.kill()
        for thread in threading.enumerate():
            if scope.has_thread(thread):
                _do_not_wait_for(thread)


def _do_not_wait_for(thread: threading.Thread) -> None:
    if queue := executor_module._threads_queues.pop(thread, None):  # type: ignore[attr-defined]
        queue.put(None)  # This ends a pool's thread once it is free.
    # Since Python 3.13, nothing releases a thread that is not a daemon.
    getattr(threading, "_shutdown_locks", set()).discard(getattr(thread, "_tstate_lock", None))


# The pools join their workers in hooks of this kind. They were imported first, so their hooks run later.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_UNFINISHED.clear)
