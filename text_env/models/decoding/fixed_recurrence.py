"""The recurrent layers of decoding passes whose tensors keep their shapes and addresses."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.compiling import compiled
from ..recurrence.tree_pass import Rule, filtered
from .state_cache import PassStates, StateCache

_Step = Callable[[tuple[Tensor, ...], Any], tuple[Tensor, Tensor]]


class FixedRecurrence:
    """Takes one token for each row. In tensor names, B is the rows, C the channels and W a window.

    Recording a pass repeats it, so no pass may overwrite what it reads. Each row therefore alternates
    between two slots. They also leave its first state alone, for a turn that ends before the last pass.
    """

    def __init__(self, cache: StateCache, rows: int, device: torch.device, compiles: bool) -> None:
        self.capacity = cache.capacity
        self._convolved = _compiled_convolved if compiles else _convolved
        self._scanned = _compiled_scanned if compiles else _scanned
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
        return self._step(layer, self._convolved, (input_TC,), layer)

    def scan(self, key: Hashable, rule: Rule, *inputs: Tensor) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return self._step(key, self._scanned, inputs, rule)

    def _step(self, key: Hashable, step: _Step, inputs: tuple[Tensor, ...], constant: object) -> Tensor:
        # A compiled step reads the states in the cache itself, which saves copying them out.
        output, states = step((self._states.cache.tensors[key], self._states.read_slots, *inputs), constant)
        self._states.write(key, states)
        return output


def _convolved(rows: tuple[Tensor, ...], layer: nn.Conv1d) -> tuple[Tensor, Tensor]:
    states, slots_B, input_BC = rows
    window_BWC = torch.cat([states.index_select(0, slots_B).to(input_BC), input_BC[:, None]], 1)
    return filtered(layer, window_BWC.unbind(1)), window_BWC[:, 1:]


def _scanned(rows: tuple[Tensor, ...], rule: Rule) -> tuple[Tensor, Tensor]:
    states, slots_B, *inputs = rows
    output, states = rule(*(x[:, None] for x in inputs), states.index_select(0, slots_B))
    return output[:, 0], states


_compiled_convolved, _compiled_scanned = compiled(_convolved), compiled(_scanned)
