"""The interface between the episode loop and whoever writes the turns."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, ParsedTurn
from ...engines.engine import Engine, GenerationRequest
from ...records.episode import End, Episode
from ...records.segment import Segment
from ..state import EpisodeState, NextTurn


@dataclass(frozen=True)
class WrittenTurn:
    segments: list[Segment]
    parsed: ParsedTurn | None = None
    """Set by a player that already knows its calls. Otherwise the dialect parses the segments' text."""


@dataclass(frozen=True)
class Stop:
    """Returned in place of a turn, to end the episode."""

    reason: End = "stopped"
    unscored: str | None = None
    """Why the episode must not be scored, such as a server that failed."""


class Player:
    """Writes the turns of episodes. One player serves all the episodes of a rollout."""

    tokenizer: Any = None
    """Without a tokenizer, the episodes contain text but no token ids."""
    engine: Engine | None = None
    """The engine that the scheduler batches this player's requests for, if it makes any."""
    dialect: Dialect | None = None
    """Set by a player that works in only one dialect."""
    context_window: int | None = None
    """The maximum number of tokens in a context."""
    max_new_tokens: int | None = None
    """The maximum number of tokens in a turn."""
    eos_ids: frozenset[int] = frozenset()

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn | Stop:
        """Write the next turn, without taking the context past `max_length` tokens.

        All episodes share the thread that this runs on, so wait only through `scheduler`'s functions.
        """
        raise NotImplementedError

    def request_for(
        self, turn: NextTurn, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> GenerationRequest | None:
        """Return what the player will ask of its engine, if it has one.

        Raise if it cannot write such a turn.
        """
        return None

    def stored_episode(self, state: EpisodeState) -> Episode | None:
        """Return the record that an episode repeats, if this player is replaying."""
        return None

    def context_limit(self, max_length: int | None) -> int | None:
        """Return the smaller of `max_length` and the player's own limit."""
        return min((limit for limit in (max_length, self.context_window) if limit is not None), default=None)

    def session(self) -> AbstractContextManager[None]:
        """Keep the engine's cache from turn to turn while this context manager is open."""
        return self.engine.session() if self.engine else nullcontext()
