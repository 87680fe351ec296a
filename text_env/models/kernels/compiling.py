"""Compiles a small function of tensors once for any number of rows."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ...errors import warn


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function's first argument is a tuple of the tensors that have rows. All else is a constant."""
    fused: Callable[..., Any] | None = None

    @wraps(function)
    def call(rows: tuple[Tensor, ...], *constants: Any) -> Any:
        nonlocal fused
        if fused is None:
            # Without this option, kernels are chosen by timing them, so rounding would differ between runs.
            fused = torch.compile(function, dynamic=False, options={"deterministic": True})
        rows = tuple(tensor.detach() for tensor in rows)  # A view would be guarded together with its base.
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return fused(rows, *constants)
        except torch._dynamo.exc.TorchDynamoException as error:
            warn(f"Decoding will be slower, because torch.compile fails: {str(error).splitlines()[0]}")
            fused = function
            return function(rows, *constants)

    return call
