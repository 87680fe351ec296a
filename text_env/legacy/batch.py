"""Converts the tensors that `PPOTrainer.step` receives into the contexts that the update trains on."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..errors import TextEnvError
from ..models.policy import Context, Policy
from ..tasks.simulation import finite
from .seq2seq import decoder_start


def checked_scores(scores: Sequence[Any], batch_size: int) -> Tensor:
    _check_count("scores", scores, batch_size)
    numbers = [finite(score, f"scores[{index}]") for index, score in enumerate(scores)]
    return torch.tensor(numbers, dtype=torch.float64)


def episode_contexts(
    policy: Policy,
    queries: Sequence[Tensor],
    responses: Sequence[Tensor],
    masks: Sequence[Tensor] | None,
    batch_size: int,
) -> list[list[Context]]:
    """Return the contexts of each episode. An episode whose mask is all zeros has none."""
    for name, column in ("queries", queries), ("responses", responses), ("response_masks", masks):
        if column is not None:
            _check_count(name, column, batch_size)
    episodes = []
    for index in range(batch_size):
        query, response = _row("queries", queries, index), _row("responses", responses, index)
        mask = [1] * len(response) if masks is None else _row("response_masks", masks, index)
        if len(mask) != len(response):
            raise TextEnvError(f"response_masks[{index}] has {len(mask)} entries for {len(response)} tokens.")
        if not query:
            raise TextEnvError(f"queries[{index}] is empty, so nothing predicts its response's first token.")
        contexts = _contexts(policy, query, response, mask)
        if policy.window and any(len(c.inputs) - c.encoded > policy.window for c in contexts):
            raise TextEnvError(
                f"Episode {index} is longer than the model's context window of {policy.window} tokens."
            )
        episodes.append(contexts)
    return episodes


def _contexts(policy: Policy, query: list[int], response: list[int], mask: list[int]) -> list[Context]:
    seq2seq = policy.model.config.is_encoder_decoder
    from_generate = seq2seq and response[:1] == [decoder_start(policy.model)] and all(mask[1:])
    if from_generate:
        response, mask = response[1:], mask[1:]
    tokens, actions = query + response, [i for i, chosen in enumerate(mask, len(query)) if chosen]
    if not seq2seq or from_generate:
        return [Context(tokens, actions, len(query) if seq2seq else 0)] if actions else []
    # In an environment, each turn was decoded separately, with all the earlier tokens in the encoder.
    runs = ([i for _, i in run] for _, run in groupby(enumerate(actions), lambda pair: pair[1] - pair[0]))
    return [Context(tokens, run, encoded=run[0]) for run in runs]


def _check_count(name: str, column: Sequence[Any], batch_size: int) -> None:
    if len(column) != batch_size:
        raise TextEnvError(
            f"`{name}` has {len(column)} entries, but the config's batch_size is {batch_size}."
        )


def _row(name: str, column: Sequence[Tensor], index: int) -> list[int]:
    row = torch.as_tensor(column[index])
    if row.ndim > 1:
        raise TextEnvError(f"{name}[{index}] must have one dimension, but has the shape {list(row.shape)}.")
    # `reshape` is needed because a script's `squeeze` turns a one-token response into a scalar.
    return row.long().reshape(-1).tolist()
