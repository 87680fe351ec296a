"""A Triton kernel for decoding on CUDA, in which each row reads only its own slots of the shared cache.

It is paged attention (arXiv 2309.06180) with pages of one token. A row's keys are split between programs,
so that a few long rows still fill the GPU, and a second kernel joins the parts (Flash-Decoding).

Importing this module needs Triton. `primitives.py` explains the letters in tensor names. B is the
rows, L their positions, and P the parts of a row.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Layer

_PARTS = 8
_BLOCK_BYTES = 2**14  # A program holds this much of the keys at a time.
_MIN_TILE = 16  # Triton's matrix product needs at least this size on each side.


def paged_attention(
    layer: Layer, query_HBD: Tensor, key_GSD: Tensor, value_GSD: Tensor, slots_BL: Tensor, positions_B: Tensor
) -> Tensor:
    """Return `[B, H, D]`. A row attends to the slots in its line of `slots_BL`, up to its position."""
    query_HBD, key_GSD, value_GSD = (
        states if states.stride(-1) == 1 else states.contiguous()
        for states in (query_HBD, key_GSD, value_GSD)
    )
    (heads, rows, key_width), (groups, _, value_width) = query_HBD.shape, value_GSD.shape
    key_tile, value_tile, head_tile = (
        max(_MIN_TILE, triton.next_power_of_2(size)) for size in (key_width, value_width, heads // groups)
    )
    parts_BHPD = query_HBD.new_empty((rows, heads, _PARTS, value_width), dtype=torch.float32)
    log_sums_BHP = query_HBD.new_empty((rows, heads, _PARTS), dtype=torch.float32)
    _attend_to_part[rows, groups, _PARTS](
        query_HBD,
        key_GSD,
        value_GSD,
        slots_BL,
        positions_B,
        parts_BHPD,
        log_sums_BHP,
        *query_HBD.stride()[:2],
        *key_GSD.stride()[:2],
        *value_GSD.stride()[:2],
        slots_BL.stride(0),
        layer.scale or key_width**-0.5,
        WINDOW=layer.window or 0,
        CAP=float(layer.cap or 0),
        REPEATS=heads // groups,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        HEAD_TILE=head_tile,
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        BLOCK=min(64, max(_MIN_TILE, _BLOCK_BYTES // (key_tile * key_GSD.dtype.itemsize))),
        num_stages=2,
    )
    output_BHD = value_GSD.new_empty((rows, heads, value_width))
    _join_parts[rows, heads](
        parts_BHPD,
        log_sums_BHP,
        layer.sinks_H,
        output_BHD,
        PARTS=_PARTS,
        WIDTH=value_width,
        TILE=value_tile,
        num_warps=1,
    )
    return output_BHD


@triton.jit
def _attend_to_part(
    queries,
    keys,
    values,
    slots,
    positions,
    parts,
    log_sums,
    query_head_stride,
    query_row_stride,
    key_group_stride,
    key_slot_stride,
    value_group_stride,
    value_slot_stride,
    slots_row_stride,
    scale,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    REPEATS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attend to one part of one row, with all the query heads that share one key-value head."""
    row, group, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    length = tl.load(positions + row).to(tl.int32) + 1
    first = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    part_length = tl.cdiv(length - first, tl.num_programs(2) * BLOCK) * BLOCK
    start = first + part * part_length
    stop = tl.minimum(start + part_length, length)

    head_R, is_head_R = group * REPEATS + tl.arange(0, HEAD_TILE), tl.arange(0, HEAD_TILE) < REPEATS
    key_1D, value_1D = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    query_RD = tl.load(
        queries + head_R[:, None] * query_head_stride + row * query_row_stride + key_1D,
        is_head_R[:, None] & (key_1D < KEY_WIDTH),
        other=0,
    ).to(keys.dtype.element_ty)

    # This is the online softmax: the sums so far are scaled down whenever the largest score grows.
    largest_R = tl.full([HEAD_TILE], float("-inf"), tl.float32)
    total_R, output_RD = tl.zeros([HEAD_TILE], tl.float32), tl.zeros([HEAD_TILE, VALUE_TILE], tl.float32)
    for block in range(start, stop, BLOCK):
        position_S = block + tl.arange(0, BLOCK)
        is_seen_S = position_S < stop
        slot_S1 = tl.load(slots + row * slots_row_stride + position_S, is_seen_S, other=0)[:, None]
        key_SD = tl.load(
            keys + group * key_group_stride + slot_S1 * key_slot_stride + key_1D,
            is_seen_S[:, None] & (key_1D < KEY_WIDTH),
            other=0,
        )
        value_SD = tl.load(
            values + group * value_group_stride + slot_S1 * value_slot_stride + value_1D,
            is_seen_S[:, None] & (value_1D < VALUE_WIDTH),
            other=0,
        )
        scores_RS = tl.dot(query_RD, tl.trans(key_SD), input_precision="ieee") * scale
        if CAP > 0:
            scores_RS = CAP * (2 * tl.sigmoid(2 * scores_RS / CAP) - 1)  # Triton has no tanh.
        scores_RS = tl.where(is_seen_S[None, :], scores_RS, float("-inf"))
        new_largest_R = tl.maximum(largest_R, tl.max(scores_RS, 1))
        weights_RS, shrink_R = tl.exp(scores_RS - new_largest_R[:, None]), tl.exp(largest_R - new_largest_R)
        output_RD *= shrink_R[:, None]
        output_RD += tl.dot(weights_RS.to(value_SD.dtype), value_SD, input_precision="ieee")
        total_R, largest_R = total_R * shrink_R + tl.sum(weights_RS, 1), new_largest_R

    # A part with no keys stores zeros, and a logarithm of minus infinity.
    total_R = tl.maximum(total_R, 1e-30)
    index_R = (row * tl.num_programs(1) * REPEATS + head_R) * tl.num_programs(2) + part
    tl.store(log_sums + index_R, largest_R + tl.log(total_R), is_head_R)
    tl.store(
        parts + index_R[:, None] * VALUE_WIDTH + value_1D,
        output_RD / total_R[:, None],
        is_head_R[:, None] & (value_1D < VALUE_WIDTH),
    )


@triton.jit
def _join_parts(
    parts, log_sums, sinks, outputs, PARTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    """Average the parts of one head of one row, each weighted by its share of the softmax."""
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    index_P, column_D = index * PARTS + tl.arange(0, PARTS), tl.arange(0, TILE)
    log_sums_P = tl.load(log_sums + index_P)
    largest = tl.max(log_sums_P, 0)
    weights_P = tl.exp(log_sums_P - largest)
    total = tl.sum(weights_P, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - largest)
    parts_PD = tl.load(
        parts + index_P[:, None] * WIDTH + column_D[None, :], column_D[None, :] < WIDTH, other=0
    )
    tl.store(
        outputs + index * WIDTH + column_D, tl.sum(parts_PD * weights_P[:, None], 0) / total, column_D < WIDTH
    )
