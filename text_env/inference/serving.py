"""Serves a trained model through the OpenAI API, with the prompts that it was trained on."""

import math
import secrets
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from queue import Empty, SimpleQueue

from ..config.seeds import keyed_seed
from ..dialects.chat import system_text
from ..dialects.codec import Codec
from ..dialects.dialect import Dialect
from ..engines.engine import Constraint, Generation, GenerationRequest, StopCondition
from ..errors import TextEnvError, warn
from ..records.episode import Turn
from ..rollout.players.model import ModelPlayer, segments_of
from ..rollout.runner import Runner
from ..server.jobs import Job
from ..server.prompts import Prompt, Prompter
from ..server.replies import Completion, Delta, Streamer, TokenLogprob, complete_turn, valid_calls
from ..server.requests import SCHEMA_ERRORS, STOPPING, ApiError, ChatRequest
from ..tasks.task import Task

_REMEMBERED_REPLIES, _CACHED_CONVERSATIONS, _MAX_WAITING = 1024, 32, 1024
_PROMPT_THREADS = 4
_GRACE_SECONDS = 5  # Docker kills a process 10 seconds after SIGTERM.
_TOKENS_PER_READING = 128  # A stream's whole turn is read each time, so a long one is read less often.


@dataclass(frozen=True)
class _Admitted:
    job: Job
    request: ChatRequest
    prompt: Prompt
    dialect: Dialect


class _Watching:
    """A stop condition that also streams the turn, and ends it if the client has gone."""

    def __init__(self, inner: StopCondition, admitted: _Admitted, codec: Codec) -> None:
        self.forced, self.stop_strings = inner.forced, inner.stop_strings
        self._inner, self._job, self._codec = inner, admitted.job, codec
        self._streamer, self._token_ids = Streamer(admitted.dialect, admitted.request), list[int]()

    def should_stop(self, token: int) -> bool:
        self._token_ids.append(token)
        is_over = self._inner.should_stop(token) or self._job.is_abandoned
        is_due = len(self._token_ids) % (1 + len(self._token_ids) // _TOKENS_PER_READING) == 0
        if self._job.request.options.stream and is_due and not is_over:
            with suppress(Exception):  # If the turn cannot be read, its request alone fails when it ends.
                if (delta := self._streamer.advance(self._codec.decode(self._token_ids))) != Delta():
                    self._job.send(delta)
        return is_over


class _Guarded:
    """A constraint that refuses only its own request, if its schema proves too complex in mid-turn."""

    def __init__(self, inner: Constraint, job: Job) -> None:
        self._inner, self._job, self.allowed = inner, job, inner.allowed

    def advance(self, token: int) -> bool:
        try:
            is_complete = self._inner.advance(token)
        except TextEnvError as error:
            self._job.send(ApiError(str(error), "invalid_value"))
            return True
        self.allowed = self._inner.allowed
        return is_complete


class ModelServer:
    """Answers jobs with continuous batching. Any thread may `submit`, while one thread is in `run`."""

    def __init__(self, runner: Runner, task: Task, max_batch: int) -> None:
        assert isinstance(runner.player, ModelPlayer)
        self._player, self._dialect, self._max_batch = runner.player, runner.dialect, max_batch
        self._limit = runner.loop.max_length
        self._codec = Codec(self._player.tokenizer, self._dialect.markers, self._limit)
        self._prompter = Prompter(task, self._dialect, self._codec, self._limit, _REMEMBERED_REPLIES)
        self._own_texts = {system_text(task, "chat", ""), (task.instructions or "").strip()}
        self._constraints = copy(self._player.constraints)
        if task.lists_calls and self._constraints.mode == "legal":
            self._constraints.mode = "calls"  # A client's tools can list the legal values in their schemas.
        self._player.engine.serves_clients = True
        # A long prompt takes long to write, so other threads do that while the model decodes.
        self._writers, self._unwritten = ThreadPoolExecutor(_PROMPT_THREADS), set[Job]()
        self._inbox = SimpleQueue[tuple[GenerationRequest, _Admitted] | None]()
        self._deadline = math.inf
        self._waiting: dict[GenerationRequest, _Admitted] = {}
        self._running: dict[GenerationRequest, _Admitted] = {}
        self._recent = deque[list[int]](maxlen=_CACHED_CONVERSATIONS)
        """The latest finished contexts. They stay in the cache, as their clients may continue them."""

    def submit(self, job: Job) -> None:
        if self._deadline < math.inf:
            job.send(ApiError(*STOPPING))
        elif len(self._unwritten) + self._inbox.qsize() + len(self._waiting) >= _MAX_WAITING:
            job.send(ApiError("Too many requests are waiting. Try again later.", "overloaded", None, 429))
        else:
            self._unwritten.add(job)
            self._writers.submit(self._write_prompt, job)

    def stop(self) -> None:
        """Refuse new jobs, and give the others a few seconds. A signal handler may call this."""
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
        self._inbox.put(None)

    def run(self) -> None:
        """Serve until `stop` is called. The jobs that then do not finish in time get no reply."""
        while True:
            try:
                with self._player.engine.session():
                    while self._receive():
                        self._step()
                return
            except Exception as error:  # For example, memory has run out. A new session starts afresh.
                for admitted in self._running.values():
                    _fail(admitted.job, error)
                if not self._running:
                    raise
                self._running = {}
                self._recent.clear()

    def _step(self) -> None:
        self._drop_abandoned()
        for request in list(islice(self._waiting, self._max_batch - len(self._running))):
            self._running[request] = self._waiting.pop(request)
            self._player.engine.add(request)
        for generation in self._player.engine.step(list(self._recent)) if self._running else ():
            if admitted := self._running.pop(generation.request, None):
                try:
                    self._finish(admitted, generation)
                except Exception as error:
                    _fail(admitted.job, error)

    def _receive(self) -> bool:
        """Take the new jobs, and wait for one if there is no work. Return whether to go on."""
        while True:
            is_busy, is_stopping = bool(self._running or self._waiting), self._deadline < math.inf
            if time.monotonic() >= self._deadline:
                return False
            if is_stopping and not (is_busy or self._unwritten or self._inbox.qsize()):
                return False
            try:
                # The wait ends now and then, as a signal that another thread got would not interrupt it.
                self._waiting.update(filter(None, [self._inbox.get(block=not is_busy, timeout=0.2)]))
            except Empty:
                if is_busy:
                    return True

    def _write_prompt(self, job: Job) -> None:
        try:
            if not job.is_abandoned and time.monotonic() < self._deadline:
                self._admit(job)
        except Exception as error:
            _fail(job, error)
        finally:
            self._unwritten.remove(job)

    def _admit(self, job: Job) -> None:
        # The dialect adds the run's instructions, so they are dropped if the client sends them too.
        messages = [
            message
            for message in job.request.messages
            if message["role"] != "system" or message["content"].strip() not in self._own_texts
        ]
        request, player = replace(job.request, messages=messages), self._player
        prompt, options = self._prompter.prompt(request), request.options
        admitted = _Admitted(job, request, prompt, self._dialect.following(prompt.added.text))
        ids, count = prompt.token_ids, options.token_limit or player.max_new_tokens
        room = min(filter(None, [count, self._limit and self._limit - len(ids)]))
        try:
            stop, constraint = self._constraints.for_request(
                request.turn_options, admitted.dialect, self._codec, request.tools, None, room, room
            )
        except (TextEnvError, *SCHEMA_ERRORS) as error:
            raise ApiError(str(error), "invalid_value", "tools") from None
        seed = secrets.randbits(62) if options.seed is None else keyed_seed(options.seed, request.keys[-1])
        generation = GenerationRequest(
            ids,
            room,
            replace(player.sampling, **options.sampling),
            (seed, job.choice) if job.choice else (seed,),
            player.eos_ids | self._dialect.end_ids,
            _Watching(stop, admitted, self._codec),
            constraint and _Guarded(constraint, job),
            options.top_logprobs,
        )
        if options.stream:
            job.send(Delta())
        self._inbox.put((generation, admitted))

    def _drop_abandoned(self) -> None:
        for jobs in self._waiting, self._running:
            for request in [request for request, admitted in jobs.items() if admitted.job.is_abandoned]:
                del jobs[request]
                self._player.engine.cancel(request)

    def _finish(self, admitted: _Admitted, generation: Generation) -> None:
        request, dialect, ids = admitted.request, admitted.dialect, generation.token_ids
        segments = segments_of(generation, self._codec)
        text = "".join(segment.text for segment in segments)
        eos = self._codec.piece(ids[-1:]) if ids[-1] in self._player.eos_ids else ""
        parsed = dialect.read(text, request.tools)
        turn = Turn(0, 0, text, thought=parsed.thought, ending=dialect.ending_of(text) or eos)
        complete_turn(turn, parsed, dialect, request)
        call_ids = [f"c{secrets.token_hex(4)}" for _ in valid_calls(turn)]
        logprobs = (
            self._logprobs(generation) if request.options.logprobs or request.options.top_logprobs else None
        )
        completion = Completion(turn, call_ids, len(generation.request.prompt_ids), len(ids), logprobs)
        self._prompter.remember(request, [*admitted.prompt.segments, *segments], completion)
        self._recent.append(generation.context)
        admitted.job.send(completion)

    def _logprobs(self, generation: Generation) -> list[TokenLogprob]:
        """Describe each token but the one that only ends the turn. A forced token is certain."""
        ids, codec, described = generation.token_ids, self._codec, []
        texts = codec.token_texts(ids)[: len(ids) - (ids[-1] in generation.request.eos_ids)]
        for index, text in enumerate(texts):
            certain = {ids[index]: 0.0} if generation.request.alternatives else {}
            likeliest = generation.alternatives.get(index, certain).items()
            others = [TokenLogprob(codec.piece([token]), logprob) for token, logprob in likeliest]
            described.append(TokenLogprob(text, generation.logprobs[index], others))
        return described


def _fail(job: Job, error: Exception) -> None:
    """Refuse one request, so that the server can go on with the others."""
    if not isinstance(error, ApiError):
        error = ApiError(
            f"The request failed with {type(error).__name__}: {error}", "server_error", None, 500
        )
        warn(str(error))
    job.send(error)
