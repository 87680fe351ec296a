"""Builds and saves the model of `text-env scratch`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ...config.settings import PlaySettings
from ...errors import TextEnvError
from ...evaluation.checks.trial import probe
from ...models.loading.source import without_progress_bars
from ...records.episode import Episode
from ...rollout.characters.cast import StandIns
from ...rollout.players.scripted import ScriptedPlayer, task_script
from ...rollout.runner import Runner
from ...runs import atomic
from ...runs.trained import SCRATCH_KEY
from ...tasks.task import Task
from .numbers import embed_observed_numbers, embed_quantities
from .vocabulary import fit_tokenizer, fit_tokenizer_with_numbers, fit_tokenizer_with_quantities

_EPISODES_PER_POLICY = 32
_TURNS_FOR_NUMBERS, _MAX_ROUNDS = 6000, 16
_HEAD_DIM = 32
# An observation is a few tokens that differ by their place. More heads, a faster rotation and larger weights
# let attention tell those places apart from the first step on.
_FOR_DECISIONS = {"initializer_range": 0.1, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
_FOR_QUANTITIES = {
    "initializer_range": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}


def make_model(
    task: Task,
    settings: PlaySettings,
    folder: Path,
    width: int,
    layers: int,
    vocabulary: int,
    quantities: int = 0,
) -> int:
    """Save a Llama with random weights, and its tokenizer. Return the number of parameters.

    Each whole number below `quantities` gets a token of its own.
    """
    decides = task.only_decides and not quantities
    if not (task.policies or task.only_decides):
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
    if quantities:
        tokenizer, shape = fit_tokenizer_with_quantities(texts, vocabulary, quantities), _FOR_QUANTITIES
    elif decides:
        tokenizer, shape = fit_tokenizer_with_numbers(texts, vocabulary), _FOR_DECISIONS
    else:
        tokenizer, shape = fit_tokenizer(texts, vocabulary), {}
    contexts_repeat = 2 * len({history.text for history in histories}) < len(histories)
    options: dict[str, Any] = shape | {SCRATCH_KEY: {"contexts_repeat": contexts_repeat}}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=(2 if shape else 1) * width // _HEAD_DIM,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **options,
    )
    torch.manual_seed(settings.seed)
    model = LlamaForCausalLM(config)
    if quantities:
        embed_quantities(model, tokenizer.get_vocab())
    elif decides:
        model.lm_head.weight.data.mul_(0.1)  # The first policy is then nearly uniform.
        embed_observed_numbers(model.model.embed_tokens.weight, tokenizer.get_vocab())
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    atomic.apply_umask(folder)
    return int(model.num_parameters())


def _episodes(task: Task, settings: PlaySettings, least_turns: int) -> Iterator[Episode]:
    scripts = [task_script(task, name) for name in task.policies] or [probe]
    runners = [
        Runner.from_settings(task, settings, ScriptedPlayer(script), cast=StandIns()) for script in scripts
    ]
    remaining, turns = task.problems("train", settings.seed), 0
    for _ in range(_MAX_ROUNDS):
        problems = list(islice(remaining, _EPISODES_PER_POLICY))
        for episode in (episode for runner in runners for episode in runner.play(task, problems, 0)):
            turns += len(episode.turns)
            yield episode
        if turns >= least_turns:
            return
