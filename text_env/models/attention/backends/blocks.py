"""Attention over a prefix tree block by block, so that little time is spent on masked keys.

It serves any device and any layer. `primitives.py` explains the letters in tensor names.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..grouping import blocks
from ..interface import Layer
from ..primitives import Mask, attend, gathered

# These are the overheads of one kernel call, counted in query-key pairs. The GPU's figure is an estimate.
_CALL_COST_CPU, _CALL_COST_GPU = 2**12, 2**18


class BlockAttention:
    def __init__(
        self,
        visible_TS: NDArray[np.bool_],
        positions_S: list[int],
        device: torch.device,
        is_causal: bool = True,
    ) -> None:
        """The queries are the last of the keys. If any sees a later key, they all form one block."""
        self._is_causal = is_causal
        self._visible_TS, self._positions_S, self._device = visible_TS, positions_S, device
        call_cost = _CALL_COST_CPU if device.type == "cpu" else _CALL_COST_GPU
        self._plan, cost = blocks(visible_TS, call_cost) if is_causal else ([], call_cost)
        self.cost = cost - call_cost
        """The cost beyond that of one call, in query-key pairs."""
        self._slots = None
        if self._plan:
            self._slots = torch.from_numpy(np.concatenate([keys for _, keys in self._plan])).to(device)
        self._masks_by_window: dict[int | None, list[Mask | None]] = {}

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        if layer.window not in self._masks_by_window:
            self._masks_by_window[layer.window] = self._masks(layer.window)
        masks = self._masks_by_window[layer.window]
        if self._slots is None:
            return attend(layer, query_HTD, key_GSD, value_GSD, masks[0])
        queries = query_HTD.split([rows.stop - rows.start for rows, _ in self._plan], 1)
        keys, values = (
            gathered(states, self._slots).split([len(keys) for _, keys in self._plan], 1)
            for states in (key_GSD, value_GSD)
        )
        return torch.cat([attend(layer, *block) for block in zip(queries, keys, values, masks, strict=True)])

    def _masks(self, window: int | None) -> list[Mask | None]:
        visible = self._visible_TS
        if window is not None:
            positions = np.array(self._positions_S)
            visible = visible & (positions > positions[-len(visible) :, None] - window)
        # A square block whose last token sees every key is a plain causal sequence, and needs no mask.
        return [
            None
            if self._is_causal and block.shape[0] == block.shape[1] and block[-1].all()
            else Mask(torch.from_numpy(block).to(self._device))
            for block in [visible[rows].take(keys, axis=1) for rows, keys in self._plan] or [visible]
        ]
