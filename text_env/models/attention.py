"""Attention over a tree of tokens, block by block, so that a token pays little for those it cannot see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from .grouping import blocks
from .prefix_tree import PrefixTree

_NAME = "text_env_tree"
# What one more call of the kernel costs, in pairs of a query and a key. The GPU's figure is an estimate.
_CALL_ON_CPU, _CALL_ELSEWHERE = 2**12, 2**18


class TreeAttention:
    """What one pass attends to. It is worked out once, and serves every layer."""

    def __init__(self, tree: PrefixTree, start: int, stop: int, model: Any) -> None:
        seen = tree.visibility(start, stop)
        found = blocks(seen, _CALL_ON_CPU if model.device.type == "cpu" else _CALL_ELSEWHERE)
        masks = [seen[rows].take(keys, axis=1) for rows, keys in found] or [seen]
        self._keys = None
        if found:
            self._keys = torch.from_numpy(np.concatenate([keys for _, keys in found])).to(model.device)
        self._queries = [len(mask) for mask in masks]
        self._sizes = [mask.shape[1] for mask in masks]
        # Where the last token sees as many keys as there are queries, they are one plain sequence.
        self._masks = [
            None if mask.shape[0] == mask.shape[1] and mask[-1].all() else additive(mask, model)
            for mask in masks
        ]

    def __call__(
        self, query_1HTD: Tensor, key_1GSD: Tensor, value_1GSD: Tensor, scale: float | None
    ) -> Tensor:
        # Query heads that share keys stand side by side.
        query_GHTD = query_1HTD[0].unflatten(0, (key_1GSD.shape[1], -1))
        keys, values = (
            (own if self._keys is None else own.index_select(2, self._keys))
            .transpose(0, 1)
            .split(self._sizes, 2)
            for own in (key_1GSD, value_1GSD)
        )
        heads, parts = query_GHTD.shape[1], []
        for query, key, value, mask in zip(
            query_GHTD.split(self._queries, 2), keys, values, self._masks, strict=True
        ):
            part_GHTD = torch.nn.functional.scaled_dot_product_attention(
                query, _spread(key, heads), _spread(value, heads), mask, is_causal=mask is None, scale=scale
            )
            parts.append(part_GHTD.permute(2, 0, 1, 3))
        return torch.cat(parts).flatten(1, 2)[None]


def additive(seen: NDArray[np.bool_], model: Any) -> Tensor:
    """A mask to add to the scores, `[1, 1, queries, keys]`."""
    unseen = torch.from_numpy(~seen).to(model.device)[None, None]
    return torch.zeros_like(unseen, dtype=model.dtype).masked_fill_(unseen, -torch.inf)


def takes_blocks(model: Any) -> bool:
    """Any other kind of attention was chosen for a reason, such as a cap on the scores, and is kept."""
    return bool(model.config.get_text_config()._attn_implementation == "sdpa")


@contextmanager
def by_blocks(model: Any) -> Iterator[None]:
    """Meanwhile the model needs a `tree_attention` among its inputs, and makes no mask of its own."""
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = before


def _spread(own_G1SD: Tensor, heads: int) -> Tensor:
    """One for each query head. Only a CPU is spared the copy: CUDA's kernels have misread a stride of 0."""
    own_GHSD = own_G1SD.expand(-1, heads, -1, -1)
    return own_GHSD if own_GHSD.is_cpu or heads == 1 else own_GHSD.contiguous()


def _forward(
    _layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if "tree_attention" not in options:
        raise ValueError("the model does not pass on what its attention is given")
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("the model adds a mask or a bias of its own")
    return options["tree_attention"](query, key, value, options.get("scaling")), None


AttentionInterface.register(_NAME, _forward)
