"""The settings of `PPOTrainer`, with trl 0.11.4's names, order and defaults."""

import inspect
import math
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from ..errors import TextEnvError, unknown

KLPenalty = Literal["kl", "abs", "mse", "full"]
_POSITIVE_FIELDS = ("batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs")
_UNSUPPORTED_FIELDS = ("push_to_hub_if_best_kwargs", "compare_steps", "dataset_num_proc")
# Each of these fields has an effect only if the field named beside it is set.
_SWITCHES = {
    "use_score_norm": "use_score_scaling",
    "target": "adap_kl_ctrl",
    "horizon": "adap_kl_ctrl",
    "target_kl": "early_stopping",
    "tracker_kwargs": "log_with",
}


@dataclass
class PPOConfig:
    """The settings of `PPOTrainer`.

    `exp_name`, `task_name`, `model_name`, `query_dataset` and `reward_model` are only labels for a tracker.
    """

    exp_name: str = field(default_factory=lambda: Path(sys.argv[0]).stem)
    seed: int = 0
    log_with: str | None = None
    task_name: str | None = None
    model_name: str = "gpt2"
    query_dataset: str = "stanfordnlp/imdb"
    reward_model: str = "sentiment-analysis:lvwerra/distilbert-imdb"
    remove_unused_columns: bool = True
    tracker_kwargs: dict[str, Any] = field(default_factory=dict)
    accelerator_kwargs: dict[str, Any] = field(default_factory=dict)
    project_kwargs: dict[str, Any] = field(default_factory=dict)
    tracker_project_name: str = "trl"
    push_to_hub_if_best_kwargs: dict[str, Any] = field(default_factory=dict)
    steps: int = 20000
    learning_rate: float = 1.41e-5
    adap_kl_ctrl: bool = True
    init_kl_coef: float = 0.2
    kl_penalty: KLPenalty = "kl"
    target: float = 6.0
    horizon: float = 10000.0
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    batch_size: int = 128
    forward_batch_size: int | None = None
    mini_batch_size: int = 128
    gradient_accumulation_steps: int = 1
    world_size: int | None = None
    ppo_epochs: int = 4
    max_grad_norm: float | None = None
    optimize_cuda_cache: bool | None = None
    optimize_device_cache: bool = False
    early_stopping: bool = False
    target_kl: float = 1.0
    compare_steps: int = 1
    ratio_threshold: float = 10.0
    use_score_scaling: bool = False
    use_score_norm: bool = False
    score_clip: float | None = None
    whiten_rewards: bool = False
    gradient_checkpointing: bool = False
    # The next five fields and `world_size` are derived, either in `__post_init__` or by the trainer.
    is_encoder_decoder: bool | None = None
    is_peft_model: bool | None = None
    backward_batch_size: int | None = None
    global_backward_batch_size: int | None = None
    global_batch_size: int | None = None
    dataset_num_proc: int | None = None

    def __post_init__(self) -> None:
        if self.forward_batch_size is not None:
            if self._is_changed("mini_batch_size") and self.mini_batch_size != self.forward_batch_size:
                warn_ignored("PPOConfig.mini_batch_size", "`forward_batch_size`, its old name, is also set")
            self.mini_batch_size = self.forward_batch_size
        for name in _POSITIVE_FIELDS:
            if getattr(self, name) < 1:
                raise TextEnvError(f"`{name}` must be at least 1, but is {getattr(self, name)}.")
        backward_batch_size = self.mini_batch_size * self.gradient_accumulation_steps
        self._set_derived(backward_batch_size=backward_batch_size)
        if self.batch_size % backward_batch_size:
            raise TextEnvError(
                f"`batch_size` ({self.batch_size}) must be a multiple of "
                f"`mini_batch_size * gradient_accumulation_steps` ({self.backward_batch_size})."
            )
        if self.kl_penalty not in get_args(KLPenalty):
            raise unknown("kl_penalty", self.kl_penalty, get_args(KLPenalty))
        self.total_ppo_epochs = math.ceil(self.steps / self.batch_size)
        for name in filter(self._is_changed, _UNSUPPORTED_FIELDS):
            warn_ignored(f"PPOConfig.{name}", "text-env does not support it")
        for name in filter(self._is_changed, _SWITCHES):
            if not getattr(self, _SWITCHES[name]):
                warn_ignored(f"PPOConfig.{name}", f"`{_SWITCHES[name]}` is not set")

    def _is_changed(self, name: str) -> bool:
        """Return whether a field differs from its default. A dictionary's default is an empty one."""
        return bool(getattr(self, name) != getattr(PPOConfig, name, {}))

    def _set_derived(self, **values: Any) -> None:
        """Set fields that follow from other settings, and warn if that replaces a different value."""
        for name, value in values.items():
            if getattr(self, name) not in (None, value):
                warn_ignored(f"PPOConfig.{name}", f"it follows from other settings, which make it {value}")
            setattr(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        """Return every field in a flat dictionary, with nested keys joined by `/`."""
        return _flatten(vars(self))


def _flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= _flatten(value, f"{prefix}{key}/") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def warn_ignored(argument: str, reason: str) -> None:
    """Warn that `argument` has no effect. The warning points at the line of the script that passed it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{argument} has no effect, because {reason}.", stacklevel=level)
