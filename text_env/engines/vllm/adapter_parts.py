"""The parts of a LoRA adapter that vLLM applies only if it was started with a flag."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper

from ...models.forward.passes import Model


@dataclass(frozen=True)
class AdapterPart:
    name: str
    flag: str
    layers: Sequence[Any]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        scalings = [layer.scaling for layer in self.layers]
        try:
            for layer in self.layers:
                layer.scaling = dict.fromkeys(layer.scaling, 0.0)
            yield
        finally:
            for layer, scaling in zip(self.layers, scalings, strict=True):
                layer.scaling = scaling


def optional_parts(model: Model) -> list[AdapterPart]:
    """Return those that the model's adapter has."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embeddings = [layer for layer in ends if isinstance(layer, LoraLayer)]
    parts = (
        AdapterPart("the embeddings or the LM head", "--enable-lora-embedding-modules", embeddings),
        AdapterPart("the experts", "--enable-mixed-moe-lora-format", fused_expert_layers(model)),
    )
    return [part for part in parts if part.layers]


def fused_expert_layers(model: Model) -> list[ParamWrapper]:
    """Return the layers that adapt all experts in one tensor. vLLM does not see that in an adapter's file."""
    return [layer for layer in model.modules() if isinstance(layer, ParamWrapper) and layer.num_experts > 1]
