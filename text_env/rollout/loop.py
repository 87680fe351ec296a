"""The episode loop: one coroutine that plays one episode from its start to its score."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ..dialects.codec import Codec
from ..dialects.dialect import Dialect, ParsedTurn
from ..records.episode import End, Turn
from ..records.history import TextHistory
from ..tasks.simulation import Outcome
from .contexts import keep_last_turns, open_context, reopen_context
from .execution.calls import execute_calls
from .execution.task_code import CharacterFailed
from .execution.threads import ThreadPool
from .failures import TimeoutLimit
from .players.player import Player, Stop
from .scheduler import job_result, leave_batch, quick_result, result_of
from .state import EpisodeState

Result = TypeVar("Result")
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
    history: int | None = None
    """The maximum number of earlier turns in a context."""
    pool: ThreadPool = _CALLERS_THREAD
    """Runs the task's code, so that a slow call holds up only its own episode."""

    async def play(self, state: EpisodeState, judged: bool) -> None:
        """Play one episode, and leave its record in `state.episode`."""
        try:
            await self._start(state)
            while state.episode.end is None:
                if self.is_full(state.history):
                    state.end("max_length")
                elif len(state.episode.turns) >= self.max_turns:
                    state.end("max_turns")
                else:
                    await self._play_turn(state)
        except CharacterFailed as failure:
            state.lose_character(failure)
        if not state.has_characters:  # Otherwise `finish` may still ask one.
            await leave_batch()
        await self._run(state, partial(state.score, judged))
        await self._run(state, state.close)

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
            outcome = await self._run(state, partial(self._execute, state, parsed))
            self.timeouts.record(state)
        if outcome is None or outcome.done:
            state.episode.answer = parsed.answer
        if outcome is None:
            state.end(self.end_reason(state, parsed))
        else:
            self.append_results(state, outcome)

    def _execute(self, state: EpisodeState, parsed: ParsedTurn) -> Outcome | None:
        outcome = execute_calls(state, parsed.calls, state.tools.get, self.max_tool_response)
        if outcome is not None:
            self._ask_legal_calls(state)
        return outcome

    def _ask_legal_calls(self, state: EpisodeState) -> None:
        """The simulation is asked only if a turn follows. It may have no move left at the limit."""
        stored = self.player.stored_episode(state)
        if state.episode.end is None and len(state.episode.turns) < (
            len(stored.turns) if stored else self.max_turns
        ):
            state.ask_legal_calls()

    async def _start(self, state: EpisodeState) -> None:
        if state.has_characters:
            await self._run(state, state.start)
        else:
            started = self.pool.submit(state.start)
            # A quick `start` finishes before the next begins, in case it seeds a global random generator.
            wait([started], _HEAD_START_SECONDS)
            await result_of(started)
        open_context(state, self.dialect, self.codec)
        if state.code.lists_calls:
            await self._run(state, partial(self._ask_legal_calls, state))

    async def _run(self, state: EpisodeState, function: Callable[[], Result]) -> Result:
        """Call a function that runs the task's code."""
        if state.has_characters:
            return await job_result(function, self.pool)
        if state.waits_only_for_a_thread:
            return await quick_result(function, self.pool)
        return await result_of(self.pool.submit(function))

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
        """Append the results of the last turn, and begin a new context after a reset or for `history`."""
        turn, history = state.episode.turns[-1], state.history
        goes_on = not history.completed
        has_failed = turn.calls and not turn.note and all(call.error for call in turn.calls)
        if goes_on and self.history == 0 and outcome.new_context is None and not has_failed:
            # The results open the next context, so this one does not need them.
            results = "\n".join(call.result or "" for call in turn.calls) or turn.note
            return reopen_context(state, self.dialect, self.codec, results)
        written = history.last_turn
        history.add(self.dialect.reply(self.codec, turn.text, turn.calls, turn.note))
        if goes_on and outcome.new_context is not None:
            state.resets += 1
            reopen_context(state, self.dialect, self.codec, outcome.new_context)
        elif goes_on and self.history:
            keep_last_turns(state, [*written, history.segments[-1]], self.history)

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
