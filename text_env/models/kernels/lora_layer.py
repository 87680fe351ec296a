"""A faster forward and backward pass for peft's plain LoRA layers.

peft casts the input to the adapter's type, and makes four more tensors of the output's size. Here the small
matrices are cast instead, and the adapter's product is added to the output in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn

from . import onednn


class Adapter(NamedTuple):
    """The layer adds `scale * x @ down.T @ up.T`. peft calls these matrices A and B."""

    down: Tensor
    up: Tensor
    scale: float


def use_fast_lora(model: nn.Module) -> None:
    """Switch a model's LoRA layers to the faster passes. Their parameters and names do not change."""
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = _Linear
        elif type(module).__name__ == "Linear4bit" and isinstance(module, lora.LoraLayer):
            vars(module).setdefault("forward", partial(_quantised_forward, module))


def plain_adapter(layer: Any) -> Adapter | None:
    """Return the layer's adapter, or None if the layer does anything but add one adapter's product."""
    if type(layer) not in (lora.Linear, _Linear):
        return None
    # accelerate sets `forward` on a layer whose weights it moves between devices.
    is_plain = onednn.is_plain(layer.base_layer) and "forward" not in vars(layer.base_layer)
    return _only_adapter(layer) if is_plain else None


def _only_adapter(layer: Any) -> Adapter | None:
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.training or layer.lora_variant:
        return None
    if len(names) != 1 or names[0] not in layer.scaling or layer.lora_bias[names[0]]:
        return None
    return Adapter(layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.scaling[names[0]])


def _quantised_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """peft would keep a float32 copy of the input for each layer, which costs more than 4 bits save."""
    if (adapter := _only_adapter(layer)) is None or args or kwargs or not x.numel():
        return cast(Tensor, type(layer).forward(layer, x, *args, **kwargs))
    output: Tensor = layer.base_layer(x)
    low_rank = x.reshape(-1, x.shape[-1]) @ adapter.down.to(x).T
    return output.flatten(0, -2).addmm(low_rank, adapter.up.to(x).T, alpha=adapter.scale).view(output.shape)


@contextmanager
def adapters_cast_once(model: nn.Module) -> Iterator[None]:
    """Cast the adapters for all passes without gradients. They must not change inside the `with` block."""
    layers = [module for module in model.modules() if isinstance(module, _Linear)]
    try:
        with torch.no_grad():
            for layer in layers:
                layer.cast_adapter = layer.adapter()
        yield
    finally:
        for layer in layers:
            vars(layer).pop("cast_adapter", None)


class _Linear(lora.Linear):
    cast_adapter: Adapter | None = None

    def adapter(self) -> Adapter | None:
        """Return the plain adapter, in the type of the base layer's weight."""
        if (adapter := plain_adapter(self)) is None:
            return None
        dtype = onednn.weight_of(self.base_layer).dtype
        return Adapter(adapter.down.to(dtype), adapter.up.to(dtype), adapter.scale)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        needs_gradient = torch.is_grad_enabled()
        adapter = (
            self.adapter() if needs_gradient or self.disable_adapters else self.cast_adapter or self.adapter()
        )
        if adapter is None or args or kwargs or not x.numel() or torch.is_autocast_enabled(x.device.type):
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        inputs = x.reshape(-1, x.shape[-1]), onednn.weight_of(base), base.bias, *adapter
        with_gradient: Any = _AdaptedProduct.apply
        output: Tensor = with_gradient(*inputs) if needs_gradient else _forward(*inputs)[0]
        return output.view(*x.shape[:-1], -1)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low_rank = x @ down.T
    if weight.dtype.itemsize < 4:
        # Added to an output that is already rounded, a small change would be rounded away. In this order it
        # joins the float32 sum inside the large product.
        output = (low_rank @ up.T).addmm_(x, weight.T, beta=scale)
        return output if bias is None else output.add_(bias), low_rank
    return onednn.product(x, weight, bias).addmm_(low_rank, up.T, alpha=scale), low_rank


class _AdaptedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        output, low_rank = _forward(x, weight, bias, down, up, scale)
        ctx.save_for_backward(x, weight, down, up, low_rank)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, (x, weight, down, up, low_rank) = grads[0].contiguous(), ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_down, needs_up, _ = ctx.needs_input_grad
        grad_low_rank = (grad @ up).mul_(ctx.scale)
        return (
            onednn.input_gradient(grad, weight).addmm_(grad_low_rank, down) if needs_x else None,
            grad.T @ x if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            grad_low_rank.T @ x if needs_down else None,
            (grad.T @ low_rank).mul_(ctx.scale) if needs_up else None,
            None,
        )
