"""An episode as blocks of tokens with their numbers, for every view to draw."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from text_env import Episode, Segment, printable

from .colours import MODES

_SUMMED = "logprob", "kl"


@dataclass(frozen=True)
class Token:
    text: str
    numbers: dict[str, float]
    """By mode."""
    ids: list[int]
    """Several, where a character is split across tokens."""


@dataclass(frozen=True)
class Block:
    label: str
    """A source, or `context`, `calls`, `paid`, `reward`, `metrics` or `note`."""
    text: str
    tokens: list[Token] = field(default_factory=list)
    """Of a model's segment."""
    shared: str = ""
    """Lines before `text` that other prompts have too."""


def blocks_of(episode: Episode, other_prompt: str = "") -> list[Block]:
    """`other_prompt` is of another problem; the lines that open both are shared."""
    blocks, turns = [], {(turn.context, turn.segment): index for index, turn in enumerate(episode.turns)}
    for context, history in enumerate(episode.histories):
        if len(episode.histories) > 1:
            blocks.append(Block("context", f"{context + 1} of {len(episode.histories)}"))
        for index, segment in enumerate(history.segments):
            if segment.source == "prompt":
                blocks.append(_prompt(segment, [other_prompt, prompt_of(episode) if context else ""]))
            else:
                tokens = list(_tokens(segment)) if segment.source == "model" else []
                blocks.append(Block(segment.source, printable(segment.text), tokens))
            if (turn := turns.get((context, index - 1))) is not None:  # after the turn's results
                blocks += _after_turn(episode, turn)
    blocks.append(Block("reward", printable(f"{episode.score_text}; ended: {episode.end}")))
    blocks += [Block("metrics", _listed(episode.metrics.items()))] if episode.metrics else []
    return blocks + [Block("note", printable(f"{name}: {note}")) for name, note in episode.notes.items()]


def prompt_of(episode: Episode) -> str:
    return episode.histories[0].segments[0].text if episode.histories else ""


def _prompt(segment: Segment, others: Iterable[str]) -> Block:
    shared = max(map(segment.shared_lines, others), key=len)
    return Block("prompt", printable(segment.text.removeprefix(shared)), shared=printable(shared))


def _after_turn(episode: Episode, turn: int) -> Iterator[Block]:
    calls = episode.turns[turn].calls
    if len(calls) > 1 or any(call.error for call in calls):
        said = (f"{call.name or '?'}{f' ({call.error})' if call.error else ''}" for call in calls)
        yield Block("calls", printable(", ".join(said)))
    if paid := [(reward.name, reward.value) for reward in episode.rewards if reward.turn == turn]:
        yield Block("paid", f"{sum(value for _, value in paid):.3g} ({_listed(paid)})")


def _tokens(segment: Segment) -> Iterator[Token]:
    columns = {name: own for name, mode in MODES.items() if (own := getattr(segment, mode.field, None))}
    start, texts = 0, segment.token_texts or []
    for stop, text in enumerate(texts, 1):
        if text or stop == len(texts):  # a token with no text is the start of the next one's character
            numbers = {
                name: sum(column[start:stop]) / (1 if name in _SUMMED else stop - start)
                for name, column in columns.items()
            }
            finite = {name: number for name, number in numbers.items() if math.isfinite(number)}
            yield Token(printable(text), finite, segment.token_ids[start:stop])
            start = stop


def _listed(pairs: Iterable[tuple[str, float]]) -> str:
    return printable(", ".join(f"{name} {value:.3g}" for name, value in pairs))
