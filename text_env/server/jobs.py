"""The link between the server's thread, which receives a request, and the thread that answers it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from .replies import Completion, Delta
from .requests import ApiError, ChatRequest

Event = Delta | Completion | ApiError


class Job:
    """A request, or one of its `n` choices, that waits for its reply.

    Create it on the server's event loop.
    """

    def __init__(self, request: ChatRequest, choice: int = 0) -> None:
        self.request, self.choice = request, choice
        self.is_abandoned = False
        """Whether nobody waits for the reply any more."""
        self.events = asyncio.Queue[Event]()
        self._loop = asyncio.get_running_loop()

    def send(self, event: Event) -> None:
        """Send any number of deltas, and then a completion or an error. Any thread may call this."""
        with suppress(RuntimeError):  # The server has been stopped.
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


Submit = Callable[[Job], None]
Authorise = Callable[[str], Submit | None]
"""Takes an API key, which may be empty. Returns where that client's jobs go, or None to refuse it."""
