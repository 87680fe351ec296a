"""Restricts logits to the tokens that a constraint allows. Sampling and the update both use this module.

In tensor names, T is the tokens and C the columns of the logits.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...records.segment import TokenSet

Allowed = Sequence[TokenSet | None]
"""For each row of logits, its allowed tokens. None allows all."""


def needed_columns(allowed: Allowed) -> list[int] | None:
    """Return the only tokens that need a logit, in rising order. None stands for the whole vocabulary."""
    sets = set(allowed)
    if not sets or not all(isinstance(tokens, tuple) for tokens in sets):
        return None
    return sorted(set[int]().union(*cast(set[tuple[int, ...]], sets)))


def restricted(logits_TC: Tensor, allowed: Allowed, columns: list[int] | None) -> Tensor:
    """Return the logits with minus infinity for each token that its row does not allow."""
    numbers = {tokens: number for number, tokens in enumerate(dict.fromkeys(allowed))}
    if numbers.keys() <= {None}:
        return logits_TC
    width = logits_TC.shape[-1]
    is_banned = np.ones((len(numbers), width), dtype=np.bool_)
    for tokens, row in zip(numbers, is_banned, strict=True):
        if tokens is None:
            row[:] = False
        elif isinstance(tokens, bytes):
            row[:] = np.unpackbits(np.frombuffer(tokens, np.uint8), count=width, bitorder="little") == 0
        else:
            row[list(tokens) if columns is None else np.searchsorted(columns, tokens)] = False
    is_banned_TC = torch.from_numpy(is_banned).to(logits_TC.device)[[numbers[tokens] for tokens in allowed]]
    return logits_TC.masked_fill(is_banned_TC, -torch.inf)
