"""Runs a model's RMS norms as one operation each, where transformers writes eight.

On a GPU that saves launching small kernels, and the backward pass keeps no float32 copies of the input.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..patching import replaced_forwards

_EPSILONS = WeakKeyDictionary[nn.Module, float | None]()


def fused_norms(model: nn.Module) -> AbstractContextManager[None]:
    forwards = {}
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and "forward" not in vars(module):
            if module not in _EPSILONS:
                _EPSILONS[module] = _epsilon_if_plain(module)
            if (epsilon := _EPSILONS[module]) is not None:
                forwards[module] = partial(_forward, module.forward, module, epsilon)
    return replaced_forwards(forwards)


@torch.no_grad()
def _epsilon_if_plain(module: Any) -> float | None:
    """Return the norm's epsilon, or None if it computes something else, as Gemma's does with `1 + weight`."""
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    takes_one_input = len(inspect.signature(module.forward).parameters) == 1
    if weight is None or weight.ndim != 1 or not isinstance(epsilon, float) or not takes_one_input:
        return None
    # The second row is so small that the epsilon decides its norm.
    x = (torch.linspace(-1, 3, len(weight)) * torch.tensor([[1], [epsilon**0.5]])).to(weight)
    actual, expected = nn.functional.rms_norm(x, weight.shape, weight, epsilon), module(x)
    tolerance = max(1e-5, 4 * torch.finfo(x.dtype).eps)
    is_plain = actual.dtype == expected.dtype and torch.allclose(actual, expected, rtol=tolerance)
    return epsilon if is_plain else None


def _forward(original_forward: Callable[[Tensor], Tensor], module: Any, epsilon: float, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype or torch.is_autocast_enabled(x.device.type):
        return original_forward(x)
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)
