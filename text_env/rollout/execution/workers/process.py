"""Runs each episode's task code in a worker process, where a time-out or a crash cannot harm the run."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import finalize

import cloudpickle
import loky
import psutil
from loky.process_executor import BrokenProcessPool, ShutdownExecutorError

from ....errors import TextEnvError, users_code
from ....tasks.task import Task
from ....tasks.tools.tool import BadArguments
from .. import session
from ..tool_errors import ToolError
from .clock import SharedProcessor
from .scope import Scope
from .thread import ThreadWorker
from .worker import Crashed, OutOfTime, Worker, unchanged

_POLL_SECONDS = 0.25
_CORES = SharedProcessor(loky.cpu_count())


class ProcessPool:
    """The idle processes of one task. Each serves one episode at a time, and is then used again."""

    def __init__(self, load_task: Callable[[], Task]) -> None:
        try:
            self._payload = cloudpickle.dumps(partial(session.set_task, load_task))
        except Exception as error:  # An object's own pickling code may raise anything.
            raise TextEnvError(
                f"This Task cannot be sent to a worker process: {error}. Pass the task as a .py file, which "
                "each worker imports for itself."
            ) from error
        self._idle: list[_Process] = []
        finalize(self, _kill_all, self._idle)

    def take(self) -> "_Process":
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive():
                process.kill()
            return process
        return _Process(self._payload)

    def give_back(self, process: "_Process") -> None:
        self._idle.append(process)


class ProcessWorker(Worker):
    """Holds one process for one episode. After a time-out or a crash, the next call gets another."""

    def __init__(self, pool: ProcessPool) -> None:
        super().__init__()
        self._pool, self._is_busy = pool, False
        self._process: _Process | None = None

    def run(
        self,
        function: Callable[[], Any],
        timeout: float | None,
        convert: Callable[[Any], Any] = unchanged,
        hook: str | None = None,
    ) -> Any:
        payload = cloudpickle.dumps(partial(_run_here, function, convert, hook))
        self._process = process = self._process or self._pool.take()
        self._is_busy = True
        try:
            return process.run(payload, timeout)
        except (OutOfTime, Crashed, KeyboardInterrupt):
            self.abandon()
            raise
        finally:
            self._is_busy = False

    def abandon(self) -> bool:
        if not self._is_busy or (process := self._process) is None:
            return False
        self._process = None
        process.kill()
        return True

    def close(self) -> None:
        if self._process is not None:
            self._pool.give_back(self._process)
        self._process = None


class _Process:
    """A loky pool of one process. Calls run on that process's main thread."""

    def __init__(self, set_task: bytes) -> None:
        self._scope = Scope()
        # loky would replace a worker whose memory has grown, and the simulation in it would be lost.
        environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", **self._scope.mark()}
        self._executor = loky.ProcessPoolExecutor(max_workers=1, env=environment)
        try:
            self._handle = psutil.Process(self._executor.submit(_set_up).result())
            self._scope.add_process(self._handle.pid)
            self._executor.submit(_call, set_task).result()
        except BaseException as error:
            self._executor.shutdown(wait=False, kill_workers=True)
            if isinstance(error, BrokenProcessPool):
                raise TextEnvError("A worker process died while it was loading the task.") from error
            raise
        self._cpu_seconds = 0.0

    def run(self, payload: bytes, timeout: float | None) -> Any:
        try:
            with _CORES.stopwatch(self._cpu_clock) as charged:
                future = self._executor.submit(_call, payload)
                while not wait([future], timeout and min(timeout / 4, _POLL_SECONDS)).done:
                    if timeout and charged() >= timeout:
                        raise OutOfTime
            return cloudpickle.loads(future.result())
        except (BrokenProcessPool, ShutdownExecutorError) as error:
            code = str(error).partition("exit codes of the workers are {")[2].partition("}")[0]
            raise Crashed(f"its process died{f', with {code}' if code else ''}") from None

    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._handle.status() != psutil.STATUS_ZOMBIE)
        return False

    def kill(self) -> None:
        """Kill the process, and any that it has started."""
        self._scope.stop()
        self._executor.shutdown(kill_workers=True)

    def _cpu_clock(self) -> float:
        with suppress(psutil.Error):
            self._cpu_seconds = sum(self._handle.cpu_times()[:2])
        return self._cpu_seconds


def _kill_all(processes: list[_Process]) -> None:
    for process in processes:
        process.kill()


# The functions below run in the worker process.


def _set_up() -> int:
    for name in "SIGINT", "SIGHUP":  # A terminal sends these to every process. The main one handles them.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    return os.getpid()


def _run_here(function: Callable[[], Any], convert: Callable[[Any], Any], hook: str | None) -> Any:
    return ThreadWorker(threaded=False).run(function, None, convert, hook)


def _call(payload: bytes) -> bytes:
    """Only plain exceptions are sent back, because a task's own classes may not survive pickling."""
    try:
        with users_code("Receiving the task's code in a worker process"):
            function = cloudpickle.loads(payload)
        result = function()
    except (Exception, SystemExit) as error:
        kind = next((kind for kind in (BadArguments, TextEnvError) if isinstance(error, kind)), None)
        raise kind(str(error) or type(error).__name__) if kind else ToolError.of(error) from None
    with users_code("Sending a result from a worker process"):
        return bytes(cloudpickle.dumps(result))
