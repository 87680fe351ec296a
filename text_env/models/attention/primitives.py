"""Attention for one block of queries and keys, and the gathering of keys.

In tensor names, G is the key-value heads, H the query heads, T the queries, S the keys and D the head size.
R is the number of query heads that share one key-value head.
"""

import torch
from torch import Tensor

from .interface import Layer

_MAX_FOLDED_QUERIES_ON_CPU = 64  # For more queries, reading the larger mask costs more than folding saves.


class Mask:
    """Says which keys each query sees. Its additive form is built once, and serves every layer."""

    def __init__(self, visible_TS: Tensor) -> None:
        self._visible_TS = visible_TS
        self._additive: dict[tuple[int, torch.dtype], Tensor] = {}

    def additive(self, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """Return the numbers to add to the scores, with the shape `[1, 1, repeats * T, S]`."""
        if (repeats, dtype) not in self._additive:
            visible_RTS = self._visible_TS.expand(repeats, -1, -1)
            mask_RTS = torch.full(visible_RTS.shape, -torch.inf, dtype=dtype, device=visible_RTS.device)
            self._additive[repeats, dtype] = mask_RTS.masked_fill_(visible_RTS, 0).flatten(0, 1)[None, None]
        return self._additive[repeats, dtype]


def attend(layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor, mask: Mask | None) -> Tensor:
    """Return the output as `[T, H, D]`. With no mask, the queries and the keys are one causal sequence."""
    query_GRTD: Tensor = query_HTD.unflatten(0, (len(key_GSD), -1))
    _, repeats, queries, _ = query_GRTD.shape
    key, value = key_GSD[:, None], value_GSD[:, None]
    if mask and (not key.is_cpu or queries <= _MAX_FOLDED_QUERIES_ON_CPU):
        # The heads that share keys are folded into one head with more queries. The kernel then reads the
        # cache once and in place.
        query, additive = query_GRTD.flatten(1, 2)[:, None], mask.additive(query_HTD.dtype, repeats)
        output_GRTD: Tensor = _kernel(layer, query, key, value, additive)
        output_GRTD = output_GRTD.squeeze(1).unflatten(1, (repeats, queries))
    else:
        key, value = _repeated(key, repeats), _repeated(value, repeats)
        output_GRTD = _kernel(layer, query_GRTD, key, value, mask.additive(query_HTD.dtype) if mask else None)
    return output_GRTD.permute(2, 0, 1, 3).flatten(1, 2)


def gathered(states_GSD: Tensor, slots: Tensor) -> Tensor:
    """Return `states_GSD[:, slots]`. Each way below copies whole rows, which is far faster on a CPU."""
    heads, keys, width = states_GSD.shape
    capacity, remainder = divmod(states_GSD.stride(0), width)
    if states_GSD.requires_grad or remainder or states_GSD.stride()[1:] != (width, 1):
        return states_GSD.transpose(0, 1).contiguous().index_select(0, slots).transpose(0, 1)
    # This is a view of the cache, whose heads each have spare capacity after their last key.
    rows = states_GSD.as_strided(((heads - 1) * capacity + keys, width), (width, 1))
    first_rows_G1 = torch.arange(heads, device=slots.device)[:, None] * capacity
    return rows.index_select(0, (first_rows_G1 + slots).flatten()).view(heads, len(slots), width)


def _kernel(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    if layer.is_plain_softmax:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=layer.scale
        )
    scores, scale = query @ key.mT, layer.scale or query.shape[-1] ** -0.5
    scores = (scores * (scale / layer.cap)).tanh() * layer.cap if layer.cap else scores * scale
    if mask is None:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    scores = (scores + mask).to(torch.promote_types(scores.dtype, torch.float32))
    if layer.sinks_H is not None:  # The rows are in the order of the heads, whether or not they are folded.
        sinks = layer.sinks_H.repeat_interleave(scores.shape[:-1].numel() // len(layer.sinks_H))
        scores = torch.cat([scores, sinks.to(scores).view(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value


def _repeated(states_G1SD: Tensor, repeats: int) -> Tensor:
    """Repeat keys or values for each query head.

    A CPU gets a view. Other devices get a copy, because CUDA kernels have misread a stride of 0. They need
    it only for a causal block, whose keys are those of its own queries and never the cache's.
    """
    states_GRSD = states_G1SD.expand(-1, repeats, -1, -1)
    return states_GRSD if states_GRSD.is_cpu or repeats == 1 else states_GRSD.contiguous()
