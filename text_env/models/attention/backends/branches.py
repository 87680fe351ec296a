"""Attention over a prefix tree in one call of FlashAttention's variable-length kernel, on CUDA.

The tree is cut into branches, in which each token follows the one before it. A branch is then an ordinary
causal sequence whose keys are its whole path, so it needs no mask. `primitives.py` explains the
letters in tensor names.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..interface import Layer
from ..prefix_tree import PrefixTree

_MAX_HEAD_WIDTH = 128  # On most GPUs, FlashAttention's backward pass is limited for wider heads.
_MAX_COPIES_PER_KEY = 8


def can_attend_by_branches(layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> bool:
    width = key_GSD.shape[-1]
    return (
        value_GSD.is_cuda
        and value_GSD.dtype.itemsize == 2
        and layer.is_plain_softmax
        and width == value_GSD.shape[-1] <= _MAX_HEAD_WIDTH
        and width % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(value_GSD.device) >= (8, 0)
    )


class BranchAttention:
    """The attention of one forward pass, whose tokens are those of `branches`."""

    def __init__(self, tree: PrefixTree, branches: Sequence[range], device: torch.device) -> None:
        paths = tree.paths([branch[-1] for branch in branches])
        self._slots = torch.from_numpy(np.concatenate(paths)).to(device)
        lengths = [list(map(len, branches)), list(map(len, paths))]
        offsets = [list(accumulate(column, initial=0)) for column in lengths]
        self._offsets = torch.tensor(offsets, dtype=torch.int32, device=device).unbind()
        self._longest = list(map(max, lengths))

    @classmethod
    def if_worthwhile(cls, tree: PrefixTree, start: int, stop: int, device: torch.device) -> Self | None:
        """Each branch gets a copy of its path's keys. Many short ones after a long prompt need too many."""
        firsts = [node for node in range(start, stop) if node == start or tree.parents[node] != node - 1]
        branches = [range(*ends) for ends in pairwise([*firsts, stop])]
        copies = sum(tree.positions[branch[-1]] + 1 for branch in branches)
        return cls(tree, branches, device) if copies <= _MAX_COPIES_PER_KEY * stop else None

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        # Under autocast, rotary embeddings leave the queries and keys in float32.
        query, key, value = (
            states.transpose(0, 1).to(value_GSD.dtype) for states in (query_HTD, key_GSD, value_GSD)
        )
        gather: Any = _Gather.apply
        key, value = (gather(states, self._slots) for states in (key, value))
        return _flash_attention(layer, query, key, value, *self._offsets, *self._longest)


class _Gather(torch.autograd.Function):
    """Selects rows. Their gradients add up in float32, because a prompt's key gets one from every branch."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        ctx.shape = states.shape
        return states.index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (grad,), (slots,) = grads, ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, slots, grad.float())
        return total.to(grad.dtype), None


def _flash_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Tensor:
    """The last query of a branch sees its last key. The public `varlen_attn` differs by torch version."""
    window = {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, *layout, 0.0, True, False, scale=layer.scale, **window
    )[0]
    return output
