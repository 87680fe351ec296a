"""The frozen vision tower. It encodes each picture once, and keeps the result from step to step.

The model's own forward pass runs on the picture alone, and is stopped where its text decoder begins. What
the decoder would have received says all that we need, so no family needs code of its own. In tensor names,
T is the picture's tokens, D the model's width, L the layers and A the axes of a position.
"""

from collections import OrderedDict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from threading import Lock
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForMultimodalLM
from transformers.utils import logging

from ...errors import TextEnvError
from ...records.picture import Picture
from .processor import PictureProcessor

CACHE_BYTES = 2 * 10**9
_UNDERSTOOD = {"inputs_embeds", "position_ids", "cache_position", "attention_mask", "visual_pos_masks"}


@dataclass(frozen=True)
class Encoding:
    embeddings_LTD: Tensor
    """The first is the decoder's input. Qwen3-VL adds each later one to the output of a layer."""
    offsets_AT: Tensor | None
    """If positions have several axes, what each adds to the token's place in the sequence."""
    shift: int
    """What the picture adds to the positions of all later tokens."""
    ahead_T: Tensor | None
    """If attention goes in both directions, how many later tokens each one sees."""


class _ReachedDecoder(Exception):
    pass


class Tower:
    """Copies of a model share one, because training never changes their towers."""

    def __init__(self, processor: PictureProcessor) -> None:
        self.processor = processor
        self.has_axes = False
        """Whether a picture has had positions on several axes."""
        self._recent, self._bytes, self._lock = OrderedDict[str, Encoding](), 0, Lock()
        self._separate: Any = None

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        """A caller may pickle a model that was trained in place. The copy needs no tower."""
        return type(None), ()

    def encoding(self, model: Any, picture: Picture) -> Encoding:
        with self._lock:
            if picture.digest not in self._recent:
                self._recent[picture.digest] = new = self._encode(self._with_tower(model), picture)
                self._bytes += new.embeddings_LTD.nbytes
                self.has_axes |= new.offsets_AT is not None
            self._recent.move_to_end(picture.digest)
            while self._bytes > CACHE_BYTES and len(self._recent) > 1:
                self._bytes -= self._recent.popitem(last=False)[1].embeddings_LTD.nbytes
            return self._recent[picture.digest]

    def _encode(self, model: Any, picture: Picture) -> Encoding:
        inputs = self.processor.inputs(picture).to(model.device, model.dtype)
        given, is_picture = (
            _decoder_inputs(model, inputs),
            inputs["input_ids"][0].cpu() == self.processor.placeholder,
        )
        others = (
            {name for name, value in given.items() if isinstance(value, Tensor)} - _UNDERSTOOD - inputs.keys()
        )
        if others or given.get("inputs_embeds") is None:
            raise _unsupported(model, f"its decoder takes {min(others, default='no embeddings')}")
        layers = [given["inputs_embeds"][0].cpu()[is_picture], *(given.get("deepstack_visual_embeds") or ())]
        offsets_AT, shift, ahead_T = None, 0, _ahead(given.get("attention_mask"))
        if (positions := given.get("position_ids")) is not None and positions.ndim == 3:
            if not is_picture.all():
                raise _unsupported(model, "it has positions on several axes, and text inside a picture")
            offsets_AT = positions[-3:, 0].cpu() - torch.arange(len(is_picture))
            shift = int(positions[-3:].max()) + 1 - len(is_picture)
        if ahead_T is not None and not is_picture[(ahead_T + torch.arange(len(ahead_T)))[ahead_T > 0]].all():
            raise _unsupported(model, "it attends to later text")
        embeddings_LTD = torch.stack([layer.cpu() for layer in layers])
        return Encoding(embeddings_LTD, offsets_AT, shift, None if ahead_T is None else ahead_T[is_picture])

    def _with_tower(self, model: Any) -> Any:
        """Return the model. If it was loaded without its tower, return the tower with an empty decoder."""
        if hasattr(model.config, "vision_config"):
            return model
        if self._separate is None:
            name, revision, config = self.processor.origin
            config, verbosity = deepcopy(config), logging.get_verbosity()
            config.text_config.num_hidden_layers, config.text_config.layer_types = 0, []
            logging.set_verbosity_error()  # transformers would list the weights of every layer as unused.
            try:
                whole = AutoModelForMultimodalLM.from_pretrained(
                    name, revision=revision, config=config, dtype=model.dtype
                )
            finally:
                logging.set_verbosity(verbosity)
            whole.set_input_embeddings(model.get_input_embeddings())
            whole.set_output_embeddings(None)
            self._separate = whole.to(model.device).eval()
        return self._separate


def tower_of(model: Any) -> Tower | None:
    return getattr(model, "picture_tower", None)


def _decoder_inputs(model: Any, inputs: Any) -> dict[str, Any]:
    given: dict[str, Any] = {}

    def stop(_decoder: Any, _arguments: Any, options: dict[str, Any]) -> None:
        given.update(options)
        raise _ReachedDecoder

    hook = model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True)
    # The result must not depend on whether a rollout or an update asks first.
    with hook, torch.no_grad(), torch.autocast(model.device.type, enabled=False), suppress(_ReachedDecoder):
        model(**inputs, use_cache=False)
    return given


def _ahead(mask: Any) -> Tensor | None:
    """Return how many later tokens each token sees, or None if the mask is causal in every layer."""
    masks = [m for m in (mask.values() if isinstance(mask, dict) else [mask]) if getattr(m, "ndim", 0) == 4]
    counts = [(m if m.dtype == torch.bool else m == 0)[0, 0].triu(1).sum(-1).cpu() for m in masks]
    return max(counts, key=torch.sum) if any(count.any() for count in counts) else None


def _unsupported(model: Any, reason: str) -> TextEnvError:
    return TextEnvError(f"Pictures are not supported for {model.config.model_type} models, because {reason}.")
