"""Runs large float32 linear layers on oneDNN, where torch would use MKL.

torch includes both libraries on x86. MKL is slow on inputs with few rows, as in decoding, and is slower still
on AMD processors. The results differ only by rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..versions import cpu_name

_ALIGNMENT_BYTES = 64
_MIN_WEIGHT_ELEMENTS = 2**17  # For a smaller weight, the call costs more time than it saves.
# On an Intel processor, or with AVX2 alone, oneDNN multiplies by a transposed weight at about two thirds of
# MKL's speed.
_TAKES_TRANSPOSED_WEIGHTS = torch.backends.cpu.get_cpu_capability() == "AVX512" and "Intel" not in cpu_name()
_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
# bfloat16 repays its casts only with this many rows, and with a weight whose copy stays in the CPU's cache.
_MIN_BFLOAT16_ROWS, _MAX_BFLOAT16_ELEMENTS = 128, 2**23
_IN_BFLOAT16 = ContextVar("in_bfloat16", default=False)


@cache
def is_available() -> bool:
    return bool(torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())


def is_plain(layer: nn.Module) -> bool:
    """Return whether `layer` is a standard linear layer or our oneDNN version, and not another subclass."""
    return type(layer) in (*_ONEDNN_CLASSES, *_ONEDNN_CLASSES.values())


def weight_of(layer: Any) -> Tensor:
    """Return a plain layer's weight as `[out, in]`."""
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def use_onednn(model: nn.Module) -> None:
    """Switch a model's large linear layers to oneDNN. Their parameters and names do not change."""
    if not is_available():
        return
    for module in model.modules():
        if (faster := _ONEDNN_CLASSES.get(type(module))) and _is_suitable(module.get_parameter("weight")):
            module.__class__ = faster


def align_small_weights(model: nn.Module) -> None:
    """Copy the weights that MKL multiplies, if they are mapped from a file at an odd address.

    On AMD processors, its rounding depends on their alignment, so a resumed run would not repeat exactly.
    """
    for weight in model.parameters():
        is_small = type(weight) is nn.Parameter and weight.numel() < _MIN_WEIGHT_ELEMENTS
        if is_small and weight.is_cpu and weight.data_ptr() % _ALIGNMENT_BYTES:
            weight.data = weight.data.clone()


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class _Conv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)


_ONEDNN_CLASSES: dict[type, type[nn.Module]] = {nn.Linear: _Linear, Conv1D: _Conv1D}


def _is_suitable(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHT_ELEMENTS


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # This is checked at every call, because the model may have been moved or cast after `use_onednn`.
    if not _is_suitable(weight) or not x.numel() or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    result: Tensor = (_Product.apply if torch.is_grad_enabled() else product)(rows, weight, bias)
    return result.view(*x.shape[:-1], -1)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`. Where oneDNN is faster, this is the operator `torch.compile` emits."""
    if not weight.is_mkldnn and not (
        is_available() and _is_suitable(weight) and (_TAKES_TRANSPOSED_WEIGHTS or weight.is_contiguous())
    ):
        return nn.functional.linear(x, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


@contextmanager
def bfloat16_gradients(is_wanted: bool) -> Iterator[None]:
    """Let backward passes multiply in bfloat16, if the processor has instructions for that.

    Forward passes stay in float32, so the update still computes the probabilities that were sampled.
    """
    token = _IN_BFLOAT16.set(is_wanted and _HAS_BFLOAT16)
    try:
        yield
    finally:
        _IN_BFLOAT16.reset(token)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Return `grad @ weight`."""
    if _prefers_bfloat16(grad, weight):
        return (grad.bfloat16() @ weight.bfloat16()).float()
    return product(grad, weight.T)


def _prefers_bfloat16(grad: Tensor, weight: Tensor) -> bool:
    is_large = len(grad) >= _MIN_BFLOAT16_ROWS and _is_suitable(weight)
    return _IN_BFLOAT16.get() and is_large and weight.numel() <= _MAX_BFLOAT16_ELEMENTS


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (grad,), (x, weight) = grads, ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad, grad_weight = grad.contiguous(), None
        if needs_weight:  # The gradient is computed in the weight's layout, to avoid a transposing copy.
            left, right = (grad, x.contiguous()) if weight.is_contiguous() else (x.contiguous(), grad)
            if _prefers_bfloat16(grad, weight):
                grad_weight = (left.bfloat16().T @ right.bfloat16()).float()
            else:
                grad_weight = product(left.T, right.T)
            grad_weight = grad_weight if weight.is_contiguous() else grad_weight.T
        grad_x = input_gradient(grad, weight) if needs_x else None
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None
