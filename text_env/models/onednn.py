"""Large float32 linear layers on oneDNN, where torch would use MKL.

Both ship in torch for x86. MKL is slow on a few rows, which is all that decoding has, and slower again on
AMD processors. The results are the same to rounding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_SMALLEST_WEIGHT = 2**17  # numbers; below this the call costs more than it saves


def is_available() -> bool:
    return bool(torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())


def is_plain(layer: nn.Module) -> bool:
    """Whether it is a linear layer and no subclass of someone else's."""
    return type(layer) in (*_FASTER, *_FASTER.values())


def use_onednn(model: nn.Module) -> None:
    """Change how a model's linear layers compute. Their parameters and names stay as they are."""
    if not is_available():
        return
    for module in model.modules():
        if (faster := _FASTER.get(type(module))) and _suits(module.get_parameter("weight")):
            module.__class__ = faster


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class _Conv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)


_FASTER: dict[type, type[nn.Module]] = {nn.Linear: _Linear, Conv1D: _Conv1D}


def _suits(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_WEIGHT


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Asked at each call, as the model may have been moved or cast since.
    if not _suits(weight) or not x.numel() or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    result: Tensor = (_Product.apply if torch.is_grad_enabled() else product)(rows, weight, bias)
    return result.view(*x.shape[:-1], -1)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, by the operator that `torch.compile` emits for it."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (grad,), (x, weight) = grads, ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad, grad_weight = grad.contiguous(), None
        if for_weight:  # made in the weight's own layout, which spares a transposing copy
            x = x.contiguous()
            grad_weight = product(grad.T, x.T) if weight.is_contiguous() else product(x.T, grad.T).T
        return product(grad, weight.T) if for_x else None, grad_weight, grad.sum(0) if for_bias else None
