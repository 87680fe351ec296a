"""The loss, the batches and the learning-rate schedule of a warm start."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch

from ...algorithms.algorithm import Loss, Objective, Targets
from ...config.groups import WarmStartSettings
from ...config.seeds import keyed_seed
from ...models.policy import Context, PolicyOutputs
from ..update.minibatches import Example
from ..update.update import Update

_ADAM_BETAS = 0.9, 0.98
_WARM_UP_SHARE = 0.05  # The learning rate rises over this share of the batches, and then falls to 0.


def batch_count(episodes: int, settings: WarmStartSettings) -> int:
    return settings.epochs * math.ceil(episodes / settings.batch_size)


def sft_batches(
    update: Update,
    episodes: Sequence[Sequence[Context]],
    settings: WarmStartSettings,
    learning_rate: float,
    seed: int,
    skip: int = 0,
) -> Iterator[float]:
    """Take an optimiser step on each batch after the first `skip`, and yield its loss in nats per token.

    It uses the optimiser of RL, so that one checkpoint format serves both. Clear its state before RL begins.
    """
    size, count = settings.batch_size, batch_count(len(episodes), settings)
    options = replace(update.options, mini_batch_size=size, mini_batch_turns=None, epochs=1, temperature=1)
    update = replace(update, options=options)
    groups = update.optimizer.param_groups
    peak_rate, rl_betas = settings.learning_rate or learning_rate, groups[0]["betas"]
    shuffler = random.Random(keyed_seed(seed, "imitation"))  # Stored runs depend on this key.
    orders = (shuffler.sample(episodes, len(episodes)) for _ in range(settings.epochs))
    batches = (order[start : start + size] for order in orders for start in range(0, len(order), size))
    for index, batch in islice(enumerate(batches), skip, None):
        schedule = min((index + 1) / (_WARM_UP_SHARE * count), 1 - index / count)
        for group in groups:
            group.update(betas=_ADAM_BETAS, lr=peak_rate * schedule)
        (report,) = update(SFT(), [list(map(_without_targets, contexts)) for contexts in batch], seed=0)
        for group in groups:
            group.update(betas=rl_betas)
        yield report.record.metrics["loss/sft"].mean().item()


def _without_targets(context: Context) -> Example:
    return Example(context, Targets(*torch.zeros(len(Targets._fields), len(context.actions))))


class SFT(Objective):
    """The negative log-likelihood of the demonstrated turns. Prompts and tool results are not trained."""

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Loss:
        return Loss(-outputs.logprobs, {"loss/sft": -outputs.logprobs})
