"""A small process that does what the command cannot do when it is frozen or dead.

C code that holds the GIL stops every thread, including those that enforce time limits, and nothing can
interrupt it. So the watchdog expects a heartbeat while calls are running, and ends the command without one.
When the command has ended, in any way, the watchdog kills the processes that the task's code has left.
"""

import os
import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from threading import Lock, Thread

import psutil

from .descendants import kill_all

_HEARTBEAT_SECONDS = 0.5
_GRACE_SECONDS = 4
_IDLE_SHARE = 0.5  # A command that is not computing may only be short of processor time or memory.
_MESSAGE = (
    "error: A call has blocked Python for longer than its time limit of {limit:g} seconds. It is in C code, "
    "which can be stopped only with its process, so this process is ended. Run or resume it with --tool_mode "
    "process, where such a call costs only its own episode."
)


class Watchdog:
    """The command's side of the watchdog. The process starts when it is first needed."""

    def __init__(self) -> None:
        self.variable = f"TEXT_ENV_CALL_{secrets.token_hex(8)}"
        """The environment variable that marks the processes of this command's task code."""
        self._lock, self._limits = Lock(), Counter[float]()
        self._is_beating, self._last_limit, self._last_beat = False, 0.0, 0.0
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def watching(self, limit: float | None) -> Iterator[None]:
        """End the command if it freezes in this block, for longer than the limit of any running call."""
        if not limit:
            yield
            return
        with self._lock:
            self._limits[limit] += 1
            self._beat()
            if not self._is_beating:
                self._is_beating = True
                thread = Thread(target=self._keep_beating, daemon=True)
                # A debugger suspends all other threads at a breakpoint.
                vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
                thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._limits[limit] -= 1
                if not self._limits[limit]:
                    del self._limits[limit]
                if self._limits:
                    self._beat()

    def outlive(self, pid: int = 0) -> None:
        """Have the marked processes, and `pid`, killed when the command ends."""
        with self._lock:
            self._send(f"process {pid}")

    def start_over(self) -> None:
        """Let go of the parent's watchdog in a forked process, which would otherwise keep its pipe open."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.returncode = 0
        Watchdog.__init__(self)

    def _keep_beating(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                self._beat()
                if not self._limits:
                    self._is_beating = False
                    return

    def _beat(self) -> None:
        limit, now = max(self._limits, default=0), time.monotonic()
        if limit != self._last_limit or now - self._last_beat > _HEARTBEAT_SECONDS / 2:
            self._last_limit, self._last_beat = limit, now
            self._send(f"limit {limit}")

    def _send(self, line: str) -> None:
        with suppress(OSError):  # A run does not depend on its watchdog.
            self._process = self._process or Context().run(  # It belongs to no call.
                subprocess.Popen,
                [sys.executable, "-P", "-m", __name__, str(os.getpid()), self.variable],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # It ends when its pipe closes, and must not receive Ctrl-C.
            )
            assert self._process.stdin is not None
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())


WATCHDOG = Watchdog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHDOG.start_over)


def _watch(pid: int, processes: set[psutil.Process]) -> None:
    """Return when the command has ended. Collect the processes that it reports."""
    lines = SimpleQueue[list[str]]()

    def read() -> None:
        for line in sys.stdin:
            lines.put(line.split())
        lines.put([])

    Thread(target=read, daemon=True).start()
    limit = frozen_seconds = 0.0
    while True:
        try:
            cpu_before = _cpu_seconds(pid)
            words = lines.get(timeout=_HEARTBEAT_SECONDS if limit else None)
        except Empty:
            frozen_seconds += _charge(pid, _cpu_seconds(pid) - cpu_before)
            if frozen_seconds > limit + _GRACE_SECONDS:
                with suppress(OSError):
                    print(_MESSAGE.format(limit=limit), file=sys.stderr, flush=True)
                return psutil.Process(pid).kill()
            continue
        if not words:
            return None
        if words[0] == "limit":
            limit, frozen_seconds = float(words[1]), 0.0
        elif child := int(words[1]):
            processes -= {process for process in processes if not process.is_running()}
            with suppress(psutil.Error):
                processes.add(psutil.Process(child))


def _cpu_seconds(pid: int) -> float:
    with suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return 0.0


def _charge(pid: int, cpu_seconds: float) -> float:
    """Return how much of an interval without a heartbeat counts. After Ctrl-Z, nothing does."""
    with suppress(psutil.Error):
        if psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return min(max(cpu_seconds, _IDLE_SHARE * _HEARTBEAT_SECONDS), _HEARTBEAT_SECONDS)
    return 0.0


if __name__ == "__main__":
    reported: set[psutil.Process] = set()
    try:
        _watch(int(sys.argv[1]), reported)
    finally:
        kill_all(reported, sys.argv[2])
