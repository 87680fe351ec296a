"""Moves weights between a model in memory and a model folder."""

import hashlib
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict

from ..errors import TextEnvError
from .distributed.sharded_loading import reading_shards
from .forward.passes import Model
from .loading.source import without_progress_bars
from .shards import is_sharded, shard_of

_SAMPLED_NUMBERS = 1024


def load_into(model: Model, folder: Path) -> None:
    """Give a model the weights of one of its checkpoints, in place."""
    try:
        if isinstance(model, PeftModel):
            weights = load_peft_weights(str(folder), device="cpu")
            if is_sharded(model):
                weights = {name: shard_of(weight, model.device) for name, weight in weights.items()}
            result: Any = set_peft_model_state_dict(model, weights)
            if wrong := [*result.unexpected_keys, *(key for key in result.missing_keys if ".lora_" in key)]:
                raise RuntimeError(f"only one of them has {wrong[0]}")
        else:
            kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
            with (
                without_progress_bars(),
                reading_shards(model.device) if is_sharded(model) else nullcontext(),
            ):
                stored = kind.from_pretrained(folder, dtype=model.dtype)  # type: ignore[attr-defined]
            model.load_state_dict(stored.state_dict())
    except (RuntimeError, OSError) as error:
        raise TextEnvError(f"The weights in {folder} do not fit the model: {error!s:.300}") from None


def save_base(model: Model, folder: Path) -> None:
    """Save a model without its adapter."""
    base: Any = copy(model.get_base_model() if isinstance(model, PeftModel) else model)
    base._hf_peft_config_loaded = False  # Otherwise transformers would save the adapter alone.
    weights = {
        name.replace(".base_layer", "").replace(".original_module", "").replace(".token_adapter", ""): tensor
        for name, tensor in base.state_dict().items()
        if "default" not in name.split(".")
    }
    with without_progress_bars():
        base.save_pretrained(folder, state_dict=weights)


def frozen_hash(model: Model) -> str:
    """Return a hash of evenly spaced numbers from each weight that is not trained."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        if not weight.requires_grad:
            numbers = weight.data.flatten()[:: max(weight.numel() // _SAMPLED_NUMBERS, 1)]
            digest.update(numbers.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]
