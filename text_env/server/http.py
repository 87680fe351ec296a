"""The HTTP side of the server. It runs on a thread of its own."""

import asyncio
import ipaddress
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from threading import Thread
from typing import Any, cast
from weakref import WeakSet

from ..errors import TextEnvError
from .completions import ChatResponder
from .jobs import Authorise, Event, Job, Submit
from .replies import Completion, Delta
from .requests import STOPPING, ApiError, read_request
from .responses.outputs import ResponsesResponder
from .responses.store import ResponseStore

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response, StreamingResponse
    from starlette.routing import Route

    from .connections import Connection, Uploads
except ModuleNotFoundError:
    raise TextEnvError(
        "The server needs starlette and uvicorn. Install them with: pip install starlette uvicorn"
    ) from None

_Responder = ChatResponder | ResponsesResponder
_KEEP_ALIVE_SECONDS = 600  # A client must not reuse a connection just as the server closes it.
_LARGEST_UPLOADS, _MIN_UPLOAD_BYTES = 32, 2**27  # Unfinished requests may hold the more of these together.


class Server:
    """Listens as soon as it is created. With a `port` of 0, the system chooses a free one."""

    def __init__(
        self,
        authorise: Authorise,
        model: str,
        host: str,
        port: int,
        max_bytes: int,
        on_refusal: Callable[[ApiError, str], None] | None = None,
        keep_alive: bool = True,
    ) -> None:
        """`on_refusal` is told of each error that a client with a valid key gets, and of that key."""
        self._on_refusal = on_refusal
        self._authorise, self._model, self._max_bytes = authorise, model, max_bytes
        self._created, self._responses = int(time.time()), ResponseStore()
        self._jobs, self._is_closing = WeakSet[Job](), False
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise TextEnvError(f"Cannot listen on port {port} of {host}: {error}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each reply waits 40 ms.
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/responses", self._respond, methods=["POST"]),
        ]
        handlers: dict[Any, Any] = dict.fromkeys([ApiError, HTTPException, ClientDisconnect], self._refuse)
        uploads = Uploads(max(_LARGEST_UPLOADS * max_bytes, _MIN_UPLOAD_BYTES))
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=cast(Any, partial(Connection, uploads)),
            ws="none",
            headers=[] if keep_alive else [("connection", "close")],
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3,
        )
        self._server = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening. Each request that has no reply yet gets an error."""
        self._loop.call_soon_threadsafe(self._stop)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))

    def _stop(self) -> None:
        self._is_closing = self._server.should_exit = True
        for job in self._jobs:
            job.send(ApiError(*STOPPING))

    def _admit(self, request: Request) -> Submit:
        # Any web page can make a browser send a request to this machine, but it cannot know a key.
        is_foreign = "origin" in request.headers or not is_loopback(request.url.hostname or "")
        if is_foreign and self._authorise(""):
            raise ApiError(
                "A request from a web page or another host needs an API key.", "forbidden", None, 403
            )
        if (submit := self._authorise(_key_of(request))) is None:
            raise ApiError("The API key is missing or wrong, or has expired.", "invalid_api_key", None, 401)
        return submit

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=400)
        if not isinstance(error, ApiError):
            message = "This server has only GET /v1/models, POST /v1/chat/completions and POST /v1/responses."
            error = ApiError(message, "unknown_url", None, getattr(error, "status_code", 404))
        if self._on_refusal and self._authorise(key := _key_of(request)):
            self._on_refusal(error, key)
        return _json(error.body, error.status)

    async def _list_models(self, request: Request) -> Response:
        self._admit(request)
        model = {"id": self._model, "object": "model", "created": self._created, "owned_by": "text-env"}
        return _json({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, lambda body: ChatResponder(read_request(body), self._model))

    async def _respond(self, request: Request) -> Response:
        key = _key_of(request)
        return await self._answer(
            request, lambda body: ResponsesResponder(body, self._model, self._responses, key)
        )

    async def _answer(self, request: Request, read: Callable[[bytes], _Responder]) -> Response:
        submit = self._admit(request)
        # A large request takes long to read, and the event loop must go on serving the others.
        responder = await asyncio.to_thread(read, await self._body(request))
        if self._is_closing:
            raise ApiError(*STOPPING)
        options = responder.request.options
        jobs = [Job(responder.request, choice) for choice in range(options.n)]
        self._jobs.update(jobs)
        for job in jobs:
            submit(job)
        events = await _first_events(jobs, request.receive)
        if options.stream:
            return StreamingResponse(_stream(jobs, events, responder), media_type="text/event-stream")
        return _json(responder.whole(cast(list[Completion], events)))

    async def _body(self, request: Request) -> bytes:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        if declared <= self._max_bytes:
            async for part in request.stream():
                body += part
                if len(body) > self._max_bytes:
                    break
        if max(declared, len(body)) > self._max_bytes:
            message = f"A request may have at most {self._max_bytes:,} bytes."
            raise ApiError(message, "request_too_large", None, 413)
        return bytes(body)


def _key_of(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _first_events(jobs: Sequence[Job], disconnected: Callable[[], Awaitable[Any]]) -> list[Event]:
    """Return each job's first event. If one is refused or the client leaves, all of them are abandoned."""

    async def first(job: Job) -> Event:
        if isinstance(event := await job.events.get(), ApiError):
            raise event
        return event

    async def in_order() -> list[Event]:
        return [await first(job) for job in jobs]

    events, gone = asyncio.ensure_future(in_order()), asyncio.ensure_future(disconnected())
    try:
        await asyncio.wait([events, gone], return_when=asyncio.FIRST_COMPLETED)
        if not events.done():
            raise ClientDisconnect
        return events.result()
    except BaseException:
        for job in jobs:
            job.is_abandoned = True
        raise
    finally:
        events.cancel()
        gone.cancel()


async def _stream(jobs: Sequence[Job], firsts: Sequence[Event], responder: _Responder) -> AsyncIterator[str]:
    try:
        for job, event in zip(jobs, firsts, strict=True):
            yield "".join(responder.begin())
            while isinstance(event, Delta):
                yield "".join(responder.advance(event))
                event = await job.events.get()
            if isinstance(event, ApiError):
                yield "".join(responder.fail(event))
                return
            yield "".join(responder.finish(event))
    finally:
        for job in jobs:
            job.is_abandoned = True


def _json(body: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
