"""A model's forward pass, cut at its LM head so that logits are made only where they are needed.

The cut is a hook on the head's input. It needs no knowledge of the layers on either side of it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from . import attention
from .prefix_tree import PrefixTree

Model = Any
"""A transformers model with an LM head, or a peft model around one."""
_Setting = Callable[[], AbstractContextManager[None]]


def hidden_states(model: Model, again: _Setting = nullcontext, **inputs: Any) -> Tensor:
    """What the LM head would be given, `[batch, tokens, width]`. A layer is recomputed within `again`."""
    with _checkpointed(model, again):
        return _forward(model, lambda hidden: hidden[:, :0], inputs)[1]


def last_logits(model: Model, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The model's own logits, and its hidden states, at the last token of each row."""
    logits, hidden = _forward(model, lambda hidden: hidden[:, -1:], inputs)
    return logits[:, -1], hidden[:, -1]


def head_logits(model: Model, hidden_TD: Tensor) -> Tensor:
    """The LM head alone. Wrong for a model that goes on to cap or scale its logits."""
    logits: Tensor = model.get_output_embeddings()(hidden_TD)
    return logits


def own_logits(model: Model, hidden_TD: Tensor) -> Tensor:
    """The LM head and whatever the model does after it, at the price of a pass over one token."""
    token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    inputs = {"input_ids": token, "attention_mask": torch.ones_like(token), "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token
    return _forward(model, lambda _: hidden_TD[None], inputs)[0][0]


def tree_states(model: Model, tree: PrefixTree, start: int, stop: int, cache: Any = None) -> Tensor:
    """Hidden states of a tree's nodes `start` to `stop`, where `cache` holds the earlier ones."""
    inputs = {
        "input_ids": torch.tensor([tree.tokens[start:stop]], device=model.device),
        "position_ids": torch.tensor([tree.positions[start:stop]], device=model.device),
        "cache": cache,
        "use_cache": cache is not None,
    }
    if start == 0 and tree.positions[stop - 1] == stop - 1:
        # One unbranched sequence, which may be long: spare it a mask of its length squared.
        return hidden_states(model, **inputs, attention_mask=torch.ones_like(inputs["input_ids"]))[0]
    if not attention.takes_blocks(model):
        mask = attention.additive(tree.visibility(start, stop), model)
        return hidden_states(model, **inputs, attention_mask=mask)[0]
    within, plan = partial(attention.by_blocks, model), attention.TreeAttention(tree, start, stop, model)
    with within():
        return hidden_states(model, within, **inputs, tree_attention=plan)[0]


def padded(sequences: list[list[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and attention mask. The mask hides the padding, so any id will do for it."""
    ids, masks = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
        for rows in (
            [torch.tensor(sequence) for sequence in sequences],
            [torch.ones(len(sequence), dtype=torch.long) for sequence in sequences],
        )
    )
    return ids, masks


def log_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """The one definition that the sampler and the update share, in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


@contextmanager
def _checkpointed(model: Model, again: _Setting) -> Iterator[None]:
    """Honour gradient checkpointing, which transformers does only in training mode, where dropout is on."""
    modules = model.modules() if torch.is_grad_enabled() else ()
    layers = [m for m in modules if isinstance(m, GradientCheckpointingLayer) and m.gradient_checkpointing]
    own = [vars(layer).get("forward") for layer in layers]  # accelerate's hooks put one there
    for layer in layers:
        vars(layer)["forward"] = partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=lambda: (nullcontext(), again())
        )
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


def _forward(model: Model, swap: Callable[[Tensor], Tensor], inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Run the model with `swap(hidden)` as its head's input. Returns the logits and `hidden`."""
    seen: list[Tensor] = []

    def hook(_head: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
        seen.append(arguments[0])
        return (swap(arguments[0]),)

    with model.get_output_embeddings().register_forward_pre_hook(hook):
        logits = model(**inputs).logits
    return logits, seen[0]
