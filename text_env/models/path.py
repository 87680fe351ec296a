"""Whether a model can take the fast path."""

import torch
from transformers import DynamicCache, DynamicLayer

from . import passes
from .decoders import TreeDecoder
from .passes import Model

# Ragged, with a shared prefix, and branches that lie apart in the tree. Small ids fit any vocabulary.
_PROBE = [[5, 9, 4, 7, 3, 8, 6], [5, 9, 4, 6], [3, 8], [5, 9, 7, 7, 4]]


def obstacle(model: Model) -> str | None:
    """Why the model must take the padded path; None if it need not."""
    model.eval()
    for layer in DynamicCache(config=model.config).layers:
        # A short probe cannot show a window, which a tree's mask would override.
        if getattr(layer, "is_sliding", False):
            return "it has sliding-window layers"
        if type(layer) is not DynamicLayer:
            return "it has recurrent layers, or others that keep more than keys and values"
    if not model.is_backend_compatible():
        return "its attention layers may not honour a custom mask"
    try:
        with torch.no_grad():
            return _mismatch(model)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return f"it does not take a tree of tokens ({type(error).__name__}: {error})"


def _mismatch(model: Model) -> str | None:
    decoder = TreeDecoder(model, budget=64)
    decoder.start([row[:-1] for row in _PROBE], room=len(_PROBE))
    fast, hidden = decoder.advance(range(len(_PROBE)), [row[-1] for row in _PROBE])
    # Magnified, as a soft cap barely touches small logits, and training makes them large.
    if not _close(passes.head_logits(model, 100 * hidden), passes.own_logits(model, 100 * hidden), model):
        return "it caps or scales its logits after the LM head"
    ids, mask = passes.padded(_PROBE, "right", model.device)
    own = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    if not _close(fast, own[range(len(_PROBE)), mask.sum(-1) - 1], model):
        return "a tree of tokens does not give the logits of its own forward pass"
    return None


def _close(ours: torch.Tensor, theirs: torch.Tensor, model: Model) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps)
    return bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())
