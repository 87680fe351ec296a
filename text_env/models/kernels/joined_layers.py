"""Computes linear layers that share an input, such as a layer's queries, keys and values, as one product.

Their weights move into one matrix, of which they become views, so no memory is added. The matrix has further
rows for the adapters' A matrices. One more product, with all B matrices, then completes LoRA.
"""

from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..forward.products import unrounded_product
from . import onednn
from .lora_layer import Adapter, plain_adapter

_ROWS_MULTIPLE = 16  # A GPU's fastest products need aligned sizes.
_MATRICES = WeakKeyDictionary[nn.Module, Tensor]()


class JoinedLayers:
    """The layers' weights and adapters must not change while it is in use."""

    @classmethod
    def of(cls, *layers: Any) -> Self | None:
        """Return None if a layer may do more than multiply and add."""
        adapters = [plain_adapter(layer) for layer in layers]
        bases = [layer.base_layer if a else layer for layer, a in zip(layers, adapters, strict=True)]
        is_plain = (
            onednn.is_plain(b) and isinstance(b, nn.Linear) and "forward" not in vars(b) for b in bases
        )
        return cls(bases, adapters) if all(is_plain) else None

    @torch.no_grad()
    def __init__(self, bases: Sequence[nn.Linear], adapters: Sequence[Adapter | None]) -> None:
        self._width = sum(base.out_features for base in bases)
        rank = sum(len(adapter.down) for adapter in adapters if adapter)
        rank += -rank % _ROWS_MULTIPLE
        self._matrix = _joined(bases, self._width + rank)
        self.dtype = self._matrix.dtype
        wide = torch.promote_types(self.dtype, torch.float32)
        self._up = self._matrix.new_zeros((rank, self._width), dtype=wide)
        row = column = 0
        for base, adapter in zip(bases, adapters, strict=True):
            if adapter:
                rows = slice(row, row := row + len(adapter.down))
                self._matrix[self._width :][rows] = adapter.down
                # The update rounds B to the weights' type too.
                up = adapter.up.T.to(self.dtype).to(wide) * adapter.scale
                self._up[rows, column : column + base.out_features] = up
            column += base.out_features
        self._bias = None
        if any(base.bias is not None for base in bases):
            biases = [b.weight.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases]
            self._bias = torch.cat([*biases])

    def __call__(self, x_TD: Tensor) -> Tensor:
        """Return the layers' outputs side by side.

        They are in float32, so a small adapter is not rounded away.
        """
        both = unrounded_product(x_TD, self._matrix)
        output, low_rank = both[:, : self._width], both[:, self._width :]
        if len(self._up):
            output.addmm_(low_rank, self._up)
        return output if self._bias is None else output.add_(self._bias)


def _joined(bases: Sequence[nn.Linear], rows: int) -> Tensor:
    """Return a matrix of this many rows, whose first rows are the layers' weights themselves."""
    weights, matrix = [base.weight for base in bases], _MATRICES.get(bases[0])
    sizes = [len(weight) for weight in weights]
    if matrix is not None and len(matrix) >= rows:
        parts = matrix[: sum(sizes)].split(sizes)
        if all(weight.data_ptr() == part.data_ptr() for weight, part in zip(weights, parts, strict=True)):
            return matrix[:rows]
    matrix = torch.cat([*weights, weights[0].new_zeros((rows - sum(sizes), weights[0].shape[1]))])
    for weight, part in zip(weights, matrix[: sum(sizes)].split(sizes), strict=True):
        weight.data = part
    _MATRICES[bases[0]] = matrix
    return matrix
