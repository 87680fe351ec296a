"""A player that repeats the turns of stored episodes."""

from collections.abc import Mapping
from dataclasses import replace

from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, ParsedTurn
from ...dialects.line import Line
from ...records.episode import End, Episode
from ...records.history import TextHistory
from ..state import EpisodeState
from .player import Player, Stop, WrittenTurn


class ReplayPlayer(Player):
    """Repeats the stored calls without parsing any text, so it needs neither the model nor its tokenizer."""

    dialect = Line()
    stored: Mapping[int | None, Episode]
    """Several episodes may share a problem, so they are known by the sampling seed of their replay."""

    def stored_episode(self, state: EpisodeState) -> Episode:
        return self.stored[state.seed]

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn | Stop:
        stored, number = self.stored[state.seed], len(state.episode.turns)
        if number == len(stored.turns):
            # If the player had failed, `finish` was not called.
            was_finished = stored.end != "stopped" or any(reward.turn is None for reward in stored.rewards)
            return Stop(stored.end or "stopped", None if was_finished else stored.unscored)
        turn = stored.turns[number]
        history = TextHistory.from_segments(stored.histories[turn.context].segments[: turn.segment + 1])
        # The context gets its stored tokens back, because a reward function may count them.
        state.history.segments[:] = history.segments[: -len(history.last_turn)]
        calls = [c if c.error == "malformed" else replace(c, result=None, error=None) for c in turn.calls]
        answer = stored.answer if turn is stored.turns[-1] else None
        # Only the simulation's reasons to end are checked again. A token limit or EOS is taken as stored.
        reason: End = (
            "no_call" if stored.end is None or stored.end in ("done", "timeout", "crash") else stored.end
        )
        return WrittenTurn(
            history.last_turn, ParsedTurn(calls, answer, turn.said, turn.thought, reason, turn.ending)
        )
