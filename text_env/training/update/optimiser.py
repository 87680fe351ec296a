"""The optimiser, and the schedule of its learning rate."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import get_scheduler

from ...config.groups import StepSettings
from ...errors import TextEnvError
from ...models.shards import is_sharded


def build_optimiser(weights: Sequence[Tensor], rate: float, weight_decay: float) -> torch.optim.Optimizer:
    """Return AdamW. As in transformers, biases and the weights of norms do not decay."""
    by_kind = defaultdict(list)
    for weight in weights:  # One fused step cannot take sharded weights together with whole ones.
        by_kind[weight_decay if weight.ndim > 1 else 0.0, is_sharded(weight)].append(weight)
    groups = [{"params": members, "weight_decay": decay} for (decay, _), members in by_kind.items()]
    return torch.optim.AdamW(groups, lr=rate, fused=True)


def scheduled_rate(settings: StepSettings, peak_rate: float, steps_done: int) -> float:
    """Return the learning rate of the next RL step. It needs no state, so a resumed run gets the same."""
    name, warmup, options = settings.lr_scheduler_type, settings.warmup_steps, settings.lr_scheduler_kwargs
    if options and name in ("constant", "constant_with_warmup"):
        raise TextEnvError(f"The {name} schedule takes no lr_scheduler_kwargs.")
    try:
        scheduler = get_scheduler(
            "constant_with_warmup" if name == "constant" else name,  # Its `constant` ignores the warm-up.
            torch.optim.SGD([torch.zeros(())], lr=peak_rate),
            math.ceil(warmup * settings.max_steps) if warmup < 1 else int(warmup),
            max(settings.max_steps, steps_done + 1),
            dict(options),
        )
        return float(peak_rate * scheduler.lr_lambdas[0](steps_done))
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise TextEnvError(f"The {name} schedule does not work with these settings: {error}") from None
