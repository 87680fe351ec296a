"""The steps of the episode loop that differ when a program, and not a simulation, responds to the turns."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ...config.seeds import keyed_seed
from ...dialects.dialect import ParsedTurn
from ...dialects.stopping import TurnOptions
from ...engines.engine import GenerationRequest
from ...errors import Notices, TextEnvError
from ...records.episode import Call, End
from ...records.history import TextHistory
from ...records.segment import joined
from ...server.jobs import Job
from ...server.prompts import TOO_LONG, Prompt, Prompter
from ...server.replies import Completion, complete_turn, valid_calls
from ...server.requests import SCHEMA_ERRORS, ApiError, ChatRequest
from ...tasks.data.chats.conversations import Conversation
from ...tasks.programs import Raised
from ..execution.threads import in_background
from ..loop import EpisodeLoop
from ..scheduler import generate_ahead, result_of
from ..state import EpisodeState, NextTurn
from .state import ProgramState

SAMPLING_OPTIONS = frozenset({"temperature", "top_p", "top_k", "seed"})
_MAX_REFUSALS = 32  # A program that keeps sending requests that do not fit is cut off.
_ENDS: dict[str, End] = {"stop": "answer", "length": "max_new_tokens", "tool_calls": "done"}


class _Prepared(NamedTuple):
    prompt: Prompt
    options: TurnOptions
    request: GenerationRequest | None


@dataclass(frozen=True)
class ProgramLoop(EpisodeLoop):
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The run's sampling settings, which override a program's."""
    follows: Collection[str] = ()
    """The sampling options in which a request has its way, as it has when the model is served."""
    notices: Notices = field(default_factory=Notices)
    _prompters: dict[EpisodeState, Prompter] = field(default_factory=dict)
    _prepared: dict[EpisodeState, dict[Job, _Prepared]] = field(default_factory=dict)
    """For each episode, the requests that are accepted and have no turn yet."""
    _calls: dict[tuple[EpisodeState, str], Call] = field(default_factory=dict)

    async def play(self, state: EpisodeState, judged: bool) -> None:
        await super().play(state, judged)
        if state.episode.end == "timeout" and not state.episode.turns:
            self.timeouts.record_program(has_timed_out=True)
        self.timeouts.record_ended_program(state)

    async def _start(self, state: EpisodeState) -> None:
        assert isinstance(state, ProgramState)
        assert state.task is not None
        self._prompters[state] = Prompter(state.task, self.dialect, self.codec, self.max_length)
        self._prepared[state] = {}
        await generate_ahead(partial(self._parallel_requests, state))
        await self._receive(state)

    async def _respond(self, state: EpisodeState, parsed: ParsedTurn) -> None:
        """Send the last turn to the program, and wait for its next request."""
        assert isinstance(state, ProgramState)
        assert state.job is not None
        turns, history, request = state.episode.turns, state.history, state.job.request
        turn = turns[-1]
        if replayed := self.player.stored_episode(state):
            stored = replayed.turns[len(turns) - 1]
            turn.said, turn.finish_reason = stored.said, stored.finish_reason
            turn.calls = [c if c.error == "malformed" else replace(c, result=None) for c in stored.calls]
        else:
            complete_turn(turn, parsed, self.dialect_of_last_turn(state), request)
        turn.request = state.request_key(state.job)
        del self._prepared[state][state.job]
        # Mistral's templates accept only ids of nine letters and digits.
        ids = [f"c{keyed_seed(turn.request, n) % 16**8:08x}" for n in range(len(valid_calls(turn)))]
        self._calls.update({(state, i): call for i, call in zip(ids, valid_calls(turn), strict=True)})
        written = sum(len(segment.token_ids) for segment in history.last_turn)
        completion = Completion(turn, ids, history.token_count - written, written)
        self._prompters[state].remember(request, history.segments, completion)
        if not state.program.deliver(state.job, completion):
            self.notices.give(
                "abandoned",
                "The program stopped waiting for a reply, which still counts as a turn. A reply can take as "
                "long as a whole rollout, so create the client with timeout=None.",
            )
        await self._receive(state)
        # A reply to which the program has nothing to do says nothing of whether its tools work.
        if state.episode.end == "timeout" or turn.calls or not request.tools:
            self.timeouts.record_program(has_timed_out=state.episode.end == "timeout")

    async def _receive(self, state: ProgramState) -> None:
        """Make the next request the current context, or end the episode. A refused program may try again."""
        stored = self.player.stored_episode(state)
        wanted = [turn.request for turn in stored.turns[len(state.episode.turns) :][:1]] if stored else []
        expected = (lambda job: state.request_key(job) in wanted) if wanted else None
        refusal = None
        for _ in range(_MAX_REFUSALS):
            job = await result_of(in_background(partial(state.program.next_job, state.time_limit, expected)))
            if job is None:
                break
            self._record_results(state, job.request)
            if stored and not wanted and stored.end == "max_length":  # A replay has no limit of its own.
                return state.end("max_length")
            try:
                return self._open(state, job, self._prepared[state].get(job) or self._prepare(state, job))
            except ApiError as error:
                state.has_overflowed |= error.code == TOO_LONG
                state.program.answer(job, refusal := error)
        self._end(state, refusal, keeps_asking=job is not None)

    def _prepare(self, state: ProgramState, job: Job) -> _Prepared:
        prompt, options = self._prompters[state].prompt(job.request), self._options_of(job.request)
        key = state.sampling_key_of(job, options, self._prepared[state])
        turn = NextTurn(prompt.token_ids, job.request.tools, options, key)
        try:
            request = self.player.request_for(
                turn, self.dialect.following(prompt.added.text), self.codec, self.max_length
            )
        except (TextEnvError, *SCHEMA_ERRORS) as error:
            raise ApiError(str(error), "unsupported_parameter") from None
        return self._prepared[state].setdefault(job, _Prepared(prompt, options, request))

    def _parallel_requests(self, state: ProgramState) -> Iterator[GenerationRequest]:
        """Yield the requests that wait behind the current one. Each still becomes a turn of its own."""
        for job in state.program.waiting[: self.max_turns - len(state.episode.turns) - 1]:
            if job not in self._prepared[state]:
                with suppress(ApiError):  # The request is refused when its turn comes.
                    yield from filter(None, [self._prepare(state, job).request])

    def _end(self, state: ProgramState, refusal: ApiError | None, keeps_asking: bool) -> None:
        outcome, turns = state.program.outcome, state.episode.turns
        has_returned = outcome.done() and not (state.program.has_timed_out or outcome.exception())
        has_failed = keeps_asking or (has_returned and isinstance(outcome.result(), Raised))
        if refusal and ((has_failed and refusal.code != TOO_LONG) or not turns):
            # The model is not to blame for a first prompt that does not fit.
            raise TextEnvError(f"A request of the `rollout` program was refused. {refusal}")
        hidden = state.program.last_refusal if has_returned and not has_failed else None
        if hidden and (not turns or hidden.code == "unsupported_parameter"):
            # It has caught the error, and would give the model a reward for a turn that it never had.
            raise TextEnvError(f"The last request of the `rollout` program was refused. {hidden}")
        # A program with parallel requests may raise the error of one only after the others have finished.
        if (refusal and refusal.code == TOO_LONG) or (has_failed and state.has_overflowed):
            state.end("max_length")
        elif state.program.has_timed_out or not outcome.done():
            state.end("timeout")
        else:
            state.end(_ENDS[turns[-1].finish_reason] if turns else "done")

    def _open(self, state: ProgramState, job: Job, prepared: _Prepared) -> None:
        """Append to the context that the request continues. If there is none, begin a new one."""
        episode, messages = state.episode, job.request.messages
        state.accept(job)
        prompt, state.turn_options, state.request = prepared
        turn = prompt.earlier and prompt.earlier.completion.turn
        if turn and len(episode.histories[turn.context].segments) == turn.segment + 1:
            state.current_context, calls = turn.context, valid_calls(turn)
            state.history.add(prompt.added)
            for call, result in zip(calls, prompt.later, strict=False):
                call.result = result["content"]
            turn.note = str(Conversation(list(rest))) if (rest := prompt.later[len(calls) :]) else ""
            return
        # A second continuation of one reply keeps its ids too, but as a prompt, so they are trained once.
        state.current_context = len(episode.histories)
        episode.histories.append(TextHistory.from_segments([joined("prompt", prompt.segments)]))
        episode.openings.append(Conversation(messages))
        if not turn and episode.turns and any(message["role"] == "assistant" for message in messages):
            self.notices.give(
                "contexts",
                "A request of the program does not extend an earlier request and its reply, so it begins a "
                "new context. That is exact, but slower. The metric program/new_contexts says how often.",
            )

    def _record_results(self, state: ProgramState, request: ChatRequest) -> None:
        for message in request.messages:
            if (call := self._calls.get((state, message.get("tool_call_id", "")))) and call.result is None:
                call.result = message["content"]

    def _options_of(self, request: ChatRequest) -> TurnOptions:
        asked = request.options.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True)
        followed = {name: value for name, value in asked.items() if name in self.follows}
        overridden = [n for n, value in asked.items() if n not in followed and value != self.sampling.get(n)]
        if self.sampling and overridden:
            self.notices.give(
                "sampling",
                f"The run's settings override the program's {' and '.join(overridden)}"
                + ("." if self.follows else " in training, which needs varied episodes."),
            )
        seed = followed.pop("seed", None)
        return replace(request.turn_options, sampling=followed, seed=seed)
