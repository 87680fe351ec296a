"""Attention for decoding many episodes at once on a CPU.

Under one mask, every query would pay for the keys of all the episodes. Here all queries attend to the shared
prompt together, and each chain attends to a copy of its own keys alone. A chain is a few consecutive tokens
of one episode, such as a token and its drafts. `primitives.py` explains the letters in tensor names.
B is the chains, C the length of the longest, and L the largest number of keys that a chain has of its own.
"""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..primitives import Mask, gathered

# Both costs are counted in query-key pairs under one mask.
_OWN_KEY_COST = 7
_EXTRA_CALLS_COST = 2**12
_CHAIN_LIMITS = 1, 2, 3, 4, 6, 9, 16, 32


class RowAttention:
    def __init__(self, shared: int, own_TS: NDArray[np.bool_], places_T: NDArray[np.intp]) -> None:
        """`places_T` has each query's position in its chain."""
        firsts_B = np.flatnonzero(places_T == 0)
        lasts_B = np.append(firsts_B[1:], len(places_T)) - 1
        length = int(places_T.max()) + 1
        # A shorter chain repeats its last query, which also sees every key that the chain needs.
        queries_BC = np.minimum(firsts_B[:, None] + np.arange(length), lasts_B[:, None])
        chains, keys = np.divmod(np.flatnonzero(own_TS[lasts_B]), own_TS.shape[1])
        counts_B = np.bincount(chains)
        is_key_BL = np.arange(counts_B.max()) < counts_B[:, None]
        keys_BL = np.zeros(is_key_BL.shape, dtype=np.int64)
        keys_BL[is_key_BL] = keys
        visible_BCL = own_TS[queries_BC[:, :, None], keys_BL[:, None]] & is_key_BL[:, None]
        self._shared, self._slots = shared, torch.from_numpy(shared + keys_BL).flatten()
        self._queries_BC = torch.from_numpy(queries_BC)
        self._outputs = torch.from_numpy(np.cumsum(places_T == 0) - 1), torch.from_numpy(places_T)
        self._mask = Mask(torch.from_numpy(visible_BCL).flatten(0, 1))

    @classmethod
    def if_cheaper(cls, visible: NDArray[np.bool_], other_cost: int) -> Self | None:
        """Return the attention for a tree's mask, unless it would cost more than `other_cost` pairs."""
        queries, keys = visible.shape
        if queries <= _OWN_KEY_COST + 1 or other_cost <= _EXTRA_CALLS_COST:
            return None
        # The shared keys are the leading ones that every query sees. A query's last key is always its own.
        shared = int(np.append(visible[:, : keys - queries].all(0), False).argmin())
        most_keys = max(map(np.count_nonzero, visible)) - shared
        follows_T = np.append(False, visible.diagonal(keys - queries - 1)[-(queries - 1) :])
        depths_T = np.arange(queries) - np.maximum.accumulate(np.where(follows_T, 0, np.arange(queries)))

        def cost(places_T: NDArray[np.intp]) -> int:
            own = np.count_nonzero(places_T == 0) * most_keys * (_OWN_KEY_COST + places_T.max() + 1)
            return int(_EXTRA_CALLS_COST + queries * shared + own)

        # Long branches are cut into several chains, so that short ones need less padding.
        places_T = min((depths_T % limit for limit in _CHAIN_LIMITS), key=cost)
        return cls(shared, visible[:, shared:], places_T) if cost(places_T) < other_cost else None

    def __call__(self, scale: float | None, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        queries, shared, (chains, length) = query_HTD.shape[1], self._shared, self._queries_BC.shape
        query_TGRD = query_HTD.transpose(0, 1).unflatten(1, (len(key_GSD), -1)).to(value_GSD.dtype)
        key_GSD = key_GSD.to(value_GSD.dtype)  # Under autocast, a rotary embedding leaves keys in float32.
        key_BGLD, value_BGLD = (
            gathered(states, self._slots).unflatten(1, (chains, -1)).transpose(0, 1)
            for states in (key_GSD, value_GSD)
        )
        # The heads that share keys are folded into the chain, so that N is C times R.
        query_BGND = query_TGRD[self._queries_BC].transpose(1, 2).flatten(2, 3)
        mask_BCRL = self._mask.additive(value_GSD.dtype).view(chains, length, 1, -1)
        mask_B1NL = mask_BCRL.expand(-1, -1, query_TGRD.shape[2], -1).flatten(1, 2)[:, None]
        parts = _flash(query_BGND, key_BGLD, value_BGLD, attn_mask=mask_B1NL, scale=scale)
        output_TGRD, log_sum_TGR = (
            p.unflatten(2, (length, -1)).transpose(1, 2)[self._outputs] for p in parts
        )
        if shared:
            query_1GND = query_TGRD.transpose(0, 1).flatten(1, 2)[None]
            parts = _flash(query_1GND, key_GSD[None, :, :shared], value_GSD[None, :, :shared], scale=scale)
            shared_TGRD, shared_log_sum_TGR = (
                p[0].unflatten(1, (queries, -1)).transpose(0, 1) for p in parts
            )
            # Each part's share of the whole softmax follows from the logarithm of its denominator.
            share_TGR1 = (shared_log_sum_TGR - log_sum_TGR).sigmoid()[..., None]
            output_TGRD = output_TGRD.lerp(shared_TGRD, share_TGR1.to(output_TGRD.dtype))
        output_THD: Tensor = output_TGRD.flatten(1, 2)
        return output_THD


def _flash(*tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Call SDPA's CPU kernel, which also returns the logarithm of each softmax's denominator."""
    output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, **options)
    return output, log_sum
