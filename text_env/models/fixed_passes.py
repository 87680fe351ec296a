"""Decoding passes that need nothing from the host, and whose tensors keep their shapes and addresses.

The slots and positions of several passes are known before any token is, so they go to the device once.
In tensor names, B is the rows, L their positions and S the slots of the cache.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from . import cuda_graphs, passes
from .attention import Layer
from .attention_kernels import Mask, attend
from .passes import Model
from .tree_cache import FixedLayer, TreeLayer

_ROWS_MULTIPLE = 8
_FREE_ROWS = 64  # Up to this many rows, a pass takes as long as reading the weights, however few are in use.
_MIN_POSITIONS = 1024


class FixedPasses:
    """Passes of one token for each row. It serves one batch after another, for as long as they fit.

    Rows that a batch does not use write to the cache's last slot, which is kept spare for them.
    """

    def __init__(self, model: Model, layers: Sequence[TreeLayer], rows: int, length: int) -> None:
        self._model, self._stores = model, [layer.store for layer in layers]
        rows += -rows % _ROWS_MULTIPLE
        self._slots_BL = torch.zeros(
            (rows, max(2 * length, _MIN_POSITIONS)), dtype=torch.long, device=model.device
        )
        self._tokens_B, self._positions_B = self._slots_BL.new_zeros((2, rows))
        self._forward: cuda_graphs.Pass | None = None

    def fits(self, layers: Sequence[TreeLayer], rows: int, length: int) -> bool:
        has_moved = any(
            layer.store[0] is not keys for layer, (keys, _) in zip(layers, self._stores, strict=True)
        )
        max_rows, max_length = self._slots_BL.shape
        return not has_moved and length <= max_length and rows <= max_rows <= max(_FREE_ROWS, 2 * rows)

    def begin(self, paths: Sequence[NDArray[np.intp]], first_slot: int, steps: int) -> None:
        """Prepare `steps` passes that continue the paths. They fill the slots from `first_slot` on."""
        rows, spare_slot = len(paths), self._stores[0][0].shape[-2] - 1
        slots_BL = np.full((len(self._slots_BL), max(map(len, paths)) + steps), spare_slot)
        positions_B = np.zeros(len(slots_BL), dtype=np.intp)
        for row, path in enumerate(paths):
            positions_B[row] = len(path)
            slots_BL[row, : len(path)] = path
            slots_BL[row, len(path) : len(path) + steps] = first_slot + row + rows * np.arange(steps)
        self._slots_BL[:, : slots_BL.shape[1]] = torch.from_numpy(slots_BL)
        self._positions_B.copy_(torch.from_numpy(positions_B))

    def feed(self, tokens: Tensor) -> Tensor:
        """Make the next pass, and return its hidden states. The pass after it may overwrite them."""
        self._tokens_B[: len(tokens)] = tokens
        if self._forward is None:
            inputs = self._model, self._stores, self._tokens_B, self._slots_BL, self._positions_B
            self._forward = cuda_graphs.recorded(self._model, partial(_forward, *inputs))
        hidden = self._forward()
        self._positions_B += 1
        return hidden[: len(tokens)]


def _forward(
    model: Model,
    stores: Sequence[tuple[Tensor, Tensor]],
    tokens_B: Tensor,
    slots_BL: Tensor,
    positions_B: Tensor,
) -> Tensor:
    attention = _PathAttention(model, slots_BL, positions_B)
    cache = Cache(layers=[FixedLayer(*store, attention.own_slots_B) for store in stores])
    return passes.attended_states(model, tokens_B[None], positions_B[None], cache, attention)


class _PathAttention:
    """Each row attends to the slots of its path, with the paged kernel or else under a mask."""

    def __init__(self, model: Model, slots_BL: Tensor, positions_B: Tensor) -> None:
        self.model, self._slots_BL, self._positions_B = model, slots_BL, positions_B
        self.own_slots_B = slots_BL.gather(1, positions_B[:, None])[:, 0]
        self._masks_by_window: dict[int | None, Mask] = {}

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        if key_GSD.is_cuda and key_GSD.dtype.itemsize <= 4 and (kernel := _paged_kernel(key_GSD.device)):
            return kernel(layer, query_HTD, key_GSD, value_GSD, self._slots_BL, self._positions_B)
        if layer.window not in self._masks_by_window:
            self._masks_by_window[layer.window] = self._mask(layer.window, key_GSD.shape[1])
        return attend(layer, query_HTD, key_GSD, value_GSD, self._masks_by_window[layer.window])

    def _mask(self, window: int | None, slots: int) -> Mask:
        slots_BL = self._slots_BL
        distances_BL = self._positions_B[:, None] - torch.arange(slots_BL.shape[1], device=slots_BL.device)
        is_seen_BL = (distances_BL >= 0) & (distances_BL < (window or slots_BL.shape[1]))
        visible_BS = slots_BL.new_zeros((len(slots_BL), slots), dtype=torch.bool)
        return Mask(visible_BS.scatter_(1, slots_BL.where(is_seen_BL, self.own_slots_B[:, None]), True))


@cache
def _paged_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return the kernel if it runs here. Triton is missing on Windows, and it needs a C compiler."""
    states, zeros = (
        torch.zeros((1, 1, 16), device=device),
        torch.zeros((1, 1), dtype=torch.long, device=device),
    )
    try:
        from .paged_attention import paged_attention

        paged_attention(Layer(None, None, None, None), states, states, states, zeros, zeros[0])
    except Exception as error:
        logging.getLogger(__name__).warning(
            f"Long episodes will decode slower, because Triton fails: {error}"
        )
        return None
    return paged_attention
