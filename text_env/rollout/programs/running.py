"""A running agent program, and the requests that it sends."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from threading import Condition, Thread
from typing import Any

from ...errors import Notices
from ...server.jobs import Event, Job, Submit
from ...server.prompts import TOO_LONG
from ...server.replies import Completion
from ...server.requests import ApiError
from ...tasks.programs import LLM
from ..execution.results import keyless
from ..execution.threads import fulfil
from ..execution.workers.worker import Worker

ENDED = "episode_ended"
_MODEL_NAME, _MAX_REQUEST_BYTES = "text-env", 32 * 10**6
_ONLY_SERVED = "n", "logprobs", "top_logprobs"
_TICK_SECONDS = 0.05
_EXPECTED_REQUEST_SECONDS = 2
_CHANGED = Condition()
"""Guards the state of all programs in this process."""
_PROGRAMS: dict[str, "RunningProgram"] = {}
"""The programs whose keys work, by key."""


class RunningProgram:
    """Calls `run` on a new thread, with a key of its own. `run` hands the program to `worker`."""

    def __init__(self, run: Callable[[LLM], Any], worker: Worker) -> None:
        self.outcome, self.has_timed_out = Future[Any](), False
        self.last_refusal: ApiError | None = None
        """Why the server could not read the program's latest request, if it could not."""
        self._worker = worker
        self._key = f"sk-{secrets.token_hex(24)}"
        self._waiting: list[Job] = []
        self._unanswered: list[Job] = []
        self._refusal: ApiError | None = None
        with _CHANGED:
            llm, _PROGRAMS[self._key] = LLM(_server_url(), self._key, _MODEL_NAME), self
        self.outcome.add_done_callback(_announce)
        Thread(target=fulfil, args=(self.outcome, partial(run, llm)), daemon=True).start()

    def next_job(self, seconds: float | None, expected: Callable[[Job], bool] | None = None) -> Job | None:
        """Wait for a request. Return None if the program has finished, was cut off or ran out of time.

        Of parallel requests, an `expected` one comes first, and is awaited briefly.
        """
        job = self._wait_for_job(seconds, expected)
        if self.has_timed_out:
            self._worker.abandon()
        return job

    def _wait_for_job(self, seconds: float | None, expected: Callable[[Job], bool] | None) -> Job | None:
        """While another program waits for the model, only the time in which this one computes counts.

        The other may hold a lock that this one needs.
        """
        spent = overdue = 0.0
        with _CHANGED:
            while not (self.outcome.done() or self._refusal):
                self._waiting = [job for job in self._waiting if not job.is_abandoned]
                is_any_fine = expected is None or overdue >= _EXPECTED_REQUEST_SECONDS
                if job := next(filter(None if is_any_fine else expected, self._waiting), None):
                    self._waiting.remove(job)
                    return job
                if seconds is not None and spent >= seconds:
                    self.has_timed_out = True
                    break
                started, cpu_before = time.monotonic(), self._worker.cpu_seconds()
                is_paused = any(not job.is_abandoned for p in _PROGRAMS.values() for job in p._unanswered)
                is_paused |= seconds is not None and self._worker.is_held_up(seconds)
                has_other_request = bool(self._waiting)
                _CHANGED.wait(_TICK_SECONDS)
                interval = time.monotonic() - started
                spent += min(self._worker.cpu_seconds() - cpu_before, interval) if is_paused else interval
                overdue += interval * has_other_request
        return None

    @property
    def waiting(self) -> list[Job]:
        """The requests that `next_job` will return, in order."""
        with _CHANGED:
            return [job for job in self._waiting if not job.is_abandoned]

    def answer(self, job: Job, event: Event) -> None:
        with _CHANGED:
            self._unanswered = [other for other in self._unanswered if other is not job]
        job.send(event)

    def deliver(self, job: Job, completion: Completion) -> bool:
        """Send a reply to its request, or to the client's retry of it. Return whether anyone was waiting."""
        with _CHANGED:
            key, candidates = job.request.keys[-1], [job, *self._waiting]
            receiver = next((j for j in candidates if not j.is_abandoned and j.request.keys[-1] == key), None)
            self._waiting = [other for other in self._waiting if other is not receiver]
            for answered in {job, receiver or job}:
                self.answer(answered, completion)
        return receiver is not None

    def cut_off(self, refusal: ApiError) -> None:
        """Revoke the key, and refuse the requests that have no reply yet."""
        with _CHANGED:
            _PROGRAMS.pop(self._key, None)
            self._refusal = self._refusal or refusal
            for job in self._unanswered:
                job.send(refusal)
            self._unanswered = []
            _CHANGED.notify_all()

    def _submit(self, job: Job) -> None:
        if name := next(
            filter(job.request.options.model_dump(exclude_defaults=True).get, _ONLY_SERVED), None
        ):
            message = f"Only text-env serve answers {name}, because a request is one turn of an episode."
            return job.send(ApiError(message, "unsupported_parameter", name))
        job.request = replace(job.request, messages=keyless(job.request.messages))
        with _CHANGED:
            if self._refusal:
                job.send(self._refusal)
                return
            self.last_refusal = None
            self._waiting.append(job)
            self._unanswered.append(job)
            _CHANGED.notify_all()


def _announce(_outcome: Future[Any]) -> None:
    with _CHANGED:
        _CHANGED.notify_all()


def _authorise(key: str) -> Submit | None:
    program = _PROGRAMS.get(key)
    return program._submit if program else None


@cache
def _server_url() -> str:
    """Start this process's server. It stays up between rollouts, when no key works."""
    from ...server.http import Server

    notices = Notices()

    def on_refusal(error: ApiError, key: str = "") -> None:
        """A program that catches every exception would otherwise fail without a word."""
        if error.code not in (TOO_LONG, ENDED):
            text = f"A request of the `rollout` program was refused. {error}"
            notices.give(f"{error.code} {error.param}", text)
            if program := _PROGRAMS.get(key):
                program.last_refusal = error

    # Programs seldom close their clients, so kept connections would use up the file descriptors.
    options: dict[str, Any] = {"on_refusal": on_refusal, "keep_alive": False}
    return Server(_authorise, _MODEL_NAME, "127.0.0.1", 0, _MAX_REQUEST_BYTES, **options).url
