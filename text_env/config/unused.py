"""Warnings for settings that the user chose, but that have no effect because of another setting."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatch

from .settings import PlaySettings

# Each row has a setting, its value, that condition in words, and the settings that are then unused.
_UNUSED_WHEN = [
    ("dynamic_sampling", True, "with dynamic_sampling", "kl_on_equal_groups"),
    ("thinking_token_budget", None, "without thinking_token_budget", "thinking_forced_end"),
    ("use_vllm", True, "with use_vllm", "cache_tokens overlap_tools"),
    ("temperature", 0, "at a temperature of 0", "top_k top_p"),
    ("tool_concurrency", 1, "with a tool_concurrency of 1", "overlap_tools"),
]
_UNUSED_WITH = {
    "endpoint": "base_model max_length device dtype load_in_4bit fast_path cache_tokens overlap_tools *_vllm"
}
_UNUSED_WITHOUT = {
    "use_peft": "lora_*",
    "use_vllm": "vllm_*",
    "vllm_importance_sampling_correction": "vllm_importance_sampling_mode vllm_importance_sampling_clip_*",
    "judge_model": "judge_*",
    "judge_endpoint": "judge_key_variable",
    "character_endpoint": "character_key_variable",
    "teacher_model": "teacher_coef",
    "endpoint": "endpoint_key_variable",
    "warm_start": "warm_start_*",
    "curriculum": "curriculum_*",
    "kl_target": "kl_horizon",
    "eval_steps": "validation_episodes",
    "kl_coef": "kl_on_equal_groups",
    "dynamic_sampling": "dynamic_sampling_rounds",
}


def unused_settings(
    settings: PlaySettings, chosen: Collection[str], task_has_endpoint: bool
) -> Iterator[str]:
    """Yield a warning for each condition that leaves some of the `chosen` settings without effect."""
    values, fields = settings.to_flat(), settings.flat_fields()
    changed = [name for name in fields if name in chosen and values[name] != fields[name].default]
    rules = [(when, unused) for name, value, when, unused in _UNUSED_WHEN if values.get(name) == value]
    rules += [(f"with an {name}", unused) for name, unused in _UNUSED_WITH.items() if values.get(name)]
    rules += [
        (f"without {name}", unused) for name, unused in _UNUSED_WITHOUT.items() if not values.get(name, 1)
    ]
    if values["tool_timeout"] is None and values["tool_mode"] == "thread":
        rules.append(("without tool_timeout", "tool_concurrency overlap_tools"))
    if not (
        values["judge_endpoint"]
        or values["character_endpoint"]
        or values.get("endpoint")
        or task_has_endpoint
    ):
        rules.append(("without an endpoint", "endpoint_timeout endpoint_retries endpoint_concurrency"))
    for when, unused in rules:
        if names := [name for name in changed if any(fnmatch(name, pattern) for pattern in unused.split())]:
            yield f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect {when}."
