"""A small untrained model whose tokenizer is fitted to one task, for training from scratch on a CPU."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ..config.settings import PlaySettings
from ..errors import TextEnvError
from ..models.loading.source import without_progress_bars
from ..rollout.players.scripted import ScriptedPlayer
from ..rollout.runner import Runner
from ..runs import atomic
from ..tasks.task import Task

_EPISODES_PER_POLICY = 32
_EOS_TOKEN = "<|end|>"
_HEAD_DIM = 32


def make_model(
    task: Task, settings: PlaySettings, folder: Path, width: int, layers: int, vocabulary: int
) -> int:
    """Save a Llama with random weights, and its tokenizer. Return the number of parameters."""
    if not task.policies:
        raise TextEnvError(
            "The tokenizer is fitted to scripted episodes, but this task has no policies. Add one."
        )
    if settings.dialect.name == "chat":
        raise TextEnvError("A new model has no chat template. Pass --dialect request_call or --dialect line.")
    if width % _HEAD_DIM:
        raise TextEnvError(f"--width must be a multiple of {_HEAD_DIM}.")
    tokenizer = fit_tokenizer(list(_texts(task, settings)), vocabulary)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_DIM,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(settings.seed)
    model = LlamaForCausalLM(config)
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    atomic.apply_umask(folder)
    return int(model.num_parameters())


def fit_tokenizer(texts: Iterable[str], vocabulary: int) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE that merges across words, so that each common phrase of a task is one token.

    Digits are never merged, because numbers vary between problems. Any other text can be encoded as bytes.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=[_EOS_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS_TOKEN)


def _texts(task: Task, settings: PlaySettings) -> Iterator[str]:
    problems = list(islice(task.problems("train", settings.seed), _EPISODES_PER_POLICY))
    for name in task.policies:
        runner = Runner.from_settings(task, settings, ScriptedPlayer.of_task(task, name))
        for episode in runner.play(task, problems, 0):
            yield from (segment.text for history in episode.histories for segment in history.segments)
