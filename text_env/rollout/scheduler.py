"""Runs many episode coroutines on one thread, and batches their generation requests for an engine.

A coroutine may await only the functions in this module. The scheduler does not use asyncio, because
the caller's thread must stay free of an event loop: a notebook already runs one, and a tool may start one.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence, Set
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import Any, Final, Generic, Literal, NamedTuple, TypeVar, cast

from ..engines.engine import Engine, Generation, GenerationRequest
from .execution.threads import QuickJob, ThreadPool, cancel_all

Result = TypeVar("Result")
_BATCH: Final = "batch"
Ahead = Callable[[], Iterable[GenerationRequest]]
Service = Callable[[Sequence[GenerationRequest]], Sequence[Generation]]


class _ForService(NamedTuple):
    service: Service
    request: GenerationRequest


async def generate(request: GenerationRequest) -> Generation:
    """Wait until the engine has generated the tokens for `request`, in a batch with other episodes."""
    generation: Generation = await _suspend(request)
    return generation


async def generate_ahead(requests: Ahead) -> None:
    """Let later requests of this episode share a batch with its current one.

    `requests` is called whenever the episode is being decoded, and returns those that have become known
    since. The episode must still `generate` each of them, which then takes no time.
    """
    await _suspend(requests)


async def generate_with(service: Service, request: GenerationRequest) -> Generation:
    """Have another model generate. It gets the requests of all episodes at once, in index order."""
    generation: Generation = await _suspend(_ForService(service, request))
    return generation


async def result_of(future: Future[Result]) -> Result:
    """Wait for work on another thread, while the other episodes continue."""
    await _suspend(future)
    return future.result()


async def quick_result(function: Callable[[], Result], pool: ThreadPool) -> Result:
    """Call a function that waits only inside `blocking`, while the other episodes continue."""
    if pool.is_serial or not pool.is_idle:
        return await result_of(pool.submit(function))
    return await job_result(function, pool)


async def job_result(function: Callable[[], Result], pool: ThreadPool) -> Result:
    """Call a function on this thread. It waits only inside `blocking` and `awaiting`."""
    job = QuickJob(function, pool)
    try:
        result = job.switch()
        while not job.dead:
            if isinstance(result, Coroutine):
                future = Future[Any]()
                try:
                    future.set_result(await result)
                except Exception as error:
                    future.set_exception(error)
            else:
                await _suspend(future := pool.submit(result))
            result = job.switch(future)
    finally:
        job.throw()  # If the rollout has failed, this unwinds the job.
    return cast(Result, result)


async def wait_for_batch() -> None:
    """Wait until every episode has come here or left the batch. They then continue in index order."""
    await _suspend(_BATCH)


async def leave_batch() -> None:
    """Declare that this episode will make no more requests, so that no batch waits for it."""
    await _suspend(None)


@types.coroutine
def _suspend(
    awaited: GenerationRequest | _ForService | Future[Any] | Ahead | Literal["batch"] | None,
) -> Generator[Any, Any, Any]:
    return (yield awaited)


class Scheduler(Generic[Result]):
    """Drives one set of episodes to their end. Each episode is known by its index.

    Args:
        engine: Serves the generation requests. It is None for a player that makes none.
        overlap: By default, a batch starts only when every episode has made its request or left. Batches,
            and therefore results, then do not depend on timing. With `overlap`, a request joins the running
            batch at once, and the engine keeps decoding while other episodes wait for their tools.
            A remote engine always works this way.
        in_order: Episodes that leave the batch wait until all have left, and then continue in index order.
        patience: After this many seconds in which nothing happens, a batch starts without the missing
            episodes. They may be waiting for a lock that another episode holds during its request, or
            they may hang. No later batch waits for them until they are back.
    """

    def __init__(
        self,
        engine: Engine | None,
        overlap: bool = False,
        in_order: bool = False,
        patience: float | None = None,
    ) -> None:
        self._engine, self._in_order, self._patience = engine, in_order, patience
        self._overlap = overlap or bool(engine and engine.is_remote)
        self.lost_patience = False
        self._ready = SimpleQueue[tuple[int, Generation | None]]()  # Episodes to resume, with what to send.
        self._futures: dict[int, Future[Any]] = {}  # Episodes that wait for another thread.
        self._requests: dict[int, GenerationRequest] = {}  # Requests that the engine has not received yet.
        # The engine is working on these. One that was made ahead has no episode waiting for it.
        self._decoding: dict[GenerationRequest, int | None] = {}
        self._for_services: dict[int, _ForService] = {}
        self._ahead: dict[int, Ahead] = {}
        self._made_ahead: dict[GenerationRequest, Generation] = {}
        self._contexts: dict[int, list[int]] = {}  # The latest tokens of each episode in the batch.
        self._in_batch: set[int] = set()  # Episodes that may still make a request.
        self._late: set[int] = set()  # Those among them that no batch waits for.
        self._waiting: set[int] = set()  # Episodes in `wait_for_batch`.
        self._left: list[int] = []  # Episodes that have left the batch, and wait for `in_order`.
        self._results: dict[int, Result] = {}

    def run(self, episodes: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
        """Return the result of each coroutine. The first error in any of them stops them all."""
        self._in_batch = set(range(len(episodes)))
        for index in range(len(episodes)):
            self._ready.put((index, None))
        try:
            while len(self._results) < len(episodes) or self._decoding:
                if self._decoding and not (self._overlap and self._ready.qsize()):
                    self._step_engine()
                    continue
                try:
                    patience = self._patience if self._requests or self._waiting else None
                    index, generation = self._ready.get(timeout=patience)
                except Empty:
                    self.lost_patience = True
                    self._late = self._in_batch & self._futures.keys()
                else:
                    self._resume(index, episodes[index], generation)
                if self._ready.empty():
                    self._run_services()
                    self._submit_requests()
                    self._release_waiting()
        except Exception:
            # The caller will close the simulations, which must not happen in the middle of a call.
            wait(cancel_all(self._futures.values()))
            raise
        finally:
            cancel_all(self._futures.values())
            for episode in episodes:
                episode.close()
        return [self._results[index] for index in range(len(episodes))]

    def _resume(
        self, index: int, episode: Coroutine[Any, Any, Result], generation: Generation | None
    ) -> None:
        """Run an episode up to its next `await`, and record what it is waiting for."""
        self._futures.pop(index, None)
        self._late.discard(index)
        try:
            awaited = episode.send(generation)
        except StopIteration as finished:
            self._results[index] = finished.value
            self._remove_from_batch(index)
            return
        if callable(awaited):
            self._ahead[index] = awaited
            self._resume(index, episode, None)
        elif isinstance(awaited, _ForService):
            self._for_services[index] = awaited
        elif awaited in self._made_ahead:
            self._ready.put((index, self._made_ahead.pop(awaited)))
        elif awaited in self._decoding:
            self._decoding[awaited] = index
        elif isinstance(awaited, GenerationRequest):
            self._requests[index], self._contexts[index] = awaited, awaited.prompt_ids
        elif isinstance(awaited, Future):
            self._futures[index] = awaited
            awaited.add_done_callback(lambda _: self._ready.put((index, None)))
        elif awaited == _BATCH:
            self._waiting.add(index)
        else:
            self._left.append(index)
            self._remove_from_batch(index)

    def _remove_from_batch(self, index: int) -> None:
        self._in_batch.discard(index)
        self._contexts.pop(index, None)
        if not (self._in_order and self._in_batch):
            for left in sorted(self._left):
                self._ready.put((left, None))
            self._left = []

    def _is_due(self, arrived: Set[int]) -> bool:
        return self._overlap or arrived >= self._in_batch - self._late

    def _run_services(self) -> None:
        """Other models go first, so that their episodes can join the others' next batch."""
        waiting = self._for_services
        if not (waiting and self._is_due(waiting.keys() | self._requests.keys() | self._waiting)):
            return
        self._for_services, indices = {}, sorted(waiting)
        for service in dict.fromkeys(waiting[index].service for index in indices):
            own = [index for index in indices if waiting[index].service == service]
            for index, generation in zip(own, service([waiting[i].request for i in own]), strict=True):
                self._ready.put((index, generation))

    def _release_waiting(self) -> None:
        if self._is_due(self._waiting):
            for index in sorted(self._waiting):
                self._ready.put((index, None))
            self._waiting = set()

    def _submit_requests(self) -> None:
        """Give the engine the requests that are due.

        If the episodes do not fit the engine's cache together, the later ones wait until earlier ones end.
        """
        if not (self._requests and self._is_due(self._requests.keys())):
            return
        assert self._engine is not None
        indices = sorted(self._contexts.keys() - self._late)
        growth = max(request.max_new_tokens for request in self._requests.values())
        for index in indices[: self._engine.how_many_fit([self._contexts[i] for i in indices], growth)]:
            if request := self._requests.pop(index, None):
                self._decoding[request] = index
                self._engine.add(request)

    def _step_engine(self) -> None:
        assert self._engine is not None
        for index in sorted(self._ahead.keys() & self._decoding.values()) if self._ahead else ():
            for request in self._ahead[index]():
                self._decoding[request] = None
                self._engine.add(request)
        in_tools = [self._contexts[index] for index in self._futures if index in self._contexts]
        for generation in self._engine.step(keep_cached=in_tools):
            if (waiting := self._decoding.pop(generation.request)) is None:
                self._made_ahead[generation.request] = generation
            else:
                self._contexts[waiting] = generation.context
                self._ready.put((waiting, generation))
