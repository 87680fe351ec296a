"""How earlier releases stored their runs. What is read is upgraded to the form that this release writes.

An earlier version of a prompt or of the rule for splits stays beside the present one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.groups import is_cispo
from ..config.yaml_file import read_yaml
from ..errors import TextEnvError

FORMAT_VERSION = 1
WORDING_VERSION = 2
"""The version of the instructions that text-env adds to prompts. Raise it with any change to them."""
RULES_VERSION = 2
_EARLIER_DEFAULTS = {
    "kl_on_equal_groups": False,
    "constrain": "off",
    "bf16_gradients": False,
    "torch_compile": False,
    "critic_hidden_size": 0,
    "episodes_per_problem": 1,
    **dict.fromkeys(("history", "turn_gamma", "turn_lam", "batch_turns", "mini_batch_turns")),
}


@dataclass(frozen=True)
class Rules:
    """How rows and rewards are read. A run keeps the rules that it began with, so that its scores compare."""

    rows_choose_system_text_and_tools: bool = True
    adds_totals_to_parts: bool = False
    """Whether a total in a dict of rewards, such as `score`, counts as one more part."""
    parses_answers_for_reward_funcs: bool = True
    evaluates_with_programs_sampling: bool = True
    imitates_only_successes: bool = True
    charged_failures: bool = True
    """Whether the run's stored episodes had a charge for failing. New ones always do."""


_FIRST_RULES = Rules(
    rows_choose_system_text_and_tools=False,
    adds_totals_to_parts=True,
    parses_answers_for_reward_funcs=False,
    evaluates_with_programs_sampling=False,
    imitates_only_successes=False,
    charged_failures=False,
)


def rules_of(version: int) -> Rules:
    return _FIRST_RULES if version == 1 else Rules()


def check_format(config: Mapping[str, Any], run: str | Path) -> None:
    if (found := config.get("format_version")) != FORMAT_VERSION:
        raise TextEnvError(f"{run} has format version {found}; this text-env reads {FORMAT_VERSION}.")


def read_config(file: Path) -> dict[str, Any]:
    """Read a run's config.yaml, or the copy of it in a saved model."""
    if not (config := read_yaml(file)).keys() & {"format_version", "wording"}:
        return config  # No release has written it.
    config = with_earlier_defaults(config) if "algorithm" in config else config
    # `auto` was once stored as it was typed. It meant float32 if all weights were trained.
    if config.get("dtype") == "auto" and config.get("use_peft") is False:
        config["dtype"] = "float32"
    if is_cispo(config) and config.get("epsilon_high") is None:  # `cliprange` was then the largest ratio.
        config["epsilon_high"] = config.get("cliprange")
    if isinstance(wording := config.get("wording"), Mapping):
        config["wording"] = _with_version(wording)
    return config | {key: config.get(key, 1) for key in ("split_version", "rules_version")}


def with_earlier_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that did not exist when a run was stored, with the values that describe it."""
    return {**config, **{key: value for key, value in _EARLIER_DEFAULTS.items() if key not in config}}


def wording_version(wording: Mapping[str, Any] | None) -> int:
    """Return the version of a run's stored `wording`. The first was stored without a number."""
    version = wording.get("version", 1) if isinstance(wording, Mapping) else 1
    if version not in range(1, WORDING_VERSION + 1):
        raise TextEnvError(
            f"The run's prompts have version {version!r}, which this text-env does not know. Upgrade it."
        )
    return int(version)


def working_directory(config: Mapping[str, Any], run: Path) -> Path:
    """Return where a run was started. If that is not stored, it may follow from `output_dir` as typed."""
    if (home := config.get("working_directory")) is not None:
        return Path(home)
    typed, actual = Path(config.get("output_dir") or "/").parts, run.resolve().parts
    return Path(*actual[: -len(typed)]) if typed and actual[-len(typed) :] == typed else Path.cwd()


def upgraded_algorithm_state(state: Any, config: Mapping[str, Any]) -> Any:
    """PPO once stored only the list of its stages."""
    return {"stages": state} if config.get("algorithm") == "ppo" and isinstance(state, list) else state


def _with_version(wording: Mapping[str, Any]) -> dict[str, Any]:
    members = {name: _with_version(member) for name, member in (wording.get("tasks") or {}).items()}
    return {"version": 1, **wording} | ({"tasks": members} if members else {})
