"""Matrix products whose inputs are in half precision, and whose result is not rounded to it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def unrounded_product(x_TD: Tensor, weight: Tensor) -> Tensor:
    """Return `x_TD @ weight.T` in at least float32."""
    if weight.dtype.itemsize >= 4:
        return nn.functional.linear(x_TD, weight)
    result: Tensor = _Product.apply(x_TD, weight)  # type: ignore[no-untyped-call]
    return result


@cache
def _has_float32_output(device: torch.device, dtype: torch.dtype) -> bool:
    ones = torch.ones((8, 8), device=device, dtype=dtype)
    try:
        torch.mm(ones, ones, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x_TD if weight.requires_grad else None, weight)
        if _has_float32_output(weight.device, weight.dtype):
            return torch.mm(x_TD, weight.T, out_dtype=torch.float32)
        # A product sums in float32.
        # The second one subtracts the first there, and so finds what was rounded off.
        rounded = x_TD @ weight.T
        return rounded.float().add_(rounded.addmm_(x_TD, weight.T, beta=-1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x_TD, weight = ctx.saved_tensors
        grad, (needs_x, needs_weight) = grads[0].to(weight.dtype), ctx.needs_input_grad
        return grad @ weight if needs_x else None, grad.T @ x_TD if needs_weight else None
