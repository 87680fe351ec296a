"""Which path a model takes, found by holding each against the model's own forward pass."""

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from ..errors import TextEnvError
from . import passes
from .decoders import PaddedDecoder, TreeDecoder
from .passes import Model

# Ragged, with a shared prefix, and branches that lie apart in the tree.
_PROBE = [[5, 2, 4, 7, 3, 1, 6], [5, 2, 4, 6], [3, 1], [5, 2, 7, 7, 4]]


@torch.no_grad()
def why_padded(model: Model, fast_path: bool) -> str | None:
    """Why the model takes the padded path; None if it takes the fast one."""
    model.eval()
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    reason = _obstacle(model) if fast_path else "fast_path is off"
    # There is no third path to fall back on, so only a gross difference counts here.
    if reason and (fault := _fault(model, PaddedDecoder(model), tolerance=5e-2)):
        raise TextEnvError(f"Cannot sample from {model.config.model_type} models: a padded batch {fault}.")
    return reason


def _obstacle(model: Model) -> str | None:
    for layer in DynamicCache(config=model.config).layers:
        # A short probe cannot show a window, which a tree's mask would override.
        if getattr(layer, "is_sliding", False):
            return "it has sliding-window layers"
        if type(layer) is not DynamicLayer:
            return "it has recurrent layers, or others that keep more than keys and values"
    if not model.is_backend_compatible():
        return "its attention layers may not honour a custom mask"
    ids = torch.tensor(_probe(model)[:1], device=model.device)
    # Magnified, as a soft cap barely touches small logits, and training makes them large.
    hidden = 100 * passes.hidden_states(model, input_ids=ids, use_cache=False)[0]
    if not _close(passes.head_logits(model, hidden), passes.own_logits(model, hidden), model, 1e-4):
        return "it caps or scales its logits after the LM head"
    fault = _fault(model, TreeDecoder(model, budget=64), tolerance=2e-3)
    return fault and f"a tree of tokens {fault}"


def _probe(model: Model) -> list[list[int]]:
    """Ordinary tokens: the first few ids are control tokens, and a string of those magnifies rounding."""
    size = model.get_input_embeddings().weight.shape[0]
    return [[max(1, size // 16) * token % size for token in row] for row in _PROBE]


def _fault(model: Model, decoder: TreeDecoder | PaddedDecoder, tolerance: float) -> str | None:
    probe = _probe(model)
    try:
        decoder.start([row[:-1] for row in probe], room=len(probe))
        ours, _ = decoder.advance(range(len(probe)), [row[-1:] for row in probe])
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        return f"raises {type(error).__name__}: {error}"
    ids, mask = passes.padded(probe, "right", model.device)
    own = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    if not own.isfinite().all():
        raise TextEnvError("The model's logits are not finite, so its weights are damaged.")
    if _close(ours, own[range(len(probe)), mask.sum(-1) - 1], model, tolerance):
        return None
    return "does not give the logits of the model's own forward pass"


def _close(ours: Tensor, theirs: Tensor, model: Model, tolerance: float) -> bool:
    # Quantised layers may compute in half precision whatever the type of the other weights.
    dtype = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
    tolerance = max(tolerance, 8 * torch.finfo(dtype).eps)
    return bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())
