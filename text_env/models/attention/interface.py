"""Replaces a model's attention with ours for one forward pass, through transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from ..versions import DummyLayer

_IMPLEMENTATION_NAME = "text_env_tree"
_HAS_SINKS = WeakKeyDictionary[Any, bool]()
_WINDOWS = WeakKeyDictionary[Any, dict[int, int | None]]()


class Layer(NamedTuple):
    """An attention layer, and what it asks for."""

    module: Any
    scale: float | None
    window: int | None
    """With a sliding window, a token sees itself and `window - 1` earlier ones."""
    cap: float | None
    """The soft cap on the scores."""
    sinks_H: Tensor | None = None
    """For each head, the score of an attention sink: a key that every token sees, and whose value is 0."""

    @property
    def is_plain_softmax(self) -> bool:
        """Whether torch's fused kernels can compute the layer."""
        return not self.cap and self.sinks_H is None


class Attention(Protocol):
    """The attention of one forward pass. It is called once for each layer."""

    model: Any

    def __call__(self, layer: Layer, query_HTD: Tensor, key_GSD: Tensor, value_GSD: Tensor) -> Tensor:
        """Return the output, with the shape `[T, H, D]`. `primitives.py` explains the letters."""


def supports_block_attention(model: Any) -> bool:
    """Return whether our attention may replace the model's.

    It replaces SDPA, and eager attention that is there for a soft cap or for sinks. Any other was chosen for
    a reason.
    """
    config = model.config.get_text_config()
    if config._attn_implementation != "eager":
        return bool(config._attn_implementation == "sdpa")
    if model not in _HAS_SINKS:
        _HAS_SINKS[model] = any(getattr(module, "sinks", None) is not None for module in model.modules())
    return _HAS_SINKS[model] or bool(getattr(config, "attn_logit_softcapping", None))


@contextmanager
def block_attention(model: Any) -> Iterator[None]:
    """Switch the model to our attention. It then needs a `tree_attention` input, and builds no mask."""
    config = model.config.get_text_config()
    previous, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION_NAME
    try:
        yield
    finally:
        config._attn_implementation = previous


def declared_windows(model: Any) -> dict[int, int | None]:
    """Return each layer's sliding window according to the model's cache, unless it uses another's keys."""
    if model not in _WINDOWS:
        layers = DynamicCache(config=model.config).layers
        _WINDOWS[model] = {
            index: getattr(layer, "sliding_window", None)
            for index, layer in enumerate(layers)
            if not isinstance(layer, DummyLayer)
        }
    return _WINDOWS[model]


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if "tree_attention" not in options:
        raise ValueError("the model does not pass on extra inputs to its attention layers")
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("the model adds its own attention mask or position bias")
    attention: Attention = options["tree_attention"]
    window, declared = options.get("sliding_window"), declared_windows(attention.model)
    index: Any = getattr(module, "layer_idx", None)
    if declared.get(index, window) != window or (index is None and any(declared.values())):
        raise ValueError("a layer's attention is not told the sliding window that the model's cache has")
    layer = Layer(module, options.get("scaling"), window, options.get("softcap"), options.get("s_aux"))
    # The backward pass of `squeeze` is a view, whereas that of indexing is a copy.
    return attention(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0)).contiguous()[None], None


AttentionInterface.register(_IMPLEMENTATION_NAME, _forward)
