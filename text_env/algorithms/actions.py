"""Reading and writing the numbers that belong to an episode's actions: the tokens that the model chose."""

import ctypes
from collections import defaultdict
from itertools import accumulate, islice
from typing import Literal

import torch
from torch import Tensor

from ..models.policy import Context
from ..records.episode import Episode
from ..records.picture import pictures_in
from ..records.segment import TokenSet

Column = Literal["logprobs", "values", "advantages", "kls", "teacher_kls", "sampler_logprobs"]


def is_trainable(episode: Episode) -> bool:
    """Whether an episode has a score, and an action to attribute it to."""
    return episode.score is not None and bool(episode.model_segments)


def rounding_error(episode: Episode) -> float:
    """Return how far rounding may have moved an episode's score. Smaller differences are not a signal.

    Each reward adds an error in proportion to its own size, even if the rewards cancel.
    """
    values = [reward.value for reward in episode.rewards]
    return max(sum(abs(value) * (2e-7 if _was_float32(value) else 1e-9) for value in values), 1e-13)


def _was_float32(value: float) -> bool:
    """Whether a number was rounded to float32, like 0.699999988079071. 0.5 needed no rounding."""
    return ctypes.c_float(value).value == value and float(f"{value:.9g}") != value


def contexts_of(episode: Episode) -> list[Context]:
    """Return each context in which the model acted, with exactly the token ids that it saw and sampled."""
    contexts = []
    for history in episode.histories:
        actions, allowed, position = list[int](), list[TokenSet | None](), 0
        for segment in history.segments:
            start, position = position, position + len(segment.token_ids)
            if segment.source == "model":
                actions += range(start, position)
                allowed += segment.allowed or [None] * (position - start)
        if actions:
            sets, pictures = allowed if any(allowed) else (), pictures_in(history.text)
            contexts.append(Context(history.token_ids, actions, allowed=sets, pictures=pictures))
    return contexts


def actions_by_turn(episode: Episode) -> list[range]:
    """Return the indices of each turn's actions. A turn whose tokens were all forced has none."""
    numbers = {(turn.context, turn.segment): number for number, turn in enumerate(episode.turns)}
    spans, start, count = [range(0)] * len(episode.turns), 0, 0
    for context, history in enumerate(episode.histories):
        for index, segment in enumerate(history.segments):
            count += len(segment.token_ids) if segment.source == "model" else 0
            if (number := numbers.get((context, index))) is not None:
                spans[number], start = range(start, count), count
    return spans


def read_column(episode: Episode, column: Column) -> Tensor:
    """Join one of the model segments' lists into a tensor with one entry per action."""
    return torch.tensor([number for segment in episode.model_segments for number in getattr(segment, column)])


def write_column(episode: Episode, column: Column, numbers_T: Tensor) -> None:
    """Store one number per action in the model segments, where the run folder and the viewer find it."""
    numbers = iter(numbers_T.tolist())
    for segment in episode.model_segments:
        setattr(segment, column, list(islice(numbers, len(segment.token_ids))))


def rewards_by_action(episode: Episode) -> dict[int, float]:
    """Assign each reward to the last action before it. Return the totals by action index, in order.

    A reward from a tool goes to the last token of the turn that called it, and the final reward goes to the
    episode's last action. That last action is always in the result, even with a reward of 0.
    """
    places, counts = [], []
    for context, history in enumerate(episode.histories):
        for index, segment in enumerate(history.segments):
            places.append((context, index))
            counts.append(len(segment.token_ids) if segment.source == "model" else 0)
    actions_so_far = dict(zip(places, accumulate(counts), strict=True))
    totals = defaultdict(float, {sum(counts) - 1: 0.0})
    for reward in episode.rewards:
        turn = None if reward.turn is None else episode.turns[reward.turn]
        count = sum(counts) if turn is None else actions_so_far[turn.context, turn.segment]
        totals[max(count - 1, 0)] += reward.value
    return dict(sorted(totals.items()))
