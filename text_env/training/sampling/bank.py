"""A buffer of training problems whose texts the task's `writer` generates in the background."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import Thread

from ...errors import Notices
from ...records.episode import Problem
from ...tasks.task import Writer

_WRITER_BATCH_SIZE = 20


@dataclass
class _Buffer:
    """The problems of one curriculum phase. A refill keeps its buffer, so it cannot fill a later phase's."""

    phase: int
    ready: deque[Problem] = field(default_factory=deque)
    refill: Thread | None = None


class ProblemBank:
    """Keeps up to `size` written problems ready. `draw` supplies the problems to write.

    It refills when it is half empty, or holds no more than one step needs.
    """

    def __init__(self, writer: Writer, size: int, draw: Callable[[], Problem]) -> None:
        self._writer, self._size, self._draw = writer, size, draw
        self._buffer = _Buffer(0)
        self._notices = Notices()

    def take(self, count: int, phase: int) -> list[Problem]:
        """Return problems without waiting. If too few are ready, the rest have no written text."""
        if phase != self._buffer.phase:
            self._buffer = _Buffer(phase)
        buffer = self._buffer
        problems = [buffer.ready.popleft() if buffer.ready else self._draw() for _ in range(count)]
        is_refilling = buffer.refill and buffer.refill.is_alive()
        if len(buffer.ready) <= max(self._size // 2, count) and not is_refilling:
            unwritten = [self._draw() for _ in range(self._size - len(buffer.ready))]
            buffer.refill = Thread(target=self._fill, args=(buffer, unwritten), daemon=True)
            buffer.refill.start()
        return problems

    def _fill(self, buffer: _Buffer, unwritten: list[Problem]) -> None:
        for start in range(0, len(unwritten), _WRITER_BATCH_SIZE):
            if buffer is not self._buffer:
                return
            batch = unwritten[start : start + _WRITER_BATCH_SIZE]
            try:
                pairs = list(zip(batch, self._writer(batch), strict=True))
            except Exception as error:  # The run continues, with the texts that the simulation makes itself.
                self._notices.give("writing", f"Writing problems failed: {error}")
                return
            buffer.ready.extend(replace(problem, text=str(text)) for problem, text in pairs if text)
