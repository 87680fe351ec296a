"""Adds the processes and threads that a call starts to its scope.

Python has no hook for that, so the standard library's functions are wrapped. Outside a call of the task's
code, each wrapper only passes its arguments on.
"""

import inspect
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache, partial, wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from weakref import WeakKeyDictionary

from .background import finish_before_exit
from .scope import CURRENT, Scope, Stopped
from .watchdog import WATCHDOG

_POPEN = inspect.signature(subprocess.Popen.__init__)
_LIBRARIES = str(Path(__file__).parents[3]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
_ONCE = Lock()
_POOL_CREATORS = WeakKeyDictionary[ProcessPoolExecutor, Scope]()


def track() -> None:
    """Install the wrappers, unless that has been done."""
    if _ONCE.acquire(blocking=False):
        _wrap(subprocess.Popen, "__init__", _popen)
        _wrap(os, "system", _system)
        _wrap(BaseProcess, "start", _start_process)
        _wrap(Thread, "__init__", _create_thread)
        _wrap(Thread, "start", _start_thread)
        _wrap(ThreadPoolExecutor, "submit", _submit)
        _wrap(ProcessPoolExecutor, "__init__", _create_process_pool)
        _wrap(ProcessPoolExecutor, "submit", _submit_to_process)


@cache
def is_users_file(name: str) -> bool:
    """A thread or an async task that a library starts, such as a client's, may serve other calls too."""
    return not any(Path(name).is_relative_to(folder) for folder in _LIBRARIES)


def _wrap(owner: Any, name: str, in_scope: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if (scope := CURRENT.get()) is None:
            return original(*arguments, **keywords)
        return in_scope(scope, original, *arguments, **keywords)

    setattr(owner, name, wrapper)


def _popen(scope: Scope, original: Any, /, *arguments: Any, **keywords: Any) -> None:
    bound = _POPEN.bind(*arguments, **keywords)
    environment = bound.arguments.get("env")
    bound.arguments["env"] = {**(os.environ if environment is None else environment), **scope.mark()}
    original(*bound.args, **bound.kwargs)
    scope.add_process(bound.arguments["self"].pid)


def _system(scope: Scope, _original: Any, command: Any) -> int:
    code = subprocess.call(command, shell=True, close_fds=False)
    return code if os.name == "nt" else code << 8 if code >= 0 else -code  # It is a wait status on POSIX.


def _start_process(scope: Scope, original: Any, process: BaseProcess) -> None:
    scope.mark()
    token = CURRENT.set(None)  # A forked process would inherit the scope, and helpers serve all processes.
    try:
        original(process)
    finally:
        CURRENT.reset(token)
    scope.add_process(process.pid or 0)


def _create_thread(_scope: Scope, original: Any, thread: Thread, /, *arguments: Any, **keywords: Any) -> None:
    """A thread would be a daemon only because the one that runs the call is, and its work would be lost."""
    if keywords.get("daemon") is None and is_users_file(sys._getframe(2).f_code.co_filename):
        keywords["daemon"] = False
    original(thread, *arguments, **keywords)


def _start_thread(scope: Scope, original: Any, thread: Thread) -> None:
    if thread.ident is not None or not is_users_file(sys._getframe(2).f_code.co_filename):
        original(thread)
        return
    work, is_awaited = Future[None](), not thread.daemon
    thread.daemon = True  # Python must not wait for it if the call runs out of time.
    thread.run = partial(_run_quietly, scope, thread.run, work)  # type: ignore[method-assign]
    original(thread)
    if is_awaited:
        finish_before_exit(work, scope)


def _run_quietly(scope: Scope, function: Callable[[], Any], work: Future[None]) -> None:
    try:
        with suppress(Stopped):
            scope.run(function)
    finally:
        work.set_result(None)


def _submit(
    scope: Scope, original: Any, pool: ThreadPoolExecutor, function: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """A pool may be shared, so only the work belongs to the scope. `asyncio.to_thread` comes here too."""
    future = original(pool, scope.run, partial(function, *arguments, **keywords))
    finish_before_exit(future, scope)
    return future


def _create_process_pool(
    scope: Scope, original: Any, pool: ProcessPoolExecutor, /, *arguments: Any, **keywords: Any
) -> None:
    original(pool, *arguments, **keywords)
    _POOL_CREATORS[pool] = scope


def _submit_to_process(
    scope: Scope, original: Any, pool: ProcessPoolExecutor, /, *arguments: Any, **keywords: Any
) -> Any:
    """A shared pool starts its workers for whichever call comes first, and breaks if one is killed."""
    if _POOL_CREATORS.get(pool) is scope:
        return original(pool, *arguments, **keywords)
    known = set(pool._processes or ())
    future = Context().run(original, pool, *arguments, **keywords)
    for pid in set(pool._processes or ()) - known:
        WATCHDOG.outlive(pid)
    finish_before_exit(future, scope, pool)
    return future
