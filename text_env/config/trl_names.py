"""What to use in place of the arguments of TRL's GRPOTrainer and GRPOConfig that text-env does not have."""

from collections.abc import Iterable

from ..errors import TextEnvError, unknown

_BATCH = "Use batch_size for the episodes in a step, and mini_batch_size for those in an optimiser step."
_ADVICE = {
    "args": "Pass each setting as a keyword argument.",
    "beta": "Use kl_coef. It weights the KL of a whole episode, and not the mean per token.",
    "bf16": "Use dtype bfloat16.",
    "environment_factory": "Use Task(simulation=..., data=...).",
    "epsilon": "Use cliprange.",
    "eval_dataset": "A task holds out part of its data by itself.",
    "eval_strategy": "Use eval_steps.",
    "generation_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "logging_steps": "Every step is logged.",
    "max_completion_length": "Use max_new_tokens, which is the limit of each turn.",
    "max_tool_calling_iterations": "Use max_turns, with one more turn for the answer.",
    "num_iterations": "Use ppo_epochs.",
    "num_train_epochs": "Use max_steps.",
    "per_device_train_batch_size": _BATCH,
    "processing_class": "Pass it to train as tokenizer=.",
    "reward_funcs": "Pass them to Task.",
    "reward_weights": "Pass them to Task.",
    "steps_per_generation": _BATCH,
    "teacher_model_name_or_path": "Use teacher_model.",
    "train_dataset": "Pass it to Task as data=.",
    "use_cpu": "Use device cpu.",
    "vllm_importance_sampling_cap": "Use vllm_importance_sampling_clip_max.",
    "vllm_mode": "vLLM always runs as a server. Pass use_vllm and vllm_server_base_url.",
    "vllm_server_host": "Use vllm_server_base_url.",
    "vllm_server_port": "Use vllm_server_base_url.",
    "warmup_ratio": "Use warmup_steps with a value below 1.",
}


def unknown_setting(kind: str, name: str, known: Iterable[str]) -> TextEnvError:
    if advice := _ADVICE.get(name.removeprefix("--")):
        return TextEnvError(f"Unknown {kind} '{name}'. {advice}")
    return unknown(kind, name, known)
