"""The state of a run as a checkpoint's `state.json` stores it."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ..errors import TextEnvError
from .sampling.curriculum import CurriculumProgress


class _Stored(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True, extra="ignore")


def _stored_as(name: str, **options: Any) -> Any:
    """Declare a field that has another name in the file."""
    return Field(alias=name, **options)


class KLState(_Stored):
    initial_coef: float = _stored_as("first")
    coef: float = _stored_as("now")


class LearningState(_Stored):
    """What the next step depends on, apart from tensors. Seeds and the schedule follow from `step`."""

    step: int = _stored_as("steps_done")
    empty_steps: int
    """How many steps in a row had no episode to train on."""
    adapter_is_new: bool = _stored_as("unchanged_adapter")
    kl: KLState
    algorithm: Any = _stored_as("returns")
    curriculum: CurriculumProgress
    scaler: dict[str, Any] | None
    turns_per_episode: float | None = None


class CallbackState(_Stored):
    """The user's callbacks, as they were after they had seen `step`."""

    step: int = 0
    states: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    """What they added to that step's metrics."""


class RunState(_Stored):
    """The run after its last complete step. Together with the trainer's tensors, it is a checkpoint."""

    learning: LearningState = _stored_as("trainer")
    metrics: dict[str, Any] = _stored_as("line", default={})
    """The metrics of that step, in case the run stops before they are logged."""
    seconds: float = 0.0
    """The time spent in RL steps."""
    warm_start: dict[str, Any] | None = None
    """The summary of the warm start, once it has finished."""
    sft_losses: list[float] = _stored_as("imitated", default=[])
    """The loss of each batch of a warm start that has not finished."""
    sft_seconds: float = _stored_as("imitating", default=0.0)
    best: tuple[float, int] | None = None
    """The highest validation score, and its step."""
    machine: str = ""
    """The device, threads and processes, which decide how results are rounded."""
    kept_steps: list[int] = _stored_as("kept", default=[])
    """The steps whose checkpoints `save_steps` asked for."""
    evaluation_seconds: float = _stored_as("evaluating", default=0.0)
    """How long the last held-out evaluation took. `max_time` leaves that much time for the final one."""
    callbacks: CallbackState = CallbackState()
    frozen_weights: str | None = None
    """If the run was given a loaded model, a hash of the weights that it does not train."""
    trained_weights: list[str] | None = None
    """If the run was given a loaded model, the names of the weights that it does train."""
    ran_out_of_time: bool = False
    """Whether `max_time` stopped the run here, so that its final model is only an intermediate one."""

    @property
    def step(self) -> int:
        return self.learning.step


def storable_state(owner: Any) -> Any:
    """Return a copy of an algorithm's or a callback's `state()`, as a resumed run would read it."""
    state = owner.state()
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise TextEnvError(
            f"{type(owner).__name__}.state must return data that JSON can hold: {error}"
        ) from None
