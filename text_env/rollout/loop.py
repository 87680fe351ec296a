"""The episode loop: one coroutine that plays one episode from its start to its score."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial

from ..dialects.codec import Codec
from ..dialects.dialect import Dialect, ParsedTurn
from ..errors import TextEnvError
from ..records.episode import End, Turn
from ..records.history import TextHistory
from ..tasks.simulation import Outcome
from .execution.calls import execute_calls
from .execution.threads import ThreadPool
from .failures import TimeoutLimit
from .players.player import Player, Stop
from .scheduler import leave_batch, result_of
from .state import EpisodeState

_HEAD_START_SECONDS = 0.005
_CALLERS_THREAD = ThreadPool(1)


@dataclass(frozen=True)
class EpisodeLoop:
    """The rules that all episodes of a rollout share. What changes is kept in each `EpisodeState`."""

    player: Player
    dialect: Dialect
    codec: Codec
    max_turns: int
    max_length: int | None
    """The maximum number of tokens in a context, with the model's context window taken into account."""
    max_tool_response: int
    timeouts: TimeoutLimit
    pool: ThreadPool = _CALLERS_THREAD
    """Runs the task's code, so that a slow call holds up only its own episode."""

    async def play(self, state: EpisodeState, judged: bool) -> None:
        """Play one episode, and leave its record in `state.episode`."""
        await self._start(state)
        while state.episode.end is None:
            if self.is_full(state.history):
                state.end("max_length")
            elif len(state.episode.turns) >= self.max_turns:
                state.end("max_turns")
            else:
                await self._play_turn(state)
        await leave_batch()
        await self._in_pool(partial(state.score, judged))
        await self._in_pool(state.close)

    async def _play_turn(self, state: EpisodeState) -> None:
        dialect = self.dialect.following(state.history.segments[-1].text)
        written = await self.player.take_turn(state, dialect, self.codec, self.max_length)
        if isinstance(written, Stop):
            state.episode.unscored = written.unscored
            state.end(written.reason)
            return
        for segment in written.segments:
            state.history.add(segment)
        parsed = written.parsed or self.parse(state)
        self.record_turn(state, parsed)
        await self._respond(state, parsed)

    async def _respond(self, state: EpisodeState, parsed: ParsedTurn) -> None:
        """Run the last turn's calls, and append their results or end the episode."""
        outcome = None
        if parsed.calls or state.code.has_after_turn:
            execute = partial(execute_calls, state, parsed.calls, state.tools.get, self.max_tool_response)
            outcome = await result_of(self.pool.submit(execute))
            self.timeouts.record(state)
        if outcome is None or outcome.done:
            state.episode.answer = parsed.answer
        if outcome is None:
            state.end(self.end_reason(state, parsed))
        else:
            self.append_results(state, outcome)

    async def _start(self, state: EpisodeState) -> None:
        started = self.pool.submit(state.start)
        # A quick `start` finishes before the next begins, in case it seeds a global random generator.
        wait([started], _HEAD_START_SECONDS)
        await result_of(started)
        open_context(state, self.dialect, self.codec)

    async def _in_pool(self, function: Callable[[], None]) -> None:
        await result_of(self.pool.submit(function))

    def parse(self, state: EpisodeState) -> ParsedTurn:
        """Parse the last turn. Nothing else is parsed, so a prompt or a result can never act as a call."""
        return self.dialect_of_last_turn(state).read(state.history.last_turn_text, state.tools)

    def dialect_of_last_turn(self, state: EpisodeState) -> Dialect:
        before = state.history.segments[: -len(state.history.last_turn)]
        return self.dialect.following(before[-1].text) if before else self.dialect

    def record_turn(self, state: EpisodeState, parsed: ParsedTurn) -> None:
        """Add the turn at the end of the history to the episode's turns."""
        history = state.history
        turn = Turn(state.context, len(history.segments) - 1, history.last_turn_text)
        turn.said, turn.thought = parsed.said if parsed.answer is None else parsed.answer, parsed.thought
        turn.ending = self._ending(history) if parsed.ending is None else parsed.ending
        state.episode.turns.append(turn)

    def _ending(self, history: TextHistory) -> str:
        last = history.segments[-1]
        is_eos = last.token_ids and last.token_ids[-1] in self.player.eos_ids
        eos = last.token_texts[-1] if is_eos and last.token_texts else ""
        return self.dialect.ending_of(history.last_turn_text) or eos

    def append_results(self, state: EpisodeState, outcome: Outcome) -> None:
        """Append the results of the last turn, and reset the context if the simulation asked for that."""
        turn = state.episode.turns[-1]
        state.history.add(self.dialect.reply(self.codec, turn.text, turn.calls, turn.note))
        if outcome.new_context is not None and not state.history.completed:
            state.history.complete()
            state.episode.openings.append(outcome.new_context)
            open_context(state, self.dialect, self.codec)

    def end_reason(self, state: EpisodeState, parsed: ParsedTurn) -> End:
        """Return why the episode ends, given that its last turn got no response."""
        if parsed.answer is not None:
            return "answer"
        if parsed.stop_reason is not None:
            return parsed.stop_reason
        ids = [token for segment in state.history.last_turn for token in segment.token_ids]
        if ids and ids[-1] in self.player.eos_ids | self.dialect.end_ids:
            return "eos"
        if self.is_full(state.history):
            return "max_length"
        return "max_new_tokens" if len(ids) == self.player.max_new_tokens else "no_call"

    def is_full(self, history: TextHistory) -> bool:
        return self.max_length is not None and history.token_count >= self.max_length


def open_context(state: EpisodeState, dialect: Dialect, codec: Codec) -> None:
    """Begin a new history with the task's prompt and the simulation's latest initial observation."""
    assert state.task is not None
    prompt = dialect.opening(codec, state.task, state.tools, state.opening)
    state.episode.histories.append(TextHistory.from_segments([prompt]))


def check_prompt_fits(history: TextHistory, limit: int | None, limit_name: str) -> None:
    if history.token_count == 0:
        raise TextEnvError("A prompt is empty, so the model has nothing to continue.")
    if limit is not None and history.token_count >= limit:
        raise TextEnvError(
            f"A prompt of {history.token_count} tokens leaves no room in {limit_name} of {limit}. "
            f"It ends: {history.text[-60:]!r}"
        )
