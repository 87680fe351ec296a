"""A random model, its tokenizer, and a task of several turns. Nothing is downloaded."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from text_env import Episode, Simulation, Task, Turn

from .plan import Shape, Work


def saved_model(shape: Shape, device: str, parent: Path) -> Path:
    """Return the model's folder. The first call for each shape builds the model on the device, and saves it.

    The model has no EOS token, so every turn has its full length, and the baseline does the same work.
    """
    if (folder := parent / f"model-{shape.name}").exists():
        return folder
    config = AutoConfig.for_model(
        shape.architecture,
        vocab_size=shape.vocabulary,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        head_dim=shape.head_size,
        tie_word_embeddings=shape.is_tied,
        # At any width, the logits then have a standard deviation of 1, so the same limits suit every size.
        initializer_range=shape.width**-0.5,
        bos_token_id=None,
        eos_token_id=None,
        **shape.options,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(shape.vocabulary)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # A half-written folder must not pass for a model. Renaming avoids that without waiting for the disk.
    partial = parent / "partial"
    model.save_pretrained(partial, max_shard_size="4GB")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(partial)
    return partial.rename(folder)


def task_of(shape: Shape, work: Work) -> Task:
    """Return a task with a shared prompt, problems of different lengths, and a reply to every turn."""

    def words(draw: random.Random, count: int) -> str:
        return "".join(f" w{draw.randrange(shape.vocabulary)}" for _ in range(count)) + " "

    class Exchange(Simulation):
        def start(self, seed: int) -> str:
            self._draw = random.Random(seed)
            return words(self._draw, self._draw.randint(work.reply_length, 2 * work.reply_length))

        def after_turn(self, turn: Turn) -> str:
            return words(self._draw, work.reply_length)

        def finish(self, episode: Episode) -> float:
            """Return the mean token id, from 0 to 1. It varies within each group, so no update is skipped."""
            ids = [token for segment in episode.model_segments for token in segment.token_ids]
            return sum(ids) / len(ids) / shape.vocabulary

    return Task(simulation=Exchange, prompt=words(random.Random(-1), work.prompt_length))
