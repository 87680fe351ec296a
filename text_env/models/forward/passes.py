"""Forward passes that are split at the LM head, so that logits are computed only where they are needed.

A hook on the head's input makes the split. It needs no knowledge of the layers before or after the head.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..attention.interface import Attention, block_attention
from ..attention.prefix_tree import PrefixTree
from ..attention.selection import TreeAttention, attention_for
from ..patching import replaced_forwards
from ..pictures.in_tree import tree_inputs
from ..recurrence.mixers import recurrent_layers, with_recurrence
from ..recurrence.tree_pass import Recurrence, States, TreeRecurrence
from ..versions import cache_keyword

Model = Any
"""A transformers model with an LM head, or a peft model around one."""
_ContextFactory = Callable[[], AbstractContextManager[None]]


def hidden_states(model: Model, recompute_context: _ContextFactory = nullcontext, **inputs: Any) -> Tensor:
    """Return the LM head's input, with the shape `[batch, tokens, width]`.

    With gradient checkpointing, the backward pass recomputes each layer inside `recompute_context()`.
    """
    with _checkpointed(model, recompute_context):
        return _forward(model, lambda hidden: hidden[:, :0], inputs)[1]


def last_logits(model: Model, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Return the model's logits and hidden states at the last token of each row."""
    logits, hidden = _forward(model, lambda hidden: hidden[:, -1:], inputs)
    return logits[:, -1], hidden[:, -1]


def model_logits(model: Model, hidden_TD: Tensor) -> Tensor:
    """Apply the LM head and whatever the model does after it. This costs a forward pass over one token."""
    token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    inputs = {"input_ids": token, "attention_mask": torch.ones_like(token), "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token
    return _forward(model, lambda _: hidden_TD[None], inputs)[0][0]


def tree_states(
    model: Model,
    tree: PrefixTree,
    start: int,
    stop: int,
    cache: Any = None,
    tree_attention: Attention | None = None,
    states: States | None = None,
) -> Tensor:
    """Return the hidden states of the tree's nodes `start` to `stop`.

    The keys and values of the earlier nodes are in `cache`, or else `tree_attention` supplies them. Their
    recurrent states are in `states`.
    """
    with tree_inputs(model, tree, start, stop) as (ids, positions):
        if recurrent_layers(model):
            recurrence = TreeRecurrence(tree.parents, start, stop, model.device, states)
            attention = tree_attention or TreeAttention(tree, start, stop, model)
            return attended_states(model, ids, positions, cache, attention, recurrence)
        chosen = tree_attention or attention_for(model, tree, start, stop)
        if isinstance(chosen, Tensor):
            return hidden_states(model, **_inputs(ids, positions, cache), attention_mask=chosen)[0]
        return attended_states(model, ids, positions, cache, chosen)


def attended_states(
    model: Model,
    ids_1T: Tensor,
    positions_1T: Tensor,
    cache: Any,
    tree_attention: Attention,
    recurrence: Recurrence | None = None,
) -> Tensor:
    """Return the hidden state of each token, with our attention and recurrence in place of the model's."""

    @contextmanager
    def replaced() -> Iterator[None]:
        with block_attention(model), with_recurrence(model, recurrence):
            yield

    inputs = _inputs(ids_1T, positions_1T, cache)
    with replaced():
        return hidden_states(model, replaced, **inputs, tree_attention=tree_attention)[0]


def _inputs(ids: Tensor, positions: Tensor, cache: Any) -> dict[str, Any]:
    """If the pass has a picture, `ids` are embeddings."""
    name = "inputs_embeds" if ids.is_floating_point() else "input_ids"
    return {name: ids, "position_ids": positions, "cache": cache, "use_cache": cache is not None}


def padded(sequences: list[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return padded token ids and their attention mask. The padding is masked, so its id does not matter."""
    ids, masks = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
        for rows in (
            [torch.tensor(sequence) for sequence in sequences],
            [torch.ones(len(sequence), dtype=torch.long) for sequence in sequences],
        )
    )
    return ids, masks


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """Return log-probabilities in at least float32. Sampling and the update both use this function."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _checkpointed(model: Model, recompute_context: _ContextFactory) -> AbstractContextManager[None]:
    """Apply gradient checkpointing in eval mode.

    transformers applies it only in training mode, which would also turn dropout on.
    """
    modules = model.modules() if torch.is_grad_enabled() else ()
    layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing]
    recomputed = partial(
        checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), recompute_context())
    )
    return replaced_forwards({layer: partial(recomputed, layer.forward) for layer in layers})


def _forward(
    model: Model, replace_hidden: Callable[[Tensor], Tensor], inputs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Run the model with `replace_hidden(hidden)` as the LM head's input. Return the logits and `hidden`."""
    captured: list[Tensor] = []

    def hook(_head: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
        captured.append(arguments[0])
        return (replace_hidden(arguments[0]),)

    inputs = {cache_keyword(model) if name == "cache" else name: value for name, value in inputs.items()}
    with model.get_output_embeddings().register_forward_pre_hook(hook):
        logits = model(**inputs).logits
    return logits, captured[0]
