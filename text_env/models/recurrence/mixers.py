"""The recurrent layers of hybrid models, written in terms of a `Recurrence`.

A layer is recognised by the names of its weights. The probe in `path.py` then compares the result with the
model's own. In tensor names, T is the tokens, D the model's width and H the heads.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ..patching import replaced_forwards
from .rules import gated_delta_rule, state_space_rule
from .tree_pass import Recurrence

Mixer = Callable[[Any, Recurrence, Tensor], Any]
_FOUND = WeakKeyDictionary[nn.Module, list[tuple[nn.Module, Mixer]]]()


def _gated_delta_net(layer: Any, recurrence: Recurrence, input_TD: Tensor) -> Any:
    if hasattr(layer, "in_proj_qkv"):
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        mixed, gate, rate_TH, step_TH = (projection(input_TD) for projection in projections)
    else:  # Qwen3-Next interleaves them by head.
        both = layer.in_proj_qkvz(input_TD[None]), layer.in_proj_ba(input_TD[None])
        *parts, gate, rate_TH, step_TH = (x[0].flatten(1) for x in layer.fix_query_key_value_ordering(*both))
        mixed = torch.cat(parts, 1)
    sizes = [layer.key_dim, layer.key_dim, layer.value_dim]
    query, key, value = silu(recurrence.convolve(layer.conv1d, mixed)).split(sizes, 1)
    query, key = (_for_each_head(x, layer.num_k_heads, layer.num_v_heads) for x in (query, key))
    decay_TH = -layer.A_log.float().exp() * softplus(step_TH.float() + layer.dt_bias)
    value = value.unflatten(1, (layer.num_v_heads, -1))
    output = recurrence.scan(layer, gated_delta_rule, query, key, value, decay_TH, rate_TH.sigmoid())
    output = layer.norm(output.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(output.reshape(len(input_TD), -1))


def _short_convolution(layer: Any, recurrence: Recurrence, input_TD: Tensor) -> Any:
    gate_in, gate_out, mixed = layer.in_proj(input_TD).chunk(3, 1)
    return layer.out_proj(gate_out * recurrence.convolve(layer.conv, gate_in * mixed))


def _mamba_2(layer: Any, recurrence: Recurrence, input_TD: Tensor) -> Any:
    # Falcon-H1 scales the input and the projection.
    projected = layer.in_proj(input_TD * getattr(layer, "ssm_in_multiplier", 1))
    if hasattr(layer, "mup_vector"):
        projected = projected * layer.mup_vector.flatten()
    heads, size = layer.num_heads, layer.n_groups * layer.ssm_state_size
    gate, mixed, step_TH = projected.split([layer.intermediate_size, layer.conv_dim, heads], 1)
    mixed = silu(recurrence.convolve(layer.conv1d, mixed))
    value, key, query = mixed.split([layer.intermediate_size, size, size], 1)
    query, key = (_for_each_head(x, layer.n_groups, heads) for x in (query, key))
    value, step_TH = value.unflatten(1, (heads, -1)), softplus(step_TH.float() + layer.dt_bias)
    step_TH = step_TH.clamp(*layer.time_step_limit)
    decay_TH = -layer.A_log.float().exp() * step_TH
    output = recurrence.scan(layer, state_space_rule, query, key, value * step_TH[..., None], decay_TH)
    output = (output + layer.D[:, None] * value).flatten(1)
    output = (
        layer.norm(output[None], gate[None])[0]
        if getattr(layer, "mamba_rms_norm", True)
        else output * silu(gate)
    )
    return layer.out_proj(output.to(input_TD))


_MIXERS: dict[Mixer, tuple[str, ...]] = {
    _gated_delta_net: ("conv1d", "A_log", "dt_bias", "num_v_heads", "num_k_heads", "norm", "out_proj"),
    _mamba_2: ("conv1d", "A_log", "dt_bias", "D", "n_groups", "time_step_limit", "in_proj", "out_proj"),
    _short_convolution: ("conv", "in_proj", "out_proj"),
}


def recurrent_layers(model: nn.Module) -> list[tuple[nn.Module, Mixer]]:
    """Return the model's layers that this module can compute, each with its function."""
    if model not in _FOUND:
        _FOUND[model] = [
            (layer, mixer)
            for layer in model.modules()
            for mixer, names in _MIXERS.items()
            if all(hasattr(layer, name) for name in ("layer_idx", *names))
        ]
    return _FOUND[model]


def with_recurrence(model: nn.Module, recurrence: Recurrence | None) -> AbstractContextManager[None]:
    """Make the model's recurrent layers use `recurrence`, and ignore the model's cache and mask."""
    if recurrence is None:
        return nullcontext()
    mixes = {layer: partial(mixer, layer, recurrence) for layer, mixer in recurrent_layers(model)}
    return replaced_forwards({layer: partial(_forward, mix) for layer, mix in mixes.items()})


def _forward(mix: Callable[[Tensor], Tensor], hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return mix(hidden_states.squeeze(0))[None]


def _for_each_head(states: Tensor, groups: int, heads: int) -> Tensor:
    by_group: Tensor = states.unflatten(1, (groups, -1))
    return by_group if groups == heads else by_group.repeat_interleave(heads // groups, 1)
