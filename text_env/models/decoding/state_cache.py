"""The recurrent states of a hybrid model, for the few nodes of the prefix tree that keep one."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import Tensor


class StateCache:
    """Each layer's states are the rows of one tensor, and `slots` gives a node's row."""

    def __init__(self, device: torch.device) -> None:
        self.slots: dict[int, int] = {}
        self.tensors: dict[Hashable, Tensor] = {}
        self.capacity, self._device = 0, device

    def keep(self, nodes: Collection[int]) -> None:
        self.slots = {node: slot for node, slot in self.slots.items() if node in nodes}

    def free_slots(self, number: int) -> list[int]:
        """Return slots that no node has. The tensors grow if there are too few."""
        used = set(self.slots.values())
        slots = list(islice((slot for slot in count() if slot not in used), number))
        if slots and slots[-1] >= self.capacity:
            self.capacity = max(slots[-1] + 1, self.capacity * 5 // 4)
            for key, old in self.tensors.items():
                self.tensors[key] = torch.cat(
                    [old, old.new_zeros((self.capacity - len(old), *old.shape[1:]))]
                )
        return slots

    def for_pass(self, earlier: Sequence[int], ends: Sequence[int], kept: Collection[int]) -> "PassStates":
        """Prepare a pass that continues `earlier` and writes `ends`. Of the other states, `kept` remain.

        A layer reads before it writes, so a new state may take the slot of the one that it continues.
        """
        read_slots = [self.slots[node] for node in earlier]
        self.keep(kept)
        self.slots.update(zip(ends, write_slots := self.free_slots(len(ends)), strict=True))
        slots = (
            torch.tensor(row, dtype=torch.long, device=self._device) for row in (read_slots, write_slots)
        )
        return PassStates(self, ends, *slots)


@dataclass
class PassStates:
    cache: StateCache
    ends: Sequence[int]
    read_slots: Tensor
    write_slots: Tensor

    def read(self, key: Hashable) -> Tensor:
        return self.cache.tensors[key].index_select(0, self.read_slots)

    def write(self, key: Hashable, states: Tensor) -> None:
        tensors = self.cache.tensors
        if key not in tensors:
            tensors[key] = states.new_zeros((self.cache.capacity, *states.shape[1:]))
        tensors[key].index_copy_(0, self.write_slots, states.to(tensors[key]))
