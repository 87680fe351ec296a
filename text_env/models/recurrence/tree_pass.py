"""Runs convolutions and recurrences over the nodes of one pass, so that each node sees only its ancestors.

In tensor names, T is the nodes, C the channels and W a convolution's width.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.prefix_tree import ROOT
from .chains import batches_of_chains, earlier_nodes

Rule = Callable[..., tuple[Tensor, Tensor]]


class States(Protocol):
    """Carries the states of recurrent layers from one pass to another. A key names one of them."""

    ends: Sequence[int]
    """The nodes of this pass whose states are written."""

    def read(self, key: Hashable) -> Tensor:
        """Return one state for each of the pass's `earlier_nodes`."""

    def write(self, key: Hashable, states: Tensor) -> None: ...


class Recurrence(Protocol):
    """The two operations that a recurrent layer needs. All else in it treats each token alone."""

    def convolve(self, layer: nn.Conv1d, input_TC: Tensor) -> Tensor:
        """Apply a causal convolution, which has one filter for each channel."""

    def scan(self, key: Hashable, rule: Rule, *inputs: Tensor) -> Tensor:
        """Apply one of `rules.py`. The inputs have a row for each token, and no axis for the chains."""


class TreeRecurrence:
    """The recurrence of one pass over the nodes `start` to `stop`. All layers share its plans."""

    def __init__(
        self, parents: Sequence[int], start: int, stop: int, device: torch.device, states: States | None
    ) -> None:
        self._parents, self._start, self._stop, self._device = parents, start, stop, device
        self._states, self._ends = states, list(states.ends) if states else []
        self._earlier = earlier_nodes(parents, start, stop)
        self._batches = batches_of_chains(parents, start, stop, set(self._ends))
        self._windows_by_width: dict[int, Tensor] = {}

    def convolve(self, layer: nn.Conv1d, input_TC: Tensor) -> Tensor:
        (width,) = layer.kernel_size
        earlier = (
            [self._states.read(layer).flatten(0, 1).to(input_TC)] if self._states and self._earlier else []
        )
        rows = torch.cat([input_TC.new_zeros((1, input_TC.shape[1])), *earlier, input_TC])
        if width not in self._windows_by_width:
            self._windows_by_width[width] = self._windows(width)
        windows_TW = self._windows_by_width[width]
        if self._states and self._ends:
            self._states.write(layer, rows[windows_TW[[end - self._start for end in self._ends], 1:]])
        return filtered(layer, [rows.index_select(0, column) for column in windows_TW.T[:-1]] + [input_TC])

    def scan(self, key: Hashable, rule: Rule, *inputs: Tensor) -> Tensor:
        query_THK, _, value_THV, *_ = inputs
        shape = *query_THK.shape[1:], value_THV.shape[-1]
        zeros = value_THV.new_zeros(shape, dtype=torch.promote_types(value_THV.dtype, torch.float32))
        known, outputs = _KnownStates([ROOT], zeros[None]), []
        if self._states and self._earlier:
            known.add(self._earlier, self._states.read(key))
        order, inverse, lengths = self._layout
        sizes = [len(batch) * length for batch, length in zip(self._batches, lengths, strict=True)]
        padded = (torch.cat([x, torch.zeros_like(x[:1])]).index_select(0, order).split(sizes) for x in inputs)
        with torch.autocast(self._device.type, enabled=False):
            for batch, *parts in zip(self._batches, *padded, strict=True):
                before = known.of([chain.parent for chain in batch])
                output, after = rule(*(part.unflatten(0, (len(batch), -1)) for part in parts), before)
                known.add([chain.nodes[-1] for chain in batch], after)
                outputs.append(output.flatten(0, 1))
        if self._states and self._ends:
            self._states.write(key, known.of(self._ends))
        return torch.cat(outputs).index_select(0, inverse)

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, list[int]]:
        """Return the node at each place of the padded batches, each node's place, and their lengths."""
        lengths = [max(len(chain.nodes) for chain in batch) for batch in self._batches]
        order: list[int] = []
        for batch, length in zip(self._batches, lengths, strict=True):
            for chain in batch:
                order += chain.nodes + [self._stop] * (length - len(chain.nodes))
        places = np.argsort(order)[: self._stop - self._start]
        return (
            torch.tensor(order, device=self._device) - self._start,
            torch.from_numpy(places).to(self._device),
            lengths,
        )

    def _windows(self, width: int) -> Tensor:
        """Return the rows of each node's window. Row 0 is zeros, and the earlier windows come next."""
        first = 1 + len(self._earlier) * (width - 1)
        rows = {ROOT: 0} | {node: (n + 1) * (width - 1) for n, node in enumerate(self._earlier)}
        own = self._parents[self._start : self._stop]
        previous = np.array([0, *range(first - 1), *(rows.get(p, first + p - self._start) for p in own)])
        columns = [np.arange(first, len(previous))]
        while len(columns) < width:
            columns.insert(0, previous[columns[0]])
        return torch.from_numpy(np.stack(columns, 1)).to(self._device)


def filtered(layer: nn.Conv1d, window: Sequence[Tensor]) -> Tensor:
    """Return a convolution's output from the inputs in its window, oldest first."""
    weights_WC = layer.weight[:, 0].T.to(torch.promote_types(layer.weight.dtype, torch.float32)).contiguous()
    output_TC = weights_WC.new_zeros(()) if layer.bias is None else layer.bias
    for input_TC, weights_C in zip(window, weights_WC, strict=True):
        output_TC = torch.addcmul(output_TC, input_TC, weights_C)
    return output_TC.to(window[-1])


class _KnownStates:
    """The states after some nodes. They are large, so a batch that is asked for whole is not copied."""

    def __init__(self, nodes: list[int], states: Tensor) -> None:
        self._batches: dict[tuple[int, ...], Tensor] = {}
        self._rows: dict[int, Tensor] = {}
        self.add(nodes, states)

    def add(self, nodes: list[int], states: Tensor) -> None:
        self._batches[tuple(nodes)] = states
        self._rows.update(zip(nodes, states.unbind(), strict=True))

    def of(self, nodes: list[int]) -> Tensor:
        whole = self._batches.get(tuple(nodes))
        return torch.stack([self._rows[node] for node in nodes]) if whole is None else whole
