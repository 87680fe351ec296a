"""An engine that sends token ids to vLLM servers, and gets token ids and log-probabilities back."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from queue import Empty, SimpleQueue
from threading import Thread

from ...config.seeds import keyed_seed
from ...errors import TextEnvError, warn
from ...models.distributed.processes import SINGLE_PROCESS, Processes
from ...models.policy import Policy
from ..engine import Engine, Generation, GenerationRequest
from ..sampling import require_finite
from .probe import verify
from .replica import Deployment, Replica
from .requirements import Requirements
from .server import CompletionRequest, Server, Tokens
from .weights import Weights

_POLL_SECONDS = 0.02  # `step` returns this often, so that the scheduler can add requests.


@dataclass(eq=False)
class _Stream:
    """One HTTP request. A generation needs another after forced tokens, or if the server has failed."""

    generation: Generation
    is_open: bool = True


class VLLMEngine(Engine):
    """Streams each generation, and runs its stop condition here, so turns end as with the local engine.

    Args:
        publish: Returns a policy's weights in a place that the servers can read. The main process calls it.
    """

    is_remote, applies_constraints = True, False

    def __init__(
        self,
        servers: Sequence[Server],
        requirements: Requirements,
        publish: Callable[[Policy], Weights],
        policy: Policy,
        processes: Processes = SINGLE_PROCESS,
    ) -> None:
        self._replicas, self._publish, self._processes = list(map(Replica, servers)), publish, processes
        self._events = SimpleQueue[tuple[_Stream, Tokens | Exception | None]]()
        self._streams: set[_Stream] = set()
        self._finished: list[Generation] = []
        self._sessions = 0
        self._requirements = requirements
        with self._naming_the_command():
            windows = processes.on_main(lambda: [requirements.check(server) for server in servers])
            self.context_window = self._window = min([*windows, policy.window or windows[0]])
            self.set_weights(policy)
        if processes.is_main:
            self._give_notices(policy)

    @property
    def is_exact(self) -> bool:
        return all(replica.deployment and replica.deployment.verified.is_exact for replica in self._replicas)

    def set_weights(self, policy: Policy) -> None:
        """Send the weights to every server, and verify them there. All processes call this together."""
        deployments = self._processes.on_main(lambda: self._deploy(policy))
        for replica, deployment in zip(self._replicas, deployments, strict=True):
            replica.deployment = deployment

    @contextmanager
    def session(self) -> Iterator[None]:
        self._sessions += 1
        try:
            yield
        finally:
            self._sessions -= 1
            if not self._sessions:
                for stream in list(self._streams):
                    self._give_up(stream)
                self._finished = []

    def add(self, request: GenerationRequest) -> None:
        if request.constraint is not None:
            raise TextEnvError(
                "vLLM cannot apply this run's constraints. Leave out --use_vllm, or pass --constrain off."
            )
        self._continue(Generation(request))

    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        if self._replicas[0].server.gives_up:
            raise TextEnvError("The run has stopped.")
        try:
            self._handle(*self._events.get(timeout=0 if self._finished else _POLL_SECONDS))
            for _ in range(self._events.qsize()):
                self._handle(*self._events.get())
        except Empty:
            pass
        finished, self._finished = self._finished, []
        return finished

    def abort(self) -> None:
        for replica in self._replicas:
            replica.server.gives_up = True

    def close(self) -> None:
        self.abort()
        for replica in self._replicas:
            if replica.deployment and self._processes.is_main:
                replica.deployment.weights.unload(replica.server)
            replica.server.close()

    def _handle(self, stream: _Stream, event: Tokens | Exception | None) -> None:
        """Take tokens, an error or the end from a stream."""
        if not stream.is_open:
            return
        if isinstance(event, Exception):
            raise event
        generation = stream.generation
        for token, logprob in event or ():
            if generation.append(token, require_finite([logprob])[0]):
                self._give_up(stream)
                self._finished.append(generation)
                return
            if generation.next_is_forced:  # The server's later tokens do not follow these.
                event = None
                break
        if event is None:
            self._give_up(stream)
            self._continue(generation)

    def _give_up(self, stream: _Stream) -> None:
        stream.is_open = False
        self._streams.discard(stream)

    def _continue(self, generation: Generation) -> None:
        request = generation.request
        if generation.append_forced():
            self._finished.append(generation)
            return
        context, stream = generation.context, _Stream(generation)
        seed = keyed_seed(*request.seed, len(context))
        completion = CompletionRequest(
            "", context, generation.tokens_left, request.sampling, seed, request.eos_ids
        )
        # The first part of the seed is the episode's. Its turns therefore find their prefix cached.
        replica = self._replicas[request.seed[0] % len(self._replicas)]

        def receive(tokens: Tokens) -> bool:
            self._events.put((stream, tokens))
            return stream.is_open

        def read() -> None:
            try:
                replica.stream(completion, receive)
                self._events.put((stream, None))
            except Exception as error:
                self._events.put((stream, error))

        self._streams.add(stream)
        Thread(target=read, daemon=True).start()

    def _deploy(self, policy: Policy) -> list[Deployment]:
        weights = self._publish(policy)

        def load(replica: Replica) -> str:
            if replica.deployment:
                replica.deployment.weights.unload(replica.server)
            return replica.server.patiently(lambda: weights.load(replica.server))

        def verified(replica: Replica, model: str) -> Deployment:
            server, earlier = replica.server, replica.deployment.verified if replica.deployment else None
            attempts = count()

            def attempt() -> Deployment:
                if next(attempts):  # The server may have restarted.
                    weights.load(server)
                return Deployment(weights, model, verify(server, model, policy, self._window, earlier))

            try:
                return server.patiently(attempt)
            except TextEnvError:
                weights.unload(server)
                raise

        # A server may take minutes to read the weights, so all read at once.
        pool = ThreadPoolExecutor(len(self._replicas))
        try:
            return list(map(verified, self._replicas, pool.map(load, self._replicas)))
        finally:
            pool.shutdown(wait=False)

    @contextmanager
    def _naming_the_command(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            for server in (replica.server for replica in self._replicas):
                if isinstance(error, TextEnvError) and f"{server.name} " in str(error):
                    command = self._requirements.command(server.url)
                    raise TextEnvError(f"{error}\nStart it with:\n  {command}") from None
            raise

    def _give_notices(self, policy: Policy) -> None:
        if self._window < (self._requirements.max_length or policy.window or 0):
            warn(f"Contexts are limited to {self._window} tokens, which is vLLM's --max-model-len.")
        if not self.is_exact:
            gap = max(
                replica.deployment.verified.first_gap for replica in self._replicas if replica.deployment
            )
            warn(f"vLLM's log-probabilities differ from the model's by {gap:.2g}, as in half precision.")
