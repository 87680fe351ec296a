"""The KV cache of the fast path, with one slot for each node of the prefix tree."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer


class GrowingTensor:
    """A tensor that grows along its token axis (-2). Spare capacity avoids a copy at every token."""

    def __init__(self) -> None:
        self.buffer = torch.empty(0, 0)
        self._length, self._has_junk = 0, False

    @property
    def tensor(self) -> Tensor:
        return self.buffer[..., : self._length, :]

    def append(self, new: Tensor) -> Tensor:
        length = self._length + new.shape[-2]
        self._reserve(length, new)
        self.buffer[..., self._length : length, :] = new
        self._length = length
        return self.tensor

    def extend(self, count: int) -> None:
        """Add `count` slots for the caller to write through `buffer`. At least one more slot stays spare."""
        self._reserve(self._length + count + 1, self.buffer)
        if self._has_junk:  # Spare slots may be read under a mask, and a mask does not hide a NaN.
            self.buffer[..., self._length :, :], self._has_junk = 0, False
        self._length += count

    def keep(self, slots: list[int]) -> Tensor:
        """Move these slots to the front. The buffer stays where it is, because a CUDA graph may read it."""
        self.buffer[..., : len(slots), :], self._length = self.buffer[..., slots, :], len(slots)
        return self.tensor

    def _reserve(self, length: int, like: Tensor) -> None:
        if length > self.buffer.shape[-2]:
            old = self.tensor
            self._has_junk = True
            self.buffer = like.new_empty((*like.shape[:-2], length * 3 // 2, like.shape[-1]))
            if self._length:
                self.buffer[..., : self._length, :] = old


class TreeLayer(DynamicLayer):
    """The cache of one attention layer."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys, self._values = GrowingTensor(), GrowingTensor()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.is_initialized = True
        self.keys, self.values = self._keys.append(key_states), self._values.append(value_states)
        return self.keys, self.values

    def keep(self, slots: list[int]) -> None:
        self.keys, self.values = self._keys.keep(slots), self._values.keep(slots)

    def extend(self, count: int) -> None:
        """Add `count` slots, which the next passes fill through a `FixedLayer`."""
        self._keys.extend(count)
        self._values.extend(count)
        self.keys, self.values = self._keys.tensor, self._values.tensor

    @property
    def store(self) -> tuple[Tensor, Tensor]:
        """The keys and the values, with their spare slots."""
        return self._keys.buffer, self._values.buffer


class FixedLayer(DynamicLayer):
    """A view of a layer's cache whose shape and address do not change. A pass writes to `slots`."""

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self._slots, self.is_initialized = keys, values, slots, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(-2, self._slots, key_states)
        self.values.index_copy_(-2, self._slots, value_states)
        return self.keys, self.values
