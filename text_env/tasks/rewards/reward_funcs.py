"""Reward functions in the form of TRL's GRPOTrainer: each is called with a batch, by keyword."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...errors import TextEnvError
from ..simulation import finite

BATCH_ARGUMENTS = "prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"
"""Every function may ask for these, and for the columns of the data."""


@dataclass(frozen=True)
class TrainerState:
    """How far training has come. Outside a training step it is constant, so that scores can be compared."""

    global_step: int = 0
    """The number of finished steps."""
    max_steps: int = 1


@dataclass(frozen=True)
class RewardFunc:
    name: str
    function: Callable[..., Any]
    weight: float

    def check_signature(self, columns: Collection[str]) -> None:
        available = dict.fromkeys([*BATCH_ARGUMENTS, *columns])
        try:
            inspect.signature(self.function).bind(**self._accepted(available))
        except TypeError as error:
            raise TextEnvError(
                f"The reward function {self.name} cannot be called: {error}. It is given a batch, as keyword "
                f"arguments: {', '.join(available)}. A function of an episode and its row goes in `reward`."
            ) from None

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        return self.function(**self._accepted(arguments))

    def checked(self, returned: Any, count: int) -> list[float | None]:
        """Return a call's result as one number or None for each completion."""
        is_list = isinstance(returned, Iterable) and not isinstance(returned, str | Mapping)
        if not is_list or getattr(returned, "ndim", 1) == 0:
            raise TextEnvError(
                f"The reward function {self.name} must return a list with one reward for each of the {count} "
                f"completions, but returned {returned!r:.80}."
            )
        if len(values := list(returned)) != count:
            raise TextEnvError(
                f"The reward function {self.name} returned {len(values)} rewards for {count} completions. "
                "Return None for a completion that it does not apply to."
            )
        return [None if value is None else finite(value, f"A reward from {self.name}") for value in values]

    def _accepted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def reward_funcs_from(functions: Any, weights: Sequence[float] | None) -> list[RewardFunc]:
    """Name and weight the functions. A name that is taken gets a number, so that each is logged apart."""
    functions = list(functions) if isinstance(functions, list | tuple) else [functions]
    if weights is not None and (not isinstance(weights, Collection) or len(weights) != len(functions)):
        raise TextEnvError(
            f"`reward_weights` must have one number for each of the {len(functions)} `reward_funcs`, but is "
            f"{weights!r:.80}."
        )
    named: dict[str, RewardFunc] = {}
    for function, weight in zip(
        functions, [1.0] * len(functions) if weights is None else weights, strict=True
    ):
        if not callable(function) or hasattr(function, "state_dict"):
            raise TextEnvError(
                f"`reward_funcs` must be functions, but one is {function!r:.60}. To use a reward model, "
                "call it inside a function."
            )
        name = stem = _name_of(function)
        for number in range(2, len(functions) + 1):
            name = f"{stem}_{number}" if name in named else name
        named[name] = RewardFunc(name, function, finite(weight, "A weight in `reward_weights`"))
    return list(named.values())


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
