"""Chooses the type of a model's weights, quantises them, and rounds them without losing what was trained."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from ...errors import TextEnvError, warn
from ..forward.passes import Model
from .parts import expert_weights

_ROUNDED_AT_ONCE = 2**24


def resolve_dtype(dtype: str, device: torch.device) -> str:
    if dtype != "auto":
        return dtype
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bfloat16 else "float32"


def is_half_precision(model: Model, mixed_precision: str) -> bool:
    """Whether matrix products round more coarsely than in float32. TF32 has the mantissa of float16."""
    uses_tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_quantised = getattr(model, "is_quantized", False)
    return model.dtype.itemsize < 4 or mixed_precision != "no" or is_quantised or uses_tf32


def quantisation(**options: Any) -> BitsAndBytesConfig:
    if find_spec("bitsandbytes") is None:
        raise TextEnvError(
            "4-bit and 8-bit loading need bitsandbytes. Install it with: pip install bitsandbytes"
        )
    return BitsAndBytesConfig(**options)


def set_compute_dtype(model: Model, dtype: torch.dtype) -> None:
    """Make 4-bit layers compute in `dtype`. A checkpoint that is stored in 4 bits brings its own choice."""
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            module.compute_dtype, module.compute_type_is_set = dtype, True


def warn_of_unquantised_experts(model: Model, name: str) -> None:
    if size := sum(weight.nbytes for weight in expert_weights(model).values() if weight.is_floating_point()):
        total = model.get_memory_footprint()
        unit, scale = ("GB", 1e9) if total >= 1e9 else ("MB", 1e6)
        warn(
            f"4-bit loading leaves the experts of {name} unquantised, because bitsandbytes quantises only "
            f"linear layers. They take {size / scale:.3g} {unit} of the model's {total / scale:.3g} {unit}."
        )


def rounded(weight: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round a weight stochastically, so that each number keeps its value in expectation.

    Training changes most weights by less than half the gap between two bfloat16 numbers. Rounding to the
    nearest one would take those weights back to where they started.
    """
    if dtype.itemsize >= weight.itemsize:
        return weight.to(dtype)
    generator, parts = torch.Generator().manual_seed(seed), []
    for exact in weight.flatten().split(_ROUNDED_AT_ONCE):
        error = exact - (nearest := exact.to(dtype))
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
        takes_other = torch.rand(exact.shape, generator=generator) < error / (other - nearest)
        parts.append(other.where(takes_other, nearest))
    return torch.cat(parts).view(weight.shape)
