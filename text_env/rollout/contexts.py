"""Begins the contexts of an episode: at its start, after a reset, and when `history` drops old turns."""

from ..dialects.codec import Codec
from ..dialects.dialect import Dialect
from ..errors import TextEnvError
from ..records.history import TextHistory
from ..records.segment import Segment, joined
from .state import EpisodeState


def open_context(state: EpisodeState, dialect: Dialect, codec: Codec) -> None:
    """Begin a new history with the task's prompt and the simulation's latest initial observation."""
    assert state.task is not None
    state.prompt = dialect.opening(codec, state.task, state.tools, state.opening)
    state.recent_turns, state.first_visible_turn = [], len(state.episode.turns)
    state.episode.histories.append(TextHistory.from_segments([state.prompt]))


def reopen_context(state: EpisodeState, dialect: Dialect, codec: Codec, opening: str) -> None:
    state.history.complete()
    state.episode.openings.append(opening)
    open_context(state, dialect, codec)


def keep_last_turns(state: EpisodeState, latest: list[Segment], count: int) -> None:
    """Begin a new context if this one has more than `count` turns. `latest` is its last turn and the reply.

    The turns that are kept have the ids that were sampled, but as a prompt, so they are trained once.
    """
    assert state.prompt is not None
    state.recent_turns.append(joined("prompt", latest))
    if len(state.recent_turns) > count:
        del state.recent_turns[0]
        state.first_visible_turn += 1
        state.history.complete()
        state.episode.openings.append(state.opening)
        prompt = joined("prompt", [state.prompt, *state.recent_turns])
        state.episode.histories.append(TextHistory.from_segments([prompt]))


def check_prompt_fits(history: TextHistory, limit: int | None, limit_name: str) -> None:
    if history.token_count == 0:
        raise TextEnvError("A prompt is empty, so the model has nothing to continue.")
    if limit is not None and history.token_count >= limit:
        raise TextEnvError(
            f"A prompt of {history.token_count} tokens leaves no room in {limit_name} of {limit}. "
            f"It ends: {history.text[-60:]!r}"
        )
