"""Adds a LoRA adapter to a model, checks the settings of a loaded one, and merges one into its base."""

import re
import warnings
from copy import deepcopy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...config.groups import LoraSettings
from ...errors import TextEnvError, explained, unknown
from ..forward.passes import Model
from . import parts

_ALL_LINEAR = "all-linear"
_WRAPPED = "base_layer", "original_module"
_TOLERANCE = 1e-3  # As a share of the largest logit.


def add_lora(model: Model, settings: LoraSettings) -> Model:
    """Adapt the text model. Routed experts and routers are adapted only if the settings name them."""
    targets, experts = settings.target_modules or [_ALL_LINEAR], parts.expert_weights(model)
    for target in targets:
        # peft raises an error only if no target matches, so it would miss one misspelt name.
        if target != _ALL_LINEAR and not _selected(model, [target]):
            raise unknown(
                "LoRA target", target, {path.rpartition(".")[2] for path in parts.text_modules(model)}
            )
    paths = _selected(model, targets)
    # peft adapts fused experts through their parameters, and builds all their merged weights in every pass.
    fused = [name for name in experts if name.rpartition(".")[0] in paths]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted(paths - {name.rpartition(".")[0] for name in fused}),
        target_parameters=fused or None,
        fan_in_fan_out=model.config.model_type == "gpt2",  # GPT-2 stores its weights transposed.
    )
    return add_adapter(model, config)


def add_adapter(model: Model, config: LoraConfig) -> Model:
    config = deepcopy(config)  # peft fills in the one that it is given.
    config.task_type, config.inference_mode = "CAUSAL_LM", False
    config.revision = getattr(model, "hub_commit", None)
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise TextEnvError(f"Cannot add LoRA to this model: {error}") from error
    pin_targets(model)
    return model


def pin_targets(model: Model) -> None:
    """Make the adapter of a mixture of experts name each of its layers by the whole path.

    peft shortens the paths to names such as `down_proj`. When it loads the adapter again, it takes those
    names to mean the routed experts as well.
    """
    base, config = model.get_base_model(), model.active_peft_config
    if isinstance(config, LoraConfig) and parts.expert_weights(base):
        config.target_modules = {  # type: ignore[assignment]  # peft itself stores a set.
            path
            for path, module in base.named_modules()
            if hasattr(module, "lora_A") and not isinstance(module, ParamWrapper)
        }


def adapter_settings(model: Model, settings: LoraSettings, name: str, is_resumed: bool) -> dict[str, int]:
    """Return the rank and alpha of a loaded adapter, by flag. Raise if the user asked for other values."""
    config = model.peft_config[model.active_adapter]
    actual = {"lora_r": config.r, "lora_alpha": config.lora_alpha}
    for flag, value in settings.model_dump(by_alias=True, exclude_unset=True).items():
        if actual.get(flag, value) != value:
            raise TextEnvError(f"The adapter in {name} has {flag} {actual[flag]}, which cannot be changed.")
    if settings.target_modules and not is_resumed:
        base = model.get_base_model()
        adapted = {path for path, module in _layers(base).items() if hasattr(module, "base_layer")}
        if _selected(base, settings.target_modules) != adapted:
            layers = " ".join(sorted({path.rpartition(".")[2] for path in adapted}))
            raise TextEnvError(
                f"The adapter in {name} has lora_target_modules {layers}, which cannot be changed."
            )
    return actual


def _selected(model: Model, targets: list[str]) -> set[str]:
    """Return the paths of the layers that `targets` name."""

    def is_selected(path: str, module: Any, target: str) -> bool:
        if target != _ALL_LINEAR:
            return f".{path}".endswith(f".{target}")
        return (
            isinstance(getattr(module, "base_layer", module), nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
            and not (parts.is_expert(path) or parts.is_router(model, path))
        )

    layers = _layers(model).items()
    return {path for path, module in layers if any(is_selected(path, module, target) for target in targets)}


def _layers(model: Model) -> dict[str, nn.Module]:
    """An adapted layer contains the original layer and the adapter's own, which are not candidates."""
    modules = parts.text_modules(model).items()
    return {path: module for path, module in modules if not re.search(r"\.(base_layer|lora_)", path)}


def merged(model: Model) -> Model:
    """Return a plain model. A tied LM head is untied if the adapter makes it differ from the embeddings."""
    embeddings = _base_layer(model.get_input_embeddings())
    ids = torch.linspace(0, len(embeddings.weight) - 1, 32).long()[None]
    with torch.no_grad():
        expected = model.eval()(ids.to(model.device)).logits
        # Merging changes a weight in place, so a head that shares the embeddings' must first get its own.
        if was_tied := (head := _base_layer(model.get_output_embeddings())).weight is embeddings.weight:
            head.weight = nn.Parameter(head.weight.clone())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie")  # peft warns of the very case that is handled here.
            try:
                model = model.merge_and_unload()
            except (RuntimeError, NotImplementedError) as error:
                raise explained(error) or TextEnvError(f"This adapter cannot be merged: {error}") from error
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if is_tied := was_tied and torch.equal(embeddings.weight, head.weight):
            head.weight = embeddings.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        gap = (model(ids.to(model.device)).logits - expected).abs().max()
    if model.dtype == torch.float32 and gap > _TOLERANCE * expected.abs().max():
        raise TextEnvError(f"This adapter cannot be merged: that changes the model's logits by {gap:.2g}.")
    return model.requires_grad_()


def _base_layer(layer: Any) -> Any:
    """Return the layer inside any of peft's wrappers."""
    inner = next((getattr(layer, name) for name in _WRAPPED if name in layer._modules), None)
    return layer if inner is None else _base_layer(inner)
