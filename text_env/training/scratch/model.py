"""Builds and saves the model of `text-env scratch`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from ...config.settings import PlaySettings
from ...errors import TextEnvError
from ...evaluation.checks.trial import probe
from ...models.loading.source import without_progress_bars
from ...records.episode import Episode
from ...rollout.players.scripted import ScriptedPlayer, task_script
from ...rollout.runner import Runner
from ...runs import atomic
from ...runs.trained import SCRATCH_KEY
from ...tasks.task import Task
from .vocabulary import fit_tokenizer, fit_tokenizer_with_numbers

_EPISODES_PER_POLICY = 32
_TURNS_FOR_NUMBERS, _MAX_ROUNDS = 6000, 16
_HEAD_DIM = 32
# An observation is a few tokens that differ by their place. More heads, a faster rotation and larger weights
# let attention tell those places apart from the first step on.
_FOR_DECISIONS = {"initializer_range": 0.1, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
_NUMBER_TOKEN = re.compile(r"(\D*?)(-?\d+(\.\d*)?)")
# Adam moves every weight equally fast, so a large embedding keeps its direction, and a small one does not.
_LASTING, _FLEETING = 10.0, 0.2


def make_model(
    task: Task, settings: PlaySettings, folder: Path, width: int, layers: int, vocabulary: int
) -> int:
    """Save a Llama with random weights, and its tokenizer. Return the number of parameters."""
    decides = task.only_decides
    if not (task.policies or decides):
        raise TextEnvError(
            "The tokenizer is fitted to scripted episodes, but this task has no policies. Add one."
        )
    if settings.dialect.name == "chat":
        raise TextEnvError("A new model has no chat template. Pass --dialect request_call or --dialect line.")
    if width % _HEAD_DIM:
        raise TextEnvError(f"--width must be a multiple of {_HEAD_DIM}.")
    episodes = _episodes(task, settings, _TURNS_FOR_NUMBERS if decides else 0)
    histories = [history for episode in episodes for history in episode.histories]
    texts = [segment.text for history in histories for segment in history.segments]
    tokenizer = (fit_tokenizer_with_numbers if decides else fit_tokenizer)(texts, vocabulary)
    contexts_repeat = 2 * len({history.text for history in histories}) < len(histories)
    options: dict[str, Any] = (_FOR_DECISIONS if decides else {}) | {
        SCRATCH_KEY: {"contexts_repeat": contexts_repeat}
    }
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=(2 if decides else 1) * width // _HEAD_DIM,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **options,
    )
    torch.manual_seed(settings.seed)
    model = LlamaForCausalLM(config)
    if decides:
        with torch.no_grad():
            model.lm_head.weight.mul_(0.1)  # The first policy is then nearly uniform.
            _embed_numbers(model.model.embed_tokens.weight, tokenizer.get_vocab())
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    atomic.apply_umask(folder)
    return int(model.num_parameters())


def _embed_numbers(embeddings_VD: Tensor, tokens: dict[str, int]) -> None:
    """Give close fractions close embeddings, so that what is learnt of one holds for its neighbours.

    A whole number may name a state or a thing, so most of its embedding stays its own. The tokens for a
    number's later digits start nearly alike, because those digits are usually noise.
    """
    scales_S, std = 3.0 ** torch.arange(-5, 6), embeddings_VD.std()
    directions_SD = std / 2 * torch.randn(len(scales_S), embeddings_VD.shape[1])
    by_text: dict[str, Tensor] = {}
    for token, index in sorted(tokens.items()):
        if match := _NUMBER_TOKEN.fullmatch(token):
            text, number, fraction = match.groups()
            own_D = embeddings_VD[index]
            shared_D = by_text.setdefault(text, std / 2 * torch.randn_like(own_D))
            size_D = (float(number) / scales_S).tanh() @ directions_SD * bool(text)
            if text and not fraction:
                embeddings_VD[index] = _FLEETING * (shared_D + 0.3 * size_D + own_D)
            else:
                embeddings_VD[index] = _LASTING * (shared_D + size_D + 0.1 * own_D)


def _episodes(task: Task, settings: PlaySettings, least_turns: int) -> Iterator[Episode]:
    scripts = [task_script(task, name) for name in task.policies] or [probe]
    runners = [Runner.from_settings(task, settings, ScriptedPlayer(script)) for script in scripts]
    remaining, turns = task.problems("train", settings.seed), 0
    for _ in range(_MAX_ROUNDS):
        problems = list(islice(remaining, _EPISODES_PER_POLICY))
        for episode in (episode for runner in runners for episode in runner.play(task, problems, 0)):
            turns += len(episode.turns)
            yield episode
        if turns >= least_turns:
            return
