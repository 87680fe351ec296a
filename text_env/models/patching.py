"""Gives some modules of a model another forward pass for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    # accelerate's hooks set `forward` on the instance, and it must be restored afterwards.
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in previous.items():
            vars(module).pop("forward", None)
            if earlier:
                vars(module)["forward"] = earlier
