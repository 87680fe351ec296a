"""One vLLM server together with the weights that it should have."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from threading import Lock

from ...errors import TextEnvError
from .probe import Verified, ask, difference
from .server import CompletionRequest, NotFound, Server, Tokens, Unavailable
from .weights import Weights

_MAX_RESTORATIONS = 5


@dataclass(frozen=True)
class Deployment:
    weights: Weights
    model: str
    """The name that requests use for these weights."""
    verified: Verified


class Replica:
    """Streams completions from a server. If that has restarted, it first gets the weights again."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.deployment: Deployment | None = None
        self._lock = Lock()
        self._changes = 0  # This grows when a restoration of the weights begins, and when it ends.

    def stream(self, completion: CompletionRequest, receive: Callable[[Tokens], bool]) -> None:
        """Pass tokens to `receive` until it returns False. If the server fails midway, end early."""
        for _ in range(_MAX_RESTORATIONS):
            if self.server.patiently(lambda: self._attempt(completion, receive)):
                return
        raise TextEnvError(f"{self.server.name} keeps losing its weights, so another run may be using it.")

    def _attempt(self, completion: CompletionRequest, receive: Callable[[Tokens], bool]) -> bool:
        """Return False if the server first needed its weights again."""
        server, deployment, changes, has_begun = self.server, self.deployment, self._changes, False
        assert deployment is not None, "set_weights() must be called first"

        def confirm_weights() -> None:
            is_on = deployment.weights.is_on(server, deployment.model, deployment.verified)
            if not is_on or changes != self._changes:
                raise NotFound

        try:
            confirm_weights()
            with closing(server.stream(replace(completion, model=deployment.model))) as chunks:
                for tokens in chunks:
                    if not has_begun:  # A later restart would break this connection, but an earlier one not.
                        confirm_weights()
                    has_begun = True
                    if not receive(tokens):
                        break
        except NotFound:
            self._restore(deployment, changes)
            return False
        except Unavailable:
            if not has_begun:
                raise
        if not has_begun:
            raise Unavailable("it returned no token")
        return True

    def _restore(self, deployment: Deployment, changes: int) -> None:
        with self._lock:
            if changes != self._changes:  # Another thread has been here since.
                return
            self._changes += 1
            model, verified = deployment.model, deployment.verified
            deployment.weights.restore(self.server)
            if not difference(ask(self.server, model, verified.prompt), verified.answer) <= verified.limit:
                raise TextEnvError(f"{self.server.name} has restarted with the wrong model.")
            self._changes += 1
