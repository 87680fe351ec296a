"""Converts an episode to labelled blocks of text and tokens, which all of the transcript views draw."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from text_env import Episode, Segment, printable

from .colours import MODES

# When several tokens form one character, these numbers are summed. The others are averaged.
_SUMMED = "logprob", "kl", "teacher"
SPOKEN_LABELS = "prompt", "model", "tool", "forced"
"""The labels of the blocks that the model read or wrote. The others are annotations."""


@dataclass(frozen=True)
class Token:
    """A model token as it is displayed. Tokens that together form one character are merged into one."""

    text: str
    numbers: dict[str, float]
    """The token's advantage, value, log-probability and KL, by colour mode. Any of them may be missing."""
    ids: list[int]
    """The token ids. There are several if a character is split across tokens."""


@dataclass(frozen=True)
class Block:
    """One labelled row of a transcript: a segment, or an annotation such as the episode's reward."""

    label: str
    """The segment's source, or `character`, `context`, `calls`, `earned`, `reward`, `metrics` or `note`."""
    text: str
    tokens: list[Token] = field(default_factory=list)
    """The tokens of a model segment. It is empty for every other block."""
    shared: str = ""
    """The prompt lines that come before `text` and that other prompts also start with. Views fold them."""


def blocks_of(episode: Episode, other_prompt: str = "", with_tokens: bool = True) -> list[Block]:
    """Convert an episode to blocks, in reading order.

    `other_prompt` is the prompt of a different problem. The lines that both prompts start with go into
    `Block.shared`.
    """
    blocks, turns = (
        list[Block](),
        {(turn.context, turn.segment): index for index, turn in enumerate(episode.turns)},
    )
    blocks += _replies(episode, None)
    for context, history in enumerate(episode.histories):
        if len(episode.histories) > 1:
            blocks.append(Block("context", f"{context + 1} of {len(episode.histories)}"))
        for index, segment in enumerate(history.segments):
            if segment.source == "prompt":
                blocks.append(_prompt_block(segment, [other_prompt, prompt_of(episode) if context else ""]))
            else:
                tokens = list(_tokens(segment)) if segment.source == "model" and with_tokens else []
                blocks.append(Block(segment.source, printable(segment.text), tokens))
            blocks += _replies(episode, turns.get((context, index), -1))
            if (turn := turns.get((context, index - 1))) is not None:  # after the turn's tool results
                blocks += _turn_annotations(episode, turn)
    blocks.append(Block("reward", printable(f"{episode.score_text}; ended: {episode.end}")))
    blocks += [Block("metrics", _format_values(episode.metrics.items()))] if episode.metrics else []
    return blocks + [Block("note", printable(f"{name}: {note}")) for name, note in episode.notes.items()]


def prompt_of(episode: Episode) -> str:
    return episode.histories[0].segments[0].text if episode.histories else ""


def _replies(episode: Episode, turn: int | None) -> list[Block]:
    return [Block("character", printable(reply)) for reply in episode.replies_after(turn)]


def _prompt_block(segment: Segment, others: Iterable[str]) -> Block:
    shared = max(map(segment.shared_lines, others), key=len)
    return Block("prompt", printable(segment.text.removeprefix(shared)), shared=printable(shared))


def _turn_annotations(episode: Episode, turn: int) -> Iterator[Block]:
    """Yield a turn's calls, if there were several or one failed, and the rewards given for that turn."""
    calls = episode.turns[turn].calls
    if len(calls) > 1 or any(call.error for call in calls):
        descriptions = (f"{call.name or '?'}{f' ({call.error})' if call.error else ''}" for call in calls)
        yield Block("calls", printable(", ".join(descriptions)))
    if rewards := [(reward.name, reward.value) for reward in episode.rewards if reward.turn == turn]:
        yield Block("earned", f"{sum(value for _, value in rewards):.3g} ({_format_values(rewards)})")


def _tokens(segment: Segment) -> Iterator[Token]:
    columns = {name: column for name, mode in MODES.items() if (column := getattr(segment, mode.field, None))}
    start, texts = 0, segment.token_texts or []
    for stop, text in enumerate(texts, 1):
        # A token with no text is the start of a character that a later token completes.
        if text or stop == len(texts):
            numbers = {
                name: sum(column[start:stop]) / (1 if name in _SUMMED else stop - start)
                for name, column in columns.items()
            }
            finite = {name: number for name, number in numbers.items() if math.isfinite(number)}
            yield Token(printable(text), finite, segment.token_ids[start:stop])
            start = stop


def _format_values(pairs: Iterable[tuple[str, float]]) -> str:
    return printable(", ".join(f"{name} {value:.3g}" for name, value in pairs))
