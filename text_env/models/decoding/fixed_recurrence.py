"""The recurrent layers of decoding passes whose tensors keep their shapes and addresses."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from ..recurrence.tree_pass import Rule, filtered
from .state_cache import PassStates, StateCache


class FixedRecurrence:
    """Takes one token for each row. In tensor names, B is the rows, C the channels and W a window.

    Recording a pass repeats it, so no pass may overwrite what it reads. Each row therefore alternates
    between two slots. They also leave its first state alone, for a turn that ends before the last pass.
    """

    def __init__(self, cache: StateCache, rows: int, device: torch.device) -> None:
        self.capacity = cache.capacity
        self._slots_3B = torch.zeros((3, rows), dtype=torch.long, device=device)
        self._states = PassStates(cache, [], self._slots_3B[0], self._slots_3B[1])

    def begin(self, first: Sequence[int], free: Sequence[int]) -> None:
        """`free` has two slots for each row, and two more for all the rows that the batch does not use."""
        unused = self._slots_3B.shape[1] - len(first)
        columns = [*first, first[0]], free[::2], free[1::2]
        self._slots_3B.copy_(torch.tensor([[*column[:-1], *[column[-1]] * unused] for column in columns]))

    def advance(self) -> None:
        """Make the next pass read what the last one wrote."""
        self._slots_3B.copy_(torch.stack([self._slots_3B[1], self._slots_3B[2], self._slots_3B[1]]))

    def convolve(self, layer: nn.Conv1d, input_TC: Tensor) -> Tensor:
        window_BWC = torch.cat([self._states.read(layer).to(input_TC), input_TC[:, None]], 1)
        self._states.write(layer, window_BWC[:, 1:])
        return filtered(layer, window_BWC.unbind(1))

    def scan(self, key: Hashable, rule: Rule, *inputs: Tensor) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            output, states = rule(*(x[:, None] for x in inputs), self._states.read(key))
        self._states.write(key, states)
        return output[:, 0]
