"""Which settings fit which algorithm."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import TextEnvError, warn
from .groups import CUSTOM, AlgorithmSettings

_PPO_ONLY = (
    *("gamma", "lam", "turn_lam", "episodes_per_problem"),
    *("critic_hidden_size", "vf_coef", "cliprange_value"),
)
_GRPO_ONLY = (
    *("loss_type", "scale_rewards", "importance_sampling_level", "mask_truncated_completions"),
    *("dynamic_sampling", "dynamic_sampling_rounds", "num_generations", "kl_on_equal_groups"),
)


def algorithm_label(name: str) -> str:
    if name == "distill":
        return "distillation"
    return name.removeprefix(CUSTOM) if name.startswith(CUSTOM) else name.upper()


def implied_algorithm(layer: Mapping[str, Any]) -> dict[str, str]:
    """An option that only GRPO has selects GRPO, and a teacher alone selects distillation."""
    if "algorithm" in layer:
        return {}
    if layer.keys() & _GRPO_ONLY:
        return {"algorithm": "grpo"}
    return {"algorithm": "distill"} if layer.get("teacher_model") else {}


def check_algorithm_options(settings: AlgorithmSettings, chosen: Collection[str]) -> None:
    """Raise if the user has changed a setting that the algorithm cannot follow."""
    changed = [name for name in settings.model_dump(by_alias=True, exclude_defaults=True) if name in chosen]
    for name in changed:
        if name in {"ppo": _GRPO_ONLY, "grpo": _PPO_ONLY, "distill": _GRPO_ONLY + _PPO_ONLY}.get(
            settings.name, ()
        ):
            other = "grpo" if name in _GRPO_ONLY else "ppo"
            raise TextEnvError(
                f"{name} is an option of {other.upper()}, but the algorithm is {settings.name.upper()}. "
                f"Remove it, or pass --algorithm {other}."
            )
        if settings.name.startswith(CUSTOM) and name != "algorithm":
            raise TextEnvError(
                f"{name} is an option of the built-in algorithms. {algorithm_label(settings.name)} takes its "
                "options from its own attributes, such as episodes_per_problem, cliprange and entropy_coef."
            )
    if settings.name == "grpo" and settings.loss_type == "cispo" and (settings.epsilon_high or 0) < 1:
        warn(
            "With cispo, epsilon_high is the largest ratio itself, so a value below 1 gives nearly every "
            "token the same weight. The default is 5."
        )
