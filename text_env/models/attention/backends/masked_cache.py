"""Decoding in which every row attends to the whole cache, under a mask that shows its own slots.

It stands in for the paged kernel where that cannot run. In tensor names, B is the rows, L their positions
and S the slots of the cache.
"""

import torch
from torch import Tensor

from ..interface import Layer
from ..primitives import Mask, attend


class MaskedCacheAttention:
    def __init__(self, slots_BL: Tensor, positions_B: Tensor) -> None:
        self._slots_BL, self._positions_B = slots_BL, positions_B
        self._masks_by_window: dict[int | None, Mask] = {}

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        if layer.window not in self._masks_by_window:
            self._masks_by_window[layer.window] = self._mask(layer.window, key_GSD.shape[1])
        return attend(layer, query_HTD, key_GSD, value_GSD, self._masks_by_window[layer.window])

    def _mask(self, window: int | None, slots: int) -> Mask:
        slots_BL = self._slots_BL
        distances_BL = self._positions_B[:, None] - torch.arange(slots_BL.shape[1], device=slots_BL.device)
        is_seen_BL = (distances_BL >= 0) & (distances_BL < (window or slots_BL.shape[1]))
        visible_BS = slots_BL.new_zeros((len(slots_BL), slots), dtype=torch.bool)
        own_slots_B1 = slots_BL.gather(1, self._positions_B[:, None])
        return Mask(visible_BS.scatter_(1, slots_BL.where(is_seen_BL, own_slots_B1), True))
