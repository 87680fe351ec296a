"""Selects the fast or the padded path for a model, by comparing each with the model's own forward pass."""

from enum import Enum, auto
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from ..errors import TextEnvError
from .attention.interface import supports_block_attention
from .decoding.hybrid_decoder import HybridDecoder
from .decoding.padded_batch import has_separable_rows, resumes_in_chunks
from .decoding.padded_decoder import PASS_TOKENS, PaddedDecoder, RestartingDecoder
from .decoding.tree_decoder import TreeDecoder
from .forward import passes
from .forward.head import Head
from .forward.passes import Model
from .recurrence.mixers import recurrent_layers
from .versions import DummyLayer

# The rows differ in length, share a prefix, and have branches that are not adjacent in the tree.
_PROBE = [[5, 2, 4, 7, 3, 1, 6], [5, 2, 4, 6], [3, 1], [5, 2, 7, 7, 4]]
_MODEL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


class _Prefill(Enum):
    """How the padded path computes a later turn, from the fastest way to the slowest."""

    RESUME_IN_CHUNKS = auto()
    RESUME_BY_TOKEN = auto()
    RESTART_IN_CHUNKS = auto()
    RESTART_AT_ONCE = auto()


_prefills: WeakKeyDictionary[Model, _Prefill] = WeakKeyDictionary()


@torch.no_grad()
def why_padded(head: Head, fast_path: bool) -> str | None:
    """Return the reason why the model takes the padded path, or None if it takes the fast path."""
    model = head.model.eval()
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    reason = _fast_path_obstacle(head) if fast_path else "fast_path is off"
    if reason and isinstance(padded_decoder(model, budget=0), RestartingDecoder):
        return f"{reason}, and its cache cannot be kept from turn to turn"
    return reason


def tree_decoder(head: Head, budget: int) -> TreeDecoder:
    return (HybridDecoder if recurrent_layers(head.model) else TreeDecoder)(head, budget)


def padded_decoder(model: Model, budget: int) -> PaddedDecoder | RestartingDecoder:
    """Return the fastest padded decoder that is right for the model. Each model is probed only once."""
    if model not in _prefills:
        _prefills[model] = _fastest_prefill(model)
    return _padded_decoder(model, _prefills[model], budget, PASS_TOKENS)


def _padded_decoder(
    model: Model, prefill: _Prefill, budget: int, pass_tokens: int
) -> PaddedDecoder | RestartingDecoder:
    if prefill in (_Prefill.RESUME_IN_CHUNKS, _Prefill.RESUME_BY_TOKEN):
        return PaddedDecoder(model, budget, prefill is _Prefill.RESUME_IN_CHUNKS)
    return RestartingDecoder(model, pass_tokens if prefill is _Prefill.RESTART_IN_CHUNKS else None)


@torch.no_grad()
def _fastest_prefill(model: Model) -> _Prefill:
    def failure(prefill: _Prefill, tolerance: float) -> str | None:
        decoder = _padded_decoder(model, prefill, budget=64, pass_tokens=2 * len(_PROBE))
        return _probe_failure(model, decoder, tolerance)

    try:
        tokens = _probe(model)[0]
        separable, in_chunks = has_separable_rows(model, tokens), resumes_in_chunks(model, tokens)
    except torch.OutOfMemoryError:
        raise
    except _MODEL_ERRORS:
        separable = in_chunks = False
    for prefill, is_possible in (
        (_Prefill.RESUME_IN_CHUNKS, separable and in_chunks),
        (_Prefill.RESUME_BY_TOKEN, separable),
        (_Prefill.RESTART_IN_CHUNKS, in_chunks),
    ):
        if is_possible and not failure(prefill, tolerance=1e-2):
            return prefill
    # There is nothing else to fall back on, so only a large difference rejects the model.
    if reason := failure(_Prefill.RESTART_AT_ONCE, tolerance=5e-2):
        raise TextEnvError(f"Cannot sample from {model.config.model_type} models: a padded batch {reason}.")
    return _Prefill.RESTART_AT_ONCE


def _fast_path_obstacle(head: Head) -> str | None:
    model = head.model
    known = {layer.layer_idx for layer, _ in recurrent_layers(model)}
    if known and not supports_block_attention(model):
        return "it has recurrent layers, and does not use SDPA"
    for index, layer in enumerate(DynamicCache(config=model.config).layers):
        is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
        if not is_plain and index not in known:
            return "it has recurrent layers, or other layers with a cache, of a kind that is not supported"
        # One mask for all layers would override a sliding window, and the probe is too short to detect that.
        if type(layer) is DynamicSlidingWindowLayer and not supports_block_attention(model):
            return "it has sliding-window layers, and does not use SDPA"
    if not known and not model.is_backend_compatible():
        return "its attention layers may not honour a custom mask"
    if not head.is_known:
        return "it changes its logits after the LM head, by more than a scale and a soft cap"
    failure = _probe_failure(model, tree_decoder(head, budget=64), tolerance=2e-3)
    return failure and f"a prefix tree {failure}"


def _probe(model: Model) -> list[list[int]]:
    """Return the probe, with its ids spread over the vocabulary.

    The first few ids are control tokens, and a sequence of those magnifies rounding errors.
    """
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    return [[max(1, vocabulary_size // 16) * token % vocabulary_size for token in row] for row in _PROBE]


def _probe_failure(
    model: Model, decoder: TreeDecoder | PaddedDecoder | RestartingDecoder, tolerance: float
) -> str | None:
    """Return how `decoder` fails on the probe, as the end of a sentence, or None if its logits are right."""
    probe = _probe(model)
    try:
        if isinstance(decoder, PaddedDecoder):  # The rows resume an earlier turn, which had another order.
            decoder.start([row[: max(1, len(row) - 3)] for row in reversed(probe)], room=0)
        decoder.start([row[:-1] for row in probe], room=len(probe))
        logits, hidden = decoder.advance(range(len(probe)), [row[-1:] for row in probe])
        actual = decoder.head(hidden) if isinstance(decoder, TreeDecoder) else cast(Tensor, logits)
    except torch.OutOfMemoryError:
        raise
    except _MODEL_ERRORS as error:
        return f"raises {type(error).__name__}: {error}"
    ids, mask = passes.padded(probe, "right", model.device)
    expected = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    if not expected.isfinite().all():
        raise TextEnvError("The model's logits are not finite, so its weights are damaged.")
    if _close(actual, expected[range(len(probe)), mask.sum(-1) - 1], model, tolerance):
        return None
    return "does not give the logits of the model's own forward pass"


def _close(actual: Tensor, expected: Tensor, model: Model, tolerance: float) -> bool:
    # Quantised layers may compute in half precision whatever the type of the other weights.
    dtype = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
    tolerance = max(tolerance, 8 * torch.finfo(dtype).eps)
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
