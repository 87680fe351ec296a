"""The interface of an inference engine. It works on token ids, and knows nothing of episodes or tools."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from ..config.seeds import keyed_uniform
from ..errors import TextEnvError
from ..records.segment import TokenSet

if TYPE_CHECKING:
    from ..models.policy import Policy


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    """0 means greedy decoding. The log-probabilities are then those at temperature 1."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0


class StopCondition(Protocol):
    """Follows one generation token by token. It decides where to stop, and may force the next tokens."""

    forced: deque[int]
    """Tokens that must come next, whatever the model would sample. The engine removes each as it is used."""
    stop_strings: Sequence[str]
    """For an engine that cannot call `should_stop` after every token."""

    def should_stop(self, token: int) -> bool:
        """Receive the next token, sampled or forced, and return whether the generation ends with it."""


class Constraint(Protocol):
    """Says which tokens may come next. A token that is the only one allowed is forced."""

    allowed: TokenSet | None
    """None allows any token."""

    def advance(self, token: int) -> bool:
        """Receive the next token, after the stop condition has. Return whether the generation is complete."""


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: SamplingParams = SamplingParams()
    seed: tuple[int, ...] = (0,)
    """Each token is drawn with a hash of this key and its position, so batching cannot change a draw."""
    eos_ids: frozenset[int] = frozenset()
    stop: StopCondition | None = None
    constraint: Constraint | None = None
    alternatives: int = 0
    """How many of the likeliest tokens the local engine reports for each sampled one."""

    def __post_init__(self) -> None:
        if not self.prompt_ids:
            raise TextEnvError("A context is empty, so the model has nothing to continue.")


@dataclass
class Generation:
    """The tokens generated for a request. `logprobs` and `values` are empty if the engine has none."""

    request: GenerationRequest
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    forced: set[int] = field(default_factory=set)
    """The indices in `token_ids` of the tokens that the stop condition or the constraint forced."""
    allowed: dict[int, TokenSet] = field(default_factory=dict)
    """By its index, the tokens that a constrained token was sampled from."""
    alternatives: dict[int, dict[int, float]] = field(default_factory=dict)
    """By its index, the likeliest tokens in a sampled token's place, with their log-probabilities."""

    @property
    def context(self) -> list[int]:
        """The prompt, followed by the tokens so far."""
        return self.request.prompt_ids + self.token_ids

    @property
    def tokens_left(self) -> int:
        return self.request.max_new_tokens - len(self.token_ids)

    @property
    def next_allowed(self) -> TokenSet | None:
        """The tokens that may come next. None allows any."""
        stop, constraint = self.request.stop, self.request.constraint
        if stop is not None and stop.forced:
            return (stop.forced[0],)
        return None if constraint is None else constraint.allowed

    @property
    def next_is_forced(self) -> bool:
        return isinstance(allowed := self.next_allowed, tuple) and len(allowed) == 1

    def next_uniform(self, ahead: int = 0) -> float:
        """Return the random number in [0, 1) for sampling the next token, or the one `ahead` after it."""
        return keyed_uniform(*self.request.seed, len(self.request.prompt_ids) + len(self.token_ids) + ahead)

    def append(self, token: int, logprob: float, value: float | None = None) -> bool:
        """Append a sampled token, or a forced token in its place. Return whether it was the last."""
        stop, constraint = self.request.stop, self.request.constraint
        if (allowed := self.next_allowed) is not None and self.next_is_forced:
            self.forced.add(len(self.token_ids))
            token = stop.forced.popleft() if stop is not None and stop.forced else allowed[0]
        elif allowed is not None:
            self.allowed[len(self.token_ids)] = allowed
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if value is not None:
            self.values.append(value)
        stopped = stop is not None and stop.should_stop(token)
        is_complete = constraint is not None and constraint.advance(token)
        return stopped or is_complete or token in self.request.eos_ids or self.tokens_left <= 0

    def append_forced(self, value: float | None = None) -> bool:
        """Append tokens for as long as they are forced. Return whether one of them was the last."""
        while self.next_is_forced:
            if self.append(0, 0.0, value):
                return True
        return False


class Engine:
    """Generates tokens for a batch of requests. Call `add` and `step` inside a `session`."""

    context_window: int | None = None
    """The maximum length of a prompt and its generation together, if the model has one."""
    is_remote = False
    """Whether a server forms the batches, so that a request gains nothing by waiting for others."""
    applies_constraints = True
    serves_clients = False
    """Set this if the requests come from unrelated clients, so that no single one may hold up the others."""

    def add(self, request: GenerationRequest) -> None:
        """Queue a request. It may be added while other requests are still being decoded."""
        raise NotImplementedError

    def cancel(self, request: GenerationRequest) -> None:
        """Stop working on a request that nobody waits for. An engine that cannot may still finish it."""

    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        """Make progress on the queued requests, and return the generations that finished.

        `keep_cached` is a hint: later requests will extend these token sequences.
        """
        raise NotImplementedError

    def set_weights(self, policy: "Policy") -> None:
        """Generate with the current weights of `policy` from now on. It is called between sessions."""
        raise NotImplementedError

    def how_many_fit(self, prompts: Sequence[list[int]], max_new_tokens: int) -> int:
        """Return how many of the first prompts should be in progress at once. It is at least one."""
        return len(prompts)

    @contextmanager
    def session(self) -> Iterator[None]:
        """The weights do not change during a session, and no cache outlives it. Sessions may be nested."""
        yield

    def abort(self) -> None:
        """Make an engine that waits for a server raise soon. A signal handler may call this."""

    def close(self) -> None:
        """Free whatever the engine holds outside this process. It cannot be used afterwards."""

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Generation]:
        """Run the requests to completion, and return their generations in the same order."""
        finished: dict[GenerationRequest, Generation] = {}
        with self.session():
            for request in requests:
                self.add(request)
            while len(finished) < len(requests):
                finished |= {generation.request: generation for generation in self.step()}
        return [finished[request] for request in requests]
