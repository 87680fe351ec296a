"""Chooses the type of a model's weights, quantises them, and rounds them without losing what was trained."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from ...errors import TextEnvError, warn
from ..forward.passes import Model
from .parts import expert_weights

_DROPPED_BITS = 16  # bfloat16 is the upper half of float32.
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


def round_to_bfloat16(model: Model) -> None:
    """Round float32 weights stochastically, so that each keeps its value in expectation.

    Training changes most weights by less than half the gap between two bfloat16 numbers. Rounding to the
    nearest one would take those weights back to where they started.
    """
    generator = torch.Generator().manual_seed(0)
    kept = [f".{name}." for name in model._keep_in_fp32_modules_strict or ()]
    for path, weight in model.named_parameters():
        if weight.dtype == torch.float32 and not any(name in f".{path}." for name in kept):
            chunks = weight.data.flatten().split(_ROUNDED_AT_ONCE)
            weight.data = torch.cat([_rounded(chunk, generator) for chunk in chunks]).view(weight.shape)


def _rounded(numbers: Tensor, generator: torch.Generator) -> Tensor:
    """Add noise to the bits that will be dropped. It carries over with the probability of rounding up."""
    noise = torch.randint(2**_DROPPED_BITS, numbers.shape, generator=generator, dtype=torch.int32)
    bits = (numbers.view(torch.int32) + noise) >> _DROPPED_BITS
    return bits.to(torch.int16).view(torch.bfloat16)
