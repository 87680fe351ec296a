"""Decodes the common families with few kernels, because a small kernel costs a GPU as much as a large one.

Linear layers that share an input are joined, and `torch.compile` fuses all that lies between two products.
A family's other modules, such as experts, run as they are. In tensor names, B is the
rows, H the heads and D a width.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.interface import Attention, Layer, declared_windows
from ..forward.passes import Model
from ..patching import replaced_forwards
from .compiling import compiled
from .joined_layers import JoinedLayers

# Each name begins the names of a family's classes in transformers. The tests compare each with its own code.
FAMILIES = "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite"
# These have an attention of their own, and their norms multiply by `1 + weight`.
HYBRID_FAMILIES = "Qwen3_5", "Qwen3_5Moe", "Qwen3Next"
# Their attention and recurrent layers keep their own code. These linear layers in them are joined.
_HYBRID_PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
    ("o_proj",),
    ("out_proj",),
)


class FusedLayers:
    """It serves passes of one token for each row. The model's weights must not change while it is in use."""

    def __init__(self, model: Model) -> None:
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._attentions: list[_FusedAttention] = []
        module: Any
        for module in model.modules():
            kind = type(module)
            name = kind.__name__ if kind.__module__.startswith("transformers.") else ""
            if (family := name.removesuffix("RMSNorm")) in FAMILIES + HYBRID_FAMILIES:
                epsilon = module.variance_epsilon if family in FAMILIES else module.eps
                self._forwards[module] = partial(_norm, module.weight, epsilon, family in HYBRID_FAMILIES)
            elif name.removesuffix("MLP") in FAMILIES + HYBRID_FAMILIES:
                layers = JoinedLayers.of(module.gate_proj, module.up_proj), JoinedLayers.of(module.down_proj)
                if layers[0] and layers[1] and module.config.hidden_act == "silu":
                    self._forwards[module] = partial(_mlp, layers[0], layers[1])
            elif name.removesuffix("Attention") in FAMILIES:
                inputs = JoinedLayers.of(module.q_proj, module.k_proj, module.v_proj)
                if inputs and (output := JoinedLayers.of(module.o_proj)):
                    window = declared_windows(model)[module.layer_idx]
                    self._attentions.append(_FusedAttention(module, window, inputs, output))
            elif name.removesuffix("Attention").removesuffix("GatedDeltaNet") in HYBRID_FAMILIES:
                for names in _HYBRID_PROJECTIONS:
                    if hasattr(module, names[0]):
                        self._forwards |= _joined_forwards([getattr(module, part) for part in names])
            elif name.removesuffix("RMSNormGated") in HYBRID_FAMILIES:
                self._forwards[module] = partial(_gated_norm, module)

    def in_pass(self, cache: Any, attention: Attention) -> AbstractContextManager[None]:
        """Surround one pass. Its residual stream is in float32, and each norm returns the weights' type."""
        attentions = {fused.layer.module: partial(fused, cache, attention) for fused in self._attentions}
        return replaced_forwards(self._forwards | attentions)


class _FusedAttention:
    def __init__(self, module: Any, window: int | None, inputs: JoinedLayers, output: JoinedLayers) -> None:
        self.layer, self._inputs, self._output = Layer(module, module.scaling, window, None), inputs, output
        self._heads = [module.config.num_attention_heads, module.config.num_key_value_heads]
        self._norms_HD, self._epsilon = None, 0.0
        if hasattr(module, "q_norm"):
            norms = zip((module.q_norm, module.k_norm), self._heads, strict=True)
            self._norms_HD = torch.cat([norm.weight.detach().expand(heads, -1) for norm, heads in norms])
            self._epsilon = module.q_norm.variance_epsilon

    def __call__(
        self,
        cache: Any,
        attention: Attention,
        /,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> tuple[Tensor, None]:
        module, (cos_1BD, sin_1BD) = self.layer.module, position_embeddings
        states_BHD = self._inputs(hidden_states[0]).unflatten(1, (-1, module.head_dim))
        constants = self._norms_HD, self._epsilon, self._heads[1], self._inputs.dtype
        rotated_BHD, value_BHD = _rotated((states_BHD, cos_1BD[0], sin_1BD[0]), *constants)
        query_HBD, key_HBD = rotated_BHD.transpose(0, 1).split(self._heads)
        keys, values = cache.layers[module.layer_idx].update(key_HBD[None], value_BHD.transpose(0, 1)[None])
        output_BHD = attention(self.layer, query_HBD, keys[0], values[0])
        return self._output(output_BHD.flatten(1))[None], None


def _joined_forwards(layers: list[Any]) -> dict[nn.Module, Callable[..., Any]]:
    """The layers must be called in this order. The first computes the outputs of all."""
    if (joined := JoinedLayers.of(*layers)) is None:
        return {}
    widths, waiting = [layer.out_features for layer in layers], list[Tensor]()

    def first(x: Tensor) -> Tensor:
        outputs = joined(x.flatten(0, -2)).to(joined.dtype).unflatten(0, x.shape[:-1])
        waiting[:] = outputs.split(widths, -1)
        return waiting.pop(0)

    return {layers[0]: first} | dict.fromkeys(layers[1:], lambda _: waiting.pop(0))


def _gated_norm(norm: Any, x_BD: Tensor, gate_BD: Tensor) -> Tensor:
    output_BD: Tensor = _normalised_and_gated((x_BD, gate_BD), norm.weight.detach(), norm.variance_epsilon)
    return output_BD


def _norm(weight: Tensor, epsilon: float, adds_one: bool, x: Tensor) -> Tensor:
    # The first layer's input is not in float32 yet. Casting it saves compiling a second kernel.
    x_BD = x.reshape(-1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32))
    normalised: Tensor = _normalised((x_BD,), weight.detach(), epsilon, adds_one)
    return normalised.view(x.shape)


def _mlp(inputs: JoinedLayers, output: JoinedLayers, x: Tensor) -> Tensor:
    return output(_gated((inputs(x.reshape(-1, x.shape[-1])),), output.dtype)).reshape(x.shape)


@compiled
def _normalised(rows: tuple[Tensor], weight: Tensor, epsilon: float, adds_one: bool) -> Tensor:
    (x_BD,) = rows
    return (_unit(x_BD, epsilon) * (weight.to(x_BD) + adds_one)).to(weight.dtype)


@compiled
def _normalised_and_gated(rows: tuple[Tensor, Tensor], weight: Tensor, epsilon: float) -> Tensor:
    x_BD, gate_BD = (row.to(torch.promote_types(row.dtype, torch.float32)) for row in rows)
    return (_unit(x_BD, epsilon) * weight * nn.functional.silu(gate_BD)).to(weight.dtype)


@compiled
def _gated(rows: tuple[Tensor], dtype: torch.dtype) -> Tensor:
    gate_BD, up_BD = rows[0].chunk(2, -1)
    return (nn.functional.silu(gate_BD) * up_BD).to(dtype)


@compiled
def _rotated(
    rows: tuple[Tensor, Tensor, Tensor],
    norms_HD: Tensor | None,
    epsilon: float,
    value_heads: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the heads of the queries and keys after their norms and RoPE, and the heads of the values."""
    states_BHD, cos_BD, sin_BD = rows
    x_BHD = states_BHD[:, :-value_heads]
    if norms_HD is not None:
        x_BHD = _unit(x_BHD, epsilon) * norms_HD
    # With `torch.cat`, as transformers writes it, the halves would be kernels of their own.
    width = x_BHD.shape[-1]
    signed_sin_BD = sin_BD.where(torch.arange(width, device=sin_BD.device) >= width // 2, -sin_BD)
    rotated_BHD = x_BHD * cos_BD[:, None] + x_BHD.roll(width // 2, -1) * signed_sin_BD[:, None]
    return rotated_BHD.to(dtype), states_BHD[:, -value_heads:].to(dtype)


def _unit(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
