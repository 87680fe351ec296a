"""Converts between the actions of a Gymnasium space and the argument of the tool `act`."""

import itertools
import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from text_env import BadArguments, Call, TextEnvError

_MAX_LISTED = 1024  # A space with more actions is described by its schema, and not by a list.


class Actions:
    def __init__(self, space: Any, names: Sequence[str] | None, spaces: Any) -> None:
        self.space, self._names = space, names
        self._is_discrete = isinstance(space, spaces.Discrete)
        self.hint, self.description = _action_type(space, names, spaces)
        self._ranges: list[range] | None = None
        """The values of each part of an action, unless they are continuous."""
        if isinstance(space, spaces.MultiBinary):
            self._ranges = [range(2)] * math.prod(space.shape)
        elif not isinstance(space, spaces.Box):
            sizes = np.ravel(space.n if self._is_discrete else space.nvec).tolist()
            self._ranges = [
                range(a, a + n) for a, n in zip(np.ravel(space.start).tolist(), sizes, strict=True)
            ]

    @cached_property
    def _all_calls(self) -> list[Call]:
        return [self.call(action) for action in itertools.product(*self._ranges or [])]

    @property
    def can_list(self) -> bool:
        return self._ranges is not None and math.prod(map(len, self._ranges)) <= _MAX_LISTED

    def calls(self, mask: Any) -> list[Call]:
        """Return a call for each action that an `action_mask` allows. It has an entry for each value."""
        if mask is None:
            return self._all_calls
        ranges = self._ranges or []
        flags = np.concatenate(list(map(np.ravel, mask))) if isinstance(mask, tuple) else np.ravel(mask)
        if len(flags) != (size := sum(map(len, ranges))):
            raise TextEnvError(
                f'info["action_mask"] has {len(flags)} entries, but {self.space} needs {size}.'
            )
        is_allowed = iter(flags.tolist())
        allowed = [[value for value in values if next(is_allowed)] for values in ranges]
        return [self.call(action) for action in itertools.product(*allowed)]

    def call(self, parts: Sequence[float]) -> Call:
        if self._names:
            return Call("act", {"action": self._names[int(parts[0] - self.space.start)]})
        return Call("act", {"action": parts[0] if self._is_discrete else list(parts)})

    def read(self, argument: Any) -> Any:
        """Return the action that the model's argument stands for."""
        if self._names:
            return self.space.start + self._names.index(argument)
        action = argument if self._is_discrete else _as_array(argument, self.space)
        if action is None or not self.space.contains(action):
            raise BadArguments(self.description)
        return action


def _action_type(space: Any, names: Sequence[str] | None, spaces: Any) -> tuple[Any, str]:
    """Return the type hint for an action, and a sentence that tells the model the valid range."""
    low: Any
    high: Any
    if isinstance(space, spaces.Discrete):
        low, high = int(space.start), int(space.start + space.n - 1)
        if names is None:
            return Annotated[
                int, Field(ge=low, le=high), _described()
            ], f"The action is from {low} to {high}."
        if isinstance(names, str) or len(set(names)) != space.n or len(names) != space.n:
            raise TextEnvError(f"`actions` must be a list of {space.n} different names, one for each action.")
        return Literal[tuple(names)], ""
    if names is not None:
        raise TextEnvError(
            f"`actions` only applies to a Discrete action space, but the space is {space}. Remove `actions`."
        )
    if isinstance(space, spaces.Box):
        low, high = _shown_bounds(space)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        raise TextEnvError(
            f"The action space {space} is not supported. Wrap the environment so that its action space is "
            "Discrete, Box, MultiDiscrete or MultiBinary."
        )
    size, items = np.size(low), list[float] if np.issubdtype(space.dtype, np.floating) else list[int]
    bounds = [
        {key: value for key, value in (("minimum", a), ("maximum", b)) if math.isfinite(value)}
        for a, b in zip(np.ravel(low).tolist(), np.ravel(high).tolist(), strict=True)
    ]
    kind = {"type": "number" if items == list[float] else "integer"}
    described = _described(prefixItems=[kind | bound for bound in bounds])
    low, high = (json.dumps(np.ravel(bound).tolist()) for bound in (low, high))
    description = f"The action is a list, from {low} to {high}."
    return Annotated[items, Field(min_length=size, max_length=size), described], description


def _shown_bounds(box: Any) -> tuple[list[float], list[float]]:
    """Return a `Box`'s bounds, rounded to 4 decimals, or to more if a range is too narrow for that."""
    lows, highs = [], []
    for low, high in zip(box.low.ravel().tolist(), box.high.ravel().tolist(), strict=True):
        decimals = 4
        while (
            max(abs(round(low, decimals) - low), abs(round(high, decimals) - high)) > (high - low) / 100 > 0
        ):
            decimals += 1
        lows.append(round(low, decimals) if isinstance(low, float) else low)
        highs.append(round(high, decimals) if isinstance(high, float) else high)
    return lows, highs


def _as_array(action: list[float], space: Any) -> Any:
    """Return the action as an array, or None if the space's type cannot hold it.

    A number between a true bound and the rounded bound that the model was shown becomes the true bound.
    """
    try:
        with np.errstate(over="raise"):
            array = np.array(action, space.dtype).reshape(space.shape)
    except (OverflowError, FloatingPointError):
        return None
    if np.issubdtype(space.dtype, np.floating):
        low, high = (np.array(bound, space.dtype).reshape(space.shape) for bound in _shown_bounds(space))
        np.clip(array, space.low, space.high, out=array, where=(low <= array) & (array <= high))
    return array


def _described(**keywords: Any) -> Any:
    """The tool's description states the range, so the prompt leaves it out. A constraint gets `keywords`."""
    return Field(json_schema_extra={"x-described": keywords or True})
