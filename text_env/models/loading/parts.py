"""Finds the parts of a model: the text model in a multimodal one, and the experts and routers of a mixture.

Parts are named by their paths, as `named_modules` gives them.
"""

import re

from torch import nn

from ..forward.passes import Model


def is_multimodal(model: Model) -> bool:
    return model.config.get_text_config() is not model.config


def text_modules(model: Model) -> dict[str, nn.Module]:
    """Return every module, except those of a vision or audio tower and its projector."""
    parts = [model.get_decoder(), model.get_output_embeddings()] if is_multimodal(model) else [model]
    included = {module for part in parts for module in part.modules()}
    return {path: module for path, module in model.named_modules() if module in included}


def expert_weights(model: Model) -> dict[str, nn.Parameter]:
    """Return the fused weights of routed experts. Each has one matrix for every expert of a layer."""
    return {
        f"{path}.{name}": weight
        for path, module in text_modules(model).items()
        if is_expert(path) or type(module).__name__.endswith("Experts")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def is_expert(path: str) -> bool:
    """Whether a module belongs to the routed experts. A shared expert, which every token uses, does not."""
    return "experts" in path.split(".")


def is_router(model: Model, path: str) -> bool:
    """Whether a module helps to weigh the experts. Dense layers have gates too, but not beside experts."""
    names = path.split(".")
    return "router" in names or any(
        re.search("(^|_)gate$", name) and hasattr(model.get_submodule(".".join(names[:depth])), "experts")
        for depth, name in enumerate(names)
    )
