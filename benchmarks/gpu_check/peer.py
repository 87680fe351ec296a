"""trl's GRPOTrainer, on the prompts of a run's episodes. Importing this module needs trl."""

import io
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

from text_env import Episode

from .plan import GROUP, LEARNING_RATE, STEPS, Check
from .results import Speed


class _Timed(trl.GRPOTrainer):  # type: ignore[misc,name-defined]
    """Notes when the last rollout began and ended."""

    def _generate_and_score_completions(self, *arguments: Any, **options: Any) -> Any:
        self.began = _now()
        result = super()._generate_and_score_completions(*arguments, **options)
        self.played, self.tokens = _now(), int(result["completion_mask"].sum())
        return result


def trl_speed(
    check: Check, model: Path, adapter: Path, episodes: Sequence[Episode], device: str, continuous: bool
) -> Speed:
    """Time the last step. As in text-env's run, there is no reference model, and nothing is recomputed."""
    work, lora = check.work, LoraConfig.from_pretrained(str(adapter))
    lora.inference_mode = False
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="w0")
    tokenizer.add_special_tokens({"eos_token": "<never>"})  # The model has no logit for it.
    prompts = [tokenizer.decode(episode.histories[0].segments[0].token_ids) for episode in episodes[::GROUP]]
    fitting = max(work.micro_batch_tokens // (work.prompt_length + work.turn_length), 1)
    micro_batch = 1 << (fitting.bit_length() - 1)
    AcceleratorState._reset_state(reset_partial_state=True)  # It refuses a second precision in a process.
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        config = trl.GRPOConfig(  # type: ignore[attr-defined]
            scratch,
            use_cpu=device == "cpu",
            model_init_kwargs={"dtype": check.dtype},
            bf16=True,
            gradient_checkpointing=False,
            beta=0,
            num_generations=GROUP,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.episodes // micro_batch,
            max_completion_length=work.turn_length,
            max_steps=STEPS,
            learning_rate=LEARNING_RATE,
            use_transformers_continuous_batching=continuous,
            # By default it takes half of the free memory, even of a CPU's.
            transformers_continuous_batching_config={"num_blocks": 64} if device == "cpu" else None,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"prompt": prompts})
        try:
            trainer = _Timed(str(model), _reward, config, data, processing_class=tokenizer, peft_config=lora)
            trainer.train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
        return Speed(trainer.tokens, trainer.played - trainer.began, _now() - trainer.played)


def _reward(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
