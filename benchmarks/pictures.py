"""One GRPO step with pictures, by text-env and by trl's GRPOTrainer. Both see each picture as one tile.

Every picture is new, so the step gains nothing from the tower's results of earlier steps.
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor

from text_env import Task
from text_env.config.settings import TrainSettings
from text_env.models.machine import peak_memory
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer
from text_env_tools.sorting.task import parcels

from .ours import arbitrary
from .trl_grpo import Timed

_MODEL, _TILE, _QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, "Describe the picture."
_PROBLEMS, _GROUP, _TOKENS = 2, 8, 16
_SHARED: dict[str, Any] = {"num_generations": _GROUP, "max_steps": 1, "learning_rate": 1e-4}


def _rows() -> list[dict[str, Any]]:
    shown = dict.fromkeys(parcel for seed in range(8) for parcel in parcels(seed))
    return [
        {"prompt": [{"role": "user", "content": _QUESTION}], "image": parcel.picture()} for parcel in shown
    ]


def _reward(completions: list[Any], **_: Any) -> list[float]:
    return [arbitrary() for _ in completions]


def _described(rollout: float, update: float, tokens: float) -> str:
    return f"{rollout:.1f} + {update:.1f} s, {peak_memory() / 1e9:.1f} GB, {tokens:.1f} tokens in a reply"


def ours() -> str:
    layer = {
        "task": Task(data=_rows(), reward_funcs=_reward),
        "model_name_or_path": _MODEL,
        "algorithm": "grpo",
    }
    sizes = {
        "batch_size": _PROBLEMS * _GROUP,
        "mini_batch_size": _PROBLEMS * _GROUP,
        "max_new_tokens": _TOKENS,
    }
    trainer, settings = build_trainer(
        *resolve(TrainSettings, layer, sizes | {"bf16_gradients": False}, _SHARED)
    )
    assert settings.dialect.picture_size == _TILE
    line = trainer.step()[1]
    return "text-env: " + _described(line["time/rollout"], line["time/update"], line["tokens/model"])


def theirs() -> str:
    processor = AutoProcessor.from_pretrained(_MODEL)
    processor.image_processor.size["longest_edge"] = _TILE
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.GRPOConfig(  # type: ignore[attr-defined]
            scratch,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            beta=0,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=_PROBLEMS * _GROUP,
            max_completion_length=_TOKENS,
            save_strategy="no",
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
            **_SHARED,
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=r".*text_model.*_proj")
        data = Dataset.from_list(_rows())
        trainer = Timed(_MODEL, _reward, config, data, processing_class=processor, peft_config=lora)
        started = time.perf_counter()
        trainer.train()
        update = time.perf_counter() - started - trainer.rollout
    return "trl: " + _described(
        trainer.rollout, update, trainer.state.log_history[0]["completions/mean_length"]
    )


def main() -> None:
    for side in ours, theirs:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Each side has its own peak memory.
            print(pool.submit(side).result(), flush=True)


if __name__ == "__main__":
    main()
