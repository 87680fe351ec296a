"""One GRPO step with pictures, by text-env and by trl's GRPOTrainer. Both see each picture as one tile.

Every picture is new, so the step gains nothing from the tower's results of earlier steps.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor

from text_env import Task
from text_env.config.settings import TrainSettings
from text_env.models.machine import peak_memory
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer
from text_env_tools.sorting.task import parcels

from .trl_grpo import arbitrary_rewards, timed_steps

_MODEL, _TILE, _QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, "Describe the picture."
_PROBLEMS, _GROUP, _TOKENS = 2, 8, 16
_SHARED: dict[str, Any] = {"num_generations": _GROUP, "max_steps": 1, "learning_rate": 1e-4}


def _rows() -> list[dict[str, Any]]:
    shown = dict.fromkeys(parcel for seed in range(8) for parcel in parcels(seed))
    return [
        {"prompt": [{"role": "user", "content": _QUESTION}], "image": parcel.picture()} for parcel in shown
    ]


def _described(rollout: float, update: float, tokens: float) -> str:
    return f"{rollout:.1f} + {update:.1f} s, {peak_memory() / 1e9:.1f} GB, {tokens:.1f} tokens in a reply"


def ours() -> str:
    layer = {
        "task": Task(data=_rows(), reward_funcs=arbitrary_rewards),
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
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=r".*text_model.*_proj")
    data, options = Dataset.from_list(_rows()), _SHARED | {"max_completion_length": _TOKENS}
    rollout, update, logged = timed_steps(
        _MODEL, data, _PROBLEMS * _GROUP, options, processing_class=processor, peft_config=lora
    )
    return "trl: " + _described(rollout, update, logged["completions/mean_length"])


def main() -> None:
    for side in ours, theirs:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Each side has its own peak memory.
            print(pool.submit(side).result(), flush=True)


if __name__ == "__main__":
    main()
