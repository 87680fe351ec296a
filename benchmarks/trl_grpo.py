"""The side of current trl's GRPOTrainer in `speed` and `pictures`."""

import json
import sys
import tempfile
import time
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import chat_template_utils

from .ours import arbitrary, calculate
from .workloads import GRANITE

_MICRO_BATCH = 1  # 2 is as fast and 4 slower, and both take more memory


class _Timed(trl.GRPOTrainer):  # type: ignore[misc,name-defined]
    rollout = 0.0

    def _generate_and_score_completions(self, *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate_and_score_completions(*arguments, **options)
        self.rollout += time.perf_counter() - started
        return result


def granite_tokenizer() -> Any:
    """trl cannot parse Granite's replies by itself. Its calls are Qwen's, between other role markers."""
    tokenizer, qwen = AutoTokenizer.from_pretrained(GRANITE), chat_template_utils.qwen3_template
    fields: Any = qwen["fields"]
    tokenizer.response_template = qwen | {
        "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
        "fields": fields | {"content": fields["content"] | {"close_pattern": r"<\|end_of_text\|>\s*"}},
    }
    return tokenizer


def arbitrary_rewards(completions: list[Any], **_: Any) -> list[float]:
    return [arbitrary() for _ in completions]


def timed_steps(
    model: str, data: Dataset, batch_size: int, options: dict[str, Any], **arguments: Any
) -> tuple[float, float, dict[str, float]]:
    """Return the seconds of a step's rollout and update, and trl's log.

    `options` are for trl's configuration, and `arguments` for its trainer.
    """
    steps = options["max_steps"]
    with tempfile.TemporaryDirectory() as scratch:
        # In float32, with no reference and nothing recomputed, as we are.
        config = trl.GRPOConfig(  # type: ignore[attr-defined]
            scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            beta=0,
            per_device_train_batch_size=_MICRO_BATCH,
            gradient_accumulation_steps=batch_size // _MICRO_BATCH,
            save_strategy="no",
            logging_steps=steps,
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = _Timed(model, arbitrary_rewards, config, data, **arguments)
        started = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - started
    return trainer.rollout / steps, (seconds - trainer.rollout) / steps, trainer.state.log_history[0]


def run(settings: dict[str, Any], prompt: str, questions: list[str], update: bool) -> list[dict[str, float]]:
    torch.set_num_threads(settings["num_threads"])
    chats = [[{"role": "system", "content": prompt}, {"role": "user", "content": text}] for text in questions]
    is_granite = settings["model_name_or_path"] == GRANITE
    # trl's limit covers all turns and tool results together. Only Granite goes past its first turn.
    max_completion_length = settings["max_new_tokens"] * (settings["max_turns"] + 1 if is_granite else 1)
    options = {
        "max_completion_length": max_completion_length,
        "max_tool_calling_iterations": settings["max_turns"] - 1,
        "shuffle_dataset": False,
        **{key: settings[key] for key in ("seed", "max_steps", "num_generations", "learning_rate")},
    }
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings["lora_r"],
        lora_alpha=settings["lora_alpha"],
        target_modules="all-linear",
    )
    rollout_seconds, update_seconds, logged = timed_steps(
        settings["model_name_or_path"],
        Dataset.from_dict({"prompt": chats}),
        settings["batch_size"],
        options,
        processing_class=granite_tokenizer() if is_granite else None,
        peft_config=lora,
        tools=[calculate],
    )
    times = {"rollout": rollout_seconds, "update": update_seconds}
    return [times | {"tokens": logged["completions/mean_length"], "calls": logged["tools/call_frequency"]}]


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
