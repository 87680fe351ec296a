"""Settings that follow from others: the defaults for credit by turn, and for a model from scratch."""

from collections.abc import Mapping
from typing import Any

from .groups import CUSTOM

BY_TURN = {"turn_gamma": 1.0, "mini_batch_turns": 64}
PPO_BY_TURN = {"turn_lam": 0.95, "critic_hidden_size": 256, "cliprange_value": 10.0, "ppo_epochs": 2}
# Without a constraint, a bonus for entropy makes the model forget how to write a call.
PPO_AMONG_CALLS = {"entropy_coef": 0.01}
# The critic's gradient also trains the model. At this weight, it would undo what a model already knows.
PPO_FROM_SCRATCH = {"vf_coef": 1.0}
FROM_SCRATCH = {"use_peft": False}
FROM_SCRATCH_BY_TURN = {
    "max_steps": 22,
    "batch_turns": 1536,
    "mini_batch_turns": 128,
    "learning_rate": 7e-4,
    "lr_scheduler_type": "linear",
    "rollout_batch_size": 256,
}
# Equal contexts are computed once, so steps are cheap. Each such state must also be learnt on its own.
WHERE_CONTEXTS_REPEAT = {"max_steps": 60, "ppo_epochs": 3, "learning_rate": 1e-3}
_REPLACED = {"batch_size": "batch_turns", "mini_batch_size": "mini_batch_turns"}


def replacing_turns(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return a layer in which a setting by episode or by token turns off its counterpart by turn."""
    replaced = [by_turn for name, by_turn in _REPLACED.items() if name in layer]
    if any(str(layer.get(name, 1)) not in ("1", "1.0") for name in ("gamma", "lam")):
        replaced += ["turn_gamma", "turn_lam"]
    return dict.fromkeys(replaced) | dict(layer)


def implied_defaults(
    values: Mapping[str, Any], scratch_notes: Mapping[str, Any] | None, only_decides: bool
) -> dict[str, Any]:
    """Return the defaults that suit `values`, which win over them."""
    algorithm = str(values.get("algorithm", "ppo"))
    is_by_turn = any(values.get(name) is not None for name in ("turn_gamma", "turn_lam"))
    defaults: dict[str, Any] = {} if scratch_notes is None else dict(FROM_SCRATCH)
    if is_by_turn and not algorithm.startswith(CUSTOM):
        is_new = scratch_notes is not None and only_decides
        layers: list[tuple[Any, Mapping[str, Any]]] = [
            (True, BY_TURN),
            (algorithm == "ppo", PPO_BY_TURN),
            (algorithm == "ppo" and only_decides, PPO_AMONG_CALLS),
            (algorithm == "ppo" and is_new, PPO_FROM_SCRATCH),
            (is_new, FROM_SCRATCH_BY_TURN),
            (is_new and (scratch_notes or {}).get("contexts_repeat"), WHERE_CONTEXTS_REPEAT),
        ]
        for applies, more in layers:
            defaults |= more if applies else {}
    return defaults
