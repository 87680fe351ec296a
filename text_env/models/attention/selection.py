"""Chooses the attention back end for each layer of a pass. Nothing else imports a back end.

`primitives.py` explains the letters in tensor names.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import warn
from ..pictures.in_tree import seen_ahead
from .backends.blocks import BlockAttention
from .backends.branches import BranchAttention, can_attend_by_branches
from .backends.masked_cache import MaskedCacheAttention
from .backends.rows import RowAttention
from .interface import Attention, Layer, supports_block_attention
from .prefix_tree import PrefixTree
from .primitives import Mask


def attention_for(model: Any, tree: PrefixTree, start: int, stop: int) -> Attention | Tensor:
    """Return our attention for the nodes `start` to `stop`, or else a mask for the model's own."""
    if start == 0 and tree.positions[stop - 1] == stop - 1 and not seen_ahead(model, tree, start, stop):
        # The tree is one sequence, which may be long. Causal attention avoids a mask of quadratic size.
        return torch.ones((1, stop), dtype=torch.long, device=model.device)
    if supports_block_attention(model):
        return TreeAttention(tree, start, stop, model)
    visible = tree.visibility(start, stop, seen_ahead(model, tree, start, stop))
    return Mask(torch.from_numpy(visible).to(model.device)).additive(model.dtype)


class TreeAttention:
    """The attention of one forward pass over the nodes `start` to `stop`. All layers share its plans."""

    def __init__(self, tree: PrefixTree, start: int, stop: int, model: Any) -> None:
        self.model, self._tree, self._start, self._stop = model, tree, start, stop
        self._longest = max(tree.positions[start:stop]) + 1
        self._may_use_rows = model.device.type == "cpu" and not torch.is_grad_enabled()
        self._ahead = seen_ahead(model, tree, start, stop)

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        states = query_HTD, key_GSD, value_GSD
        if self._ahead:
            return self._by_blocks(layer, *states)
        if can_attend_by_branches(layer, *states) and self._by_branches:
            return self._by_branches(layer, *states)
        if layer.window and layer.window < self._longest:
            return self._by_blocks(layer, *states)
        if (
            self._may_use_rows
            and layer.is_plain_softmax
            and key_GSD.shape == value_GSD.shape
            and self._by_rows
        ):
            return self._by_rows(layer.scale, *states)
        return self._by_blocks(layer._replace(window=None), *states)

    @cached_property
    def _visible(self) -> NDArray[np.bool_]:
        return self._tree.visibility(self._start, self._stop, self._ahead)

    @cached_property
    def _by_branches(self) -> BranchAttention | None:
        return BranchAttention.if_worthwhile(self._tree, self._start, self._stop, self.model.device)

    @cached_property
    def _by_rows(self) -> RowAttention | None:
        return RowAttention.if_cheaper(self._visible, self._by_blocks.cost)

    @cached_property
    def _by_blocks(self) -> BlockAttention:
        positions = self._tree.positions[: self._stop]
        return BlockAttention(self._visible, positions, self.model.device, is_causal=not self._ahead)


class CacheAttention:
    """The attention of a pass with one token in each row. A row sees its slots, up to its position."""

    def __init__(self, model: Any, slots_BL: Tensor, positions_B: Tensor) -> None:
        self.model, self._paths = model, (slots_BL, positions_B)
        self._under_mask = MaskedCacheAttention(*self._paths)

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        if key_GSD.is_cuda and key_GSD.dtype.itemsize <= 4 and (kernel := _paged_kernel(key_GSD.device)):
            return kernel(layer, query_HTD, key_GSD, value_GSD, *self._paths)
        return self._under_mask(layer, query_HTD, key_GSD, value_GSD)


@cache
def _paged_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return the kernel if it runs here. Triton is missing on Windows, and it needs a C compiler."""
    states = torch.zeros((1, 1, 16), device=device)
    zeros = torch.zeros((1, 1), dtype=torch.long, device=device)
    try:
        from .backends.paged import paged_attention

        paged_attention(Layer(None, None, None, None), states, states, states, zeros, zeros[0])
    except Exception as error:
        warn(f"Long episodes will decode slower, because Triton fails: {error}")
        return None
    return paged_attention
