"""Decoding passes that need nothing from the host, and whose tensors keep their shapes and addresses.

The slots and positions of several passes are known before any token is, so they go to the device once.
In tensor names, B is the rows, L their positions and S the slots of the cache.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from ..attention.selection import CacheAttention
from ..forward import passes
from ..forward.passes import Model
from ..kernels.fused_layers import FusedLayers
from . import cuda_graphs
from .fixed_recurrence import FixedRecurrence
from .tree_cache import FixedLayer, TreeLayer

_ROWS_MULTIPLE = 8
_FREE_ROWS = 64  # Up to this many rows, a pass takes as long as reading the weights, however few are in use.
_MIN_POSITIONS = 1024


class FixedPasses:
    """Passes of one token for each row. It serves one batch after another, for as long as they fit.

    Rows that a batch does not use write to the cache's last slot, which is kept spare for them.
    """

    def __init__(
        self, model: Model, layers: Sequence[TreeLayer], rows: int, length: int, fused: FusedLayers | None
    ) -> None:
        self._model, self._fused, self._stores = model, fused, [layer.store for layer in layers]
        rows += -rows % _ROWS_MULTIPLE
        self._slots_BL = torch.zeros(
            (rows, max(2 * length, _MIN_POSITIONS)), dtype=torch.long, device=model.device
        )
        self._tokens_B, self._positions_B, self._shifts_B = self._slots_BL.new_zeros((3, rows))
        self._forward: cuda_graphs.Pass | None = None
        self.rows = rows
        self.recurrence: FixedRecurrence | None = None
        """A model with recurrent layers needs this before its first pass."""

    def fits(self, layers: Sequence[TreeLayer], rows: int, length: int) -> bool:
        has_moved = any(
            layer.store[0] is not keys for layer, (keys, _) in zip(layers, self._stores, strict=True)
        )
        max_rows, max_length = self._slots_BL.shape
        return not has_moved and length <= max_length and rows <= max_rows <= max(_FREE_ROWS, 2 * rows)

    def begin(
        self, paths: Sequence[NDArray[np.intp]], shifts: list[int], first_slot: int, steps: int
    ) -> None:
        """Prepare `steps` passes that continue the paths. They fill the slots from `first_slot` on.

        `shifts` is what each path's pictures add to the positions that the model is given.
        """
        rows, spare_slot = len(paths), max((keys.shape[-2] for keys, _ in self._stores), default=1) - 1
        slots_BL = np.full((len(self._slots_BL), max(map(len, paths)) + steps), spare_slot)
        positions_B = np.zeros(len(slots_BL), dtype=np.intp)
        for row, path in enumerate(paths):
            positions_B[row] = len(path)
            slots_BL[row, : len(path)] = path
            slots_BL[row, len(path) : len(path) + steps] = first_slot + row + rows * np.arange(steps)
        self._slots_BL[:, : slots_BL.shape[1]] = torch.from_numpy(slots_BL)
        self._positions_B.copy_(torch.from_numpy(positions_B))
        self._shifts_B.copy_(torch.tensor(shifts + [0] * (len(slots_BL) - rows)))

    def feed(self, tokens: Tensor) -> Tensor:
        """Make the next pass, and return its hidden states. The pass after it may overwrite them."""
        self._tokens_B[: len(tokens)] = tokens
        if self._forward is None:
            inputs = self._model, self._stores, self._tokens_B, self._slots_BL, self._positions_B
            forward = partial(_forward, *inputs, self._shifts_B, self.recurrence, self._fused)
            self._forward = cuda_graphs.recorded(self._model, forward)
        hidden = self._forward()
        self._positions_B += 1
        if self.recurrence:
            self.recurrence.advance()
        return hidden[: len(tokens)]


def _forward(
    model: Model,
    stores: Sequence[tuple[Tensor, Tensor]],
    tokens_B: Tensor,
    slots_BL: Tensor,
    positions_B: Tensor,
    shifts_B: Tensor,
    recurrence: FixedRecurrence | None,
    fused: FusedLayers | None,
) -> Tensor:
    attention = CacheAttention(model, slots_BL, positions_B)
    own_slots_B = slots_BL.gather(1, positions_B[:, None])[:, 0]
    cache = Cache(layers=[FixedLayer(*store, own_slots_B) for store in stores])
    with fused.in_pass(cache, attention) if fused else nullcontext():
        positions_1B = (positions_B + shifts_B)[None]
        return passes.attended_states(model, tokens_B[None], positions_1B, cache, attention, recurrence)
