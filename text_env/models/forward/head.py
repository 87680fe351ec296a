"""The LM head, together with any scale or soft cap that the model applies to its logits."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ..shards import is_sharded
from . import passes
from .passes import Model
from .products import unrounded_product

_TINY, _HUGE = 2.0**-16, 2.0**40
_CHECKED = [-300.0, -20.0, -1.0, 0.0, 0.5, 7.0, 100.0]


@dataclass(frozen=True)
class Head:
    """Computes `cap * tanh(scale * head(hidden) / cap)`, or `scale * head(hidden)` if there is no cap."""

    model: Model
    scale: float = 1.0
    cap: float | None = None
    is_known: bool = True
    """If the model does anything else to its logits, every call needs a forward pass over one token."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model) -> Self:
        """Measure the scale and the cap, by making the LM head return chosen numbers.

        Each family names these differently in its config, and a measurement needs no list of names.
        """
        layer = model.get_output_embeddings()
        dtype = torch.float32 if model.device.type == "mps" else torch.float64
        chosen = torch.tensor([_TINY, _HUGE, *_CHECKED], dtype=dtype, device=model.device)[:, None]
        hidden = torch.zeros(len(chosen), layer.weight.shape[1], dtype=model.dtype, device=model.device)
        with layer.register_forward_hook(lambda _, __, logits: chosen.expand(logits.shape).clone()):
            logits = passes.model_logits(model, hidden).to(dtype)
        scale, largest = logits[0, 0].item() / _TINY, logits[1, 0].item()
        head = cls(model, scale, largest if 0 < largest < scale * _HUGE / 2 else None)
        if torch.allclose(head._transform(chosen[2:]), logits[2:], rtol=1e-5, atol=1e-6):
            return head
        return cls(model, is_known=False)

    def __call__(self, hidden_TD: Tensor, columns: list[int] | None = None) -> Tensor:
        """Return the logits of the tokens in `columns`, or of all tokens."""
        layer = self.model.get_output_embeddings()
        is_matrix = self.is_known and _is_only_a_matrix(layer) and not is_sharded(self.model)
        if is_matrix and (columns is not None or layer.weight.itemsize < 4):
            weight, bias = layer.weight, layer.bias
            if columns is not None:
                weight, bias = weight[columns], None if bias is None else bias[columns]
            # In bfloat16, a logit near 20 would be rounded by up to 0.06, and differently in each pass.
            logits = unrounded_product(hidden_TD.to(weight.dtype), weight)
            return self._transform(logits if bias is None else logits + bias)
        if self.is_known:
            logits = self._transform(layer(hidden_TD))
        else:
            logits = passes.model_logits(self.model, hidden_TD)
        return logits if columns is None else logits[:, columns]

    def _transform(self, logits: Tensor) -> Tensor:
        if self.scale == 1 and self.cap is None:
            return logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return (
            logits * self.scale if self.cap is None else (logits * (self.scale / self.cap)).tanh() * self.cap
        )


def _is_only_a_matrix(layer: nn.Module) -> bool:
    """Whether rows of the layer's weight give their logits. An adapter or quantisation rules that out."""
    return isinstance(layer, nn.Linear) and type(layer).__module__.startswith(("torch.nn.", "text_env."))
