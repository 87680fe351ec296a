"""Time limits that do not charge a call for the time during which other calls had the processor."""

import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

_MAX_STRETCH = 64  # A call never gets more than this many times its limit.
_BUSY_SHARE = 0.1  # It is low because other programs may be using the processor too.


class SharedProcessor:
    """Adds up the CPU time of calls that compete for `lanes` cores. Threads share one lane: the GIL."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._lock = lanes, Lock()
        self._finished = 0.0
        self._running: dict[Callable[[], float], float] = {}  # Each call's CPU clock, and its first reading.

    @contextmanager
    def stopwatch(self, cpu_clock: Callable[[], float]) -> Iterator[Callable[[], float]]:
        """Time one call. Yield a function that returns the seconds that count towards its time limit.

        Call it at short intervals. In an interval in which other calls were computing, a call is charged only
        its own CPU time, and otherwise the whole interval. An endless loop therefore always runs out of time.
        """
        with self._lock:
            self._running[cpu_clock] = cpu_clock()
            seconds, last = 0.0, (time.monotonic(), cpu_clock(), self._total())

        def charged() -> float:
            nonlocal seconds, last
            with self._lock:
                if cpu_clock not in self._running:
                    return 0.0
                now = time.monotonic(), cpu_clock(), self._total()
            (wall, cpu, total), last = map(operator.sub, now, last), now
            others_computed = total - cpu > _BUSY_SHARE * self._lanes * wall
            seconds += min(max(cpu, wall / _MAX_STRETCH), wall) if others_computed else wall
            return float(seconds)

        try:
            yield charged
        finally:
            self.stop(cpu_clock)

    def stop(self, cpu_clock: Callable[[], float]) -> None:
        """Stop counting a call. An abandoned one may compute for ever, and must not delay every time-out."""
        with self._lock:
            if cpu_clock in self._running:
                self._finished += cpu_clock() - self._running.pop(cpu_clock)

    def _total(self) -> float:
        return self._finished + sum(clock() - first for clock, first in self._running.items())
