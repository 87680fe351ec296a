"""One GRPO step of a hybrid model after a long prompt, on the fast path and on the padded path.

The model has random weights and the layers of Qwen3.5-0.8B, but only 4 of its 24, and a smaller vocabulary.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from text_env import Episode, Task
from text_env.config.settings import TrainSettings
from text_env.models.machine import peak_memory
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer

from .scaling import Talk, word_tokenizer

_VOCABULARY, _PROMPT_TOKENS, _REPLY_TOKENS = 32_000, 1000, 16
_SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "tie_word_embeddings": True}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
_STEP = {
    "algorithm": "grpo",
    "batch_size": 16,
    "max_turns": 3,
    "max_new_tokens": 24,
    "dialect": "request_call",
}


class VariedTalk(Talk):
    def finish(self, episode: Episode) -> float:
        """Scores differ within a group, so that the update skips none."""
        return sum(episode.histories[0].token_ids) % 7


def measure(folder: str, fast_path: bool) -> str:
    prompt = " ".join(f"w{number}" for number in range(_PROMPT_TOKENS)) + " "
    task = Task(simulation=lambda: VariedTalk(_REPLY_TOKENS), prompt=prompt)
    layer = {"task": task, "model_name_or_path": folder, "fast_path": fast_path}
    trainer, _ = build_trainer(*resolve(TrainSettings, layer, _STEP))
    line = trainer.step()[1]
    path, times = "fast" if trainer.policy.fast else "padded", (line["time/rollout"], line["time/update"])
    memory, gap = peak_memory() / 1e9, line["replay_gap"]
    return f"{path}: {times[0]:.1f} + {times[1]:.1f} s, {memory:.1f} GB, replay_gap {gap:.0e}"


def main() -> None:
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=_VOCABULARY, eos_token_id=None, **_SHAPE, **_HEADS
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        word_tokenizer(_VOCABULARY).save_pretrained(folder)
        for fast_path in True, False:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Each path has its own peak memory.
                print(pool.submit(measure, folder, fast_path).result(), flush=True)


if __name__ == "__main__":
    main()
