"""Attention over a prefix tree. It runs block by block, so that little time is spent on masked keys.

`attention_kernels.py` explains the letters in tensor names.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import Layer
from .attention_kernels import Mask, attend, gathered
from .branch_attention import BranchAttention, can_attend_by_branches
from .grouping import blocks
from .prefix_tree import PrefixTree
from .row_attention import RowAttention

# These are the overheads of one kernel call, counted in query-key pairs. The GPU's figure is an estimate.
_CALL_COST_CPU, _CALL_COST_GPU = 2**12, 2**18


class TreeAttention:
    """The attention of one forward pass over the nodes `start` to `stop`. All layers share its plan."""

    def __init__(self, tree: PrefixTree, start: int, stop: int, model: Any) -> None:
        self.model, self._nodes = model, (tree, start, stop)

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        inputs = layer, query_HTD, key_GSD, value_GSD
        by_branches = self._by_branches if can_attend_by_branches(*inputs) else None
        return (by_branches or self._by_blocks)(*inputs)

    @cached_property
    def _by_branches(self) -> BranchAttention | None:
        return BranchAttention.if_worthwhile(*self._nodes, self.model.device)

    @cached_property
    def _by_blocks(self) -> "_BlockAttention":
        return _BlockAttention(*self._nodes, self.model)


class _BlockAttention:
    def __init__(self, tree: PrefixTree, start: int, stop: int, model: Any) -> None:
        self.model, self._tree, self._start, self._stop = model, tree, start, stop
        is_cpu = model.device.type == "cpu"
        self._visible = tree.visibility(start, stop)
        self._plan, cost = blocks(self._visible, _CALL_COST_CPU if is_cpu else _CALL_COST_GPU)
        self._by_rows = None
        if is_cpu and not torch.is_grad_enabled():
            self._by_rows = RowAttention.if_cheaper(self._visible, cost - _CALL_COST_CPU)
        self._longest = max(tree.positions[start:stop]) + 1
        self._slots = None
        if self._plan:
            self._slots = torch.from_numpy(np.concatenate([keys for _, keys in self._plan])).to(model.device)
        self._masks_by_window: dict[int | None, list[Mask | None]] = {}

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        window = layer.window if layer.window and layer.window < self._longest else None
        if self._by_rows and not window and not layer.cap and key_GSD.shape == value_GSD.shape:
            return self._by_rows(layer.scale, query_HTD, key_GSD, value_GSD)
        if window not in self._masks_by_window:
            self._masks_by_window[window] = self._masks(window)
        masks = self._masks_by_window[window]
        if self._slots is None:
            return attend(layer, query_HTD, key_GSD, value_GSD, masks[0])
        queries = query_HTD.split([rows.stop - rows.start for rows, _ in self._plan], 1)
        keys, values = (
            gathered(states, self._slots).split([len(keys) for _, keys in self._plan], 1)
            for states in (key_GSD, value_GSD)
        )
        return torch.cat([attend(layer, *block) for block in zip(queries, keys, values, masks, strict=True)])

    def _masks(self, window: int | None) -> list[Mask | None]:
        visible = self._visible
        if window is not None:
            positions = np.array(self._tree.positions[: self._stop])
            visible = visible & (positions > positions[self._start :, None] - window)
        # A square block whose last token sees every key is a plain causal sequence, and needs no mask.
        return [
            None
            if block.shape[0] == block.shape[1] and block[-1].all()
            else Mask(torch.from_numpy(block).to(self.model.device))
            for block in [visible[rows].take(keys, axis=1) for rows, keys in self._plan] or [visible]
        ]
