"""Fused weights. During a rollout, linear layers use copies of their weights in oneDNN's memory layout.

oneDNN would otherwise reorder each weight at every token. A LoRA adapter is merged into the copies.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..forward.passes import Model
from ..patching import replaced_forwards
from . import onednn
from .lora_layer import plain_adapter

# A smaller model gains nothing, and a larger one cannot spare the memory for the copies.
_MIN_PARAMETERS, _MAX_PARAMETERS = 2**24, 2**29
_ROWS_HINT = 32  # oneDNN chooses the layout for this number of input rows, but any number works.


def is_bound_by_weights(model: Model) -> bool:
    """Return whether a pass over a few tokens spends most of its time reading the weights.

    This has been measured only on CPUs, so the result is False on other devices.
    """
    return bool(model.device.type == "cpu" and model.num_parameters() >= _MIN_PARAMETERS)


def is_worthwhile(model: Model) -> bool:
    is_float32 = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return (
        is_float32
        and onednn.is_available()
        and is_bound_by_weights(model)
        and model.num_parameters() <= _MAX_PARAMETERS
    )


def fused(model: Model) -> AbstractContextManager[None]:
    """Use fused weights inside the `with` block. The model's weights must not change during it."""
    forwards = {}
    # A tower's results are kept, so they must not depend on whether the weights were fused at the time.
    parts = (
        [model.get_decoder(), model.get_output_embeddings()]
        if hasattr(model.config, "vision_config")
        else [model]
    )
    for layer in _linear_layers(nn.ModuleList(parts)):
        if "forward" not in vars(layer) and (weights := _merged_weights(layer)):
            packed = torch.ops.mkldnn._reorder_linear_weight(weights[0].contiguous(), _ROWS_HINT)
            forwards[layer] = partial(_forward, layer.forward, packed, weights[1])
    return replaced_forwards(forwards)


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.Linear | Conv1D | lora.LoraLayer):
            yield child
        else:
            yield from _linear_layers(child)


@torch.no_grad()
def _merged_weights(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """Return the weight, as `[out, in]` with any adapter merged in, and the bias.

    The result is None for a layer that may do more than multiply and add.
    """
    if adapter := plain_adapter(layer):
        weight, base = onednn.weight_of(layer.base_layer), layer.base_layer
        return weight.addmm(adapter.up.to(weight), adapter.down.to(weight), alpha=adapter.scale), base.bias
    return (onednn.weight_of(layer), layer.bias) if onednn.is_plain(layer) else None


def _forward(
    original_forward: Callable[[Tensor], Tensor], packed: Tensor, bias: Tensor | None, x: Tensor
) -> Tensor:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not x.numel():
        return original_forward(x)
    return onednn.product(x, packed, bias)
