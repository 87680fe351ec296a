"""The linear recurrences. Each takes a batch of chains and their states, and returns outputs and new states.

In tensor names, B is the chains, L their length, H the heads, K the key size and V the value size. A token
whose inputs are all 0 leaves the state as it is, so that is the padding.
"""

from typing import Any

import torch
from torch import Tensor

from .chains import CHUNK

_NORM_EPSILON = 1e-6


def gated_delta_rule(
    query_BLHK: Tensor,
    key_BLHK: Tensor,
    value_BLHV: Tensor,
    decay_BLH: Tensor,
    rate_BLH: Tensor,
    state_BHKV: Tensor,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet (Yang et al. 2025). `decay_BLH` is a logarithm."""
    if (length := query_BLHK.shape[1]) == 1:
        both = torch.stack([query_BLHK[:, 0], key_BLHK[:, 0]]).to(state_BHKV)
        query_BHK, key_BHK = both * (both.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
        query_BHK = query_BHK * query_BHK.shape[-1] ** -0.5
        return _step(query_BHK, key_BHK, value_BLHV[:, 0], decay_BLH[:, 0], state_BHKV, rate_BLH[:, 0])
    # transformers calls flash-linear-attention's kernel where that is installed.
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    options: dict[str, Any] = {"chunk_size": min(length, CHUNK)} if state_BHKV.is_cpu else {}
    outputs: tuple[Tensor, Tensor] = torch_chunk_gated_delta_rule(
        query_BLHK,
        key_BLHK,
        value_BLHV,
        g=decay_BLH,
        beta=rate_BLH,
        initial_state=state_BHKV,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )
    return outputs


def state_space_rule(
    query_BLHK: Tensor, key_BLHK: Tensor, value_BLHV: Tensor, decay_BLH: Tensor, state_BHKV: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba 2, in its form as linear attention (Dao and Gu 2024). `decay_BLH` is a logarithm."""
    if query_BLHK.shape[1] == 1:
        return _step(query_BLHK[:, 0], key_BLHK[:, 0], value_BLHV[:, 0], decay_BLH[:, 0], state_BHKV)
    inputs, outputs = (query_BLHK, key_BLHK, value_BLHV, decay_BLH[..., None]), []
    chunks = (x.to(state_BHKV).transpose(1, 2).split(CHUNK, 2) for x in inputs)
    for query_BHLK, key_BHLK, value_BHLV, decay_BHL1 in zip(*chunks, strict=True):
        total_BHL1 = decay_BHL1.cumsum(2)
        is_later_LL = total_BHL1.new_ones((total_BHL1.shape[2],) * 2, dtype=torch.bool).triu(1)
        between_BHLL = (total_BHL1 - total_BHL1.mT).masked_fill(is_later_LL, -torch.inf).exp()
        within_BHLV = (query_BHLK @ key_BHLK.mT * between_BHLL) @ value_BHLV
        outputs.append(within_BHLV + total_BHL1.exp() * (query_BHLK @ state_BHKV))
        written_BHKV = (key_BHLK * between_BHLL[:, :, -1, :, None]).mT @ value_BHLV
        state_BHKV = total_BHL1[:, :, -1:].exp() * state_BHKV + written_BHKV
    return torch.cat(outputs, 2).transpose(1, 2).to(value_BLHV), state_BHKV


def _step(
    query_BHK: Tensor,
    key_BHK: Tensor,
    value_BHV: Tensor,
    decay_BH: Tensor,
    state_BHKV: Tensor,
    rate_BH: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Take one token. The state is far larger than the rest, so one product reads it for both uses."""
    both_BH2K, kept_BH11 = (
        torch.stack([query_BHK, key_BHK], 2).to(state_BHKV),
        decay_BH.exp()[..., None, None],
    )
    query_BH1K, key_BH1K = both_BH2K.split(1, 2)
    if torch.compiler.is_compiling():  # Two sums fuse with what is around them, and a product does not.
        read_BH1V, known_BH1V = (kept_BH11 * (x.mT * state_BHKV).sum(2, True) for x in (query_BH1K, key_BH1K))
    else:
        read_BH1V, known_BH1V = (kept_BH11 * (both_BH2K @ state_BHKV)).split(1, 2)
    new_BH1V = value_BHV[:, :, None].to(state_BHKV)
    if rate_BH is not None:
        new_BH1V = rate_BH[..., None, None] * (new_BH1V - known_BH1V)
    output_BH1V = read_BH1V + (query_BH1K * key_BH1K).sum(-1, True) * new_BH1V
    return output_BH1V.transpose(1, 2).to(value_BHV), (kept_BH11 * state_BHKV).addcmul_(key_BH1K.mT, new_BH1V)
