"""From scored episodes to the examples that the update trains on."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..episode import Episode
from ..models.policy import Context
from .advantages import RunningMoments, gae
from .update import Example


def contexts_of(episode: Episode) -> list[Context]:
    """Each context in which the model chose something, exactly as it saw it."""
    actions = ([at for at, chosen in enumerate(history.mask) if chosen] for history in episode.histories)
    return [Context(h.token_ids, a) for h, a in zip(episode.histories, actions, strict=True) if a]


def token_rewards(episode: Episode) -> list[float]:
    """One reward a model token. Each lands on the last token that the model wrote before it was paid."""
    places, written = [], []
    for context, history in enumerate(episode.histories):
        for index, segment in enumerate(history.segments):
            places.append((context, index))
            written.append(len(segment.token_ids) if segment.source == "model" else 0)
    written_by = dict(zip(places, accumulate(written), strict=True))
    rewards = [0.0] * sum(written)
    for reward in episode.rewards:
        turn = None if reward.turn is None else episode.turns[reward.turn]
        count = len(rewards) if turn is None else written_by[turn.context, turn.segment]
        rewards[max(count - 1, 0)] += reward.value
    return rewards


def make_examples(
    episodes: Sequence[Episode],
    scores: RunningMoments,
    kl_coef: float,
    gamma: float,
    lam: float,
    like: Tensor,
) -> list[list[Example]]:
    """Estimate advantages, and record them in the episodes. Tensors take `like`'s type and device.

    Rewards are measured in the deviation of all scores so far, so their scale does not matter, to the
    critic or to the KL penalty. Advantages are centred but not rescaled: once nearly every episode
    succeeds, rescaling would blow the critic's noise up to the size of a real signal.
    """
    values, advantages = [], []
    for episode in episodes:
        rewards = torch.tensor(token_rewards(episode), dtype=torch.float64)
        if gamma == 1:  # under a discount, a constant at the end would favour long or short episodes
            rewards[-1] -= scores.mean
        rewards = (rewards / scores.scale).to(like)
        if kl_coef:
            rewards -= kl_coef * _column(episode, "kls", like)
        values.append(_column(episode, "values", like))
        advantages.append(gae(rewards, values[-1], gamma, lam))
    mean = torch.cat(advantages).mean()

    examples = []
    for episode, value, advantage in zip(episodes, values, advantages, strict=True):
        record(episode, "advantages", advantage - mean)
        contexts = contexts_of(episode)
        sizes = [len(context.actions) for context in contexts]
        columns = _column(episode, "logprobs", like), value, advantage - mean, advantage + value
        examples.append(list(map(Example, contexts, *(column.split(sizes) for column in columns))))
    return examples


def record_kl(episode: Episode, reference_logprobs: Tensor) -> float:
    """Record how far each token strays from the reference, and return the episode's total."""
    kls = _column(episode, "logprobs", reference_logprobs) - reference_logprobs
    record(episode, "kls", kls)
    return kls.sum().item()


def record(episode: Episode, name: str, column: Tensor) -> None:
    segments = episode.model_segments
    for segment, part in zip(segments, column.split([len(s.token_ids) for s in segments]), strict=True):
        setattr(segment, name, part.tolist())


def _column(episode: Episode, name: str, like: Tensor) -> Tensor:
    return like.new_tensor(
        [number for segment in episode.model_segments for number in getattr(segment, name)]
    )
