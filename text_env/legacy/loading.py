"""Loads a model with the options that trl scripts pass, and finds the value head that was saved with it."""

import json
import os
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from accelerate import PartialState
from peft import PeftConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers.utils.hub import cached_file

from ..errors import TextEnvError
from ..models import versions
from ..models.forward.passes import Model
from ..models.loading.precision import quantisation, set_compute_dtype, warn_of_unquantised_experts
from ..models.loading.source import fit_embeddings
from ..training.run.checkpoints import VALUE_HEAD_FILE
from .config import warn_ignored

_HUB_OPTIONS = ("token", "revision", "cache_dir", "local_files_only", "subfolder")
_TRL_PREFIX = "v_head.summary."


def load_model(auto_class: Any, source: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Model:
    """Return the model for `source`: a name, a folder or a model, which may already have an adapter."""
    options = dict(options)
    peft_config, trainable = options.pop("peft_config", None), options.pop("is_trainable", None)
    checkpointing = options.pop("use_gradient_checkpointing", None)
    checkpointing_kwargs = options.pop("gradient_checkpointing_kwargs", None)
    if options.pop("reward_adapter", None):
        raise TextEnvError("`reward_adapter` is not supported. Load the reward model on its own.")
    if not isinstance(peft_config, PeftConfig | None):
        raise TextEnvError(f"`peft_config` must be a peft.PeftConfig, not {type(peft_config).__name__}.")

    adapter, hub = None, hub_options(options)
    if not isinstance(source, str | os.PathLike):
        model = _checked_model(source, arguments, options)
    elif _find_file(source, "adapter_config.json", hub):
        adapter, model = str(source), _load_base(auto_class, str(source), arguments, options)
    else:
        model = _from_pretrained(auto_class, source, arguments, options)

    has_adapter = adapter is not None or isinstance(model, PeftModel)
    if has_adapter and peft_config is not None:
        warn_ignored("`peft_config`", "the model already has an adapter")
    if not isinstance(model, PeftModel) and (adapter or peft_config):
        if getattr(model, "is_quantized", False):
            model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
            checkpointing = checkpointing is not False and model.supports_gradient_checkpointing
        if adapter is not None:
            model = PeftModel.from_pretrained(model, adapter, is_trainable=bool(trainable), **hub)
        else:
            model = get_peft_model(model, peft_config)
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise TextEnvError("Prompt and prefix tuning are not supported for PPO. Use LoRA.")
    if adapter is None and trainable not in (
        None,
        any(weight.requires_grad for weight in model.parameters()),
    ):
        warn_ignored("`is_trainable`", "it applies only to an adapter that is loaded by name or folder")
    if checkpointing:
        enable_checkpointing(model, checkpointing_kwargs)
    elif checkpointing_kwargs:
        warn_ignored("`gradient_checkpointing_kwargs`", "`use_gradient_checkpointing` is not set")
    return model


def enable_checkpointing(model: Model, kwargs: Mapping[str, Any] | None, **options: Any) -> None:
    if kwargs and kwargs != {"use_reentrant": False}:
        warn_ignored("`gradient_checkpointing_kwargs`", "`step` always uses torch's non-reentrant defaults")
    versions.activation_checkpointing_enable(model, kwargs or None, **options)


def saved_value_head(source: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the weight and bias of the saved value head, or an empty dictionary if there is none.

    trl saved them among the model's weights, or in a .bin file beside a LoRA adapter.
    """
    if head_file := _find_file(source, VALUE_HEAD_FILE, hub):
        return load_file(head_file)
    for name in ("model.safetensors", "pytorch_model.bin"):
        files = [_find_file(source, name, hub)]
        if not files[0] and (index := _find_file(source, f"{name}.index.json", hub)):
            weight_map = json.loads(Path(index).read_bytes())["weight_map"]
            shards = {shard for key, shard in weight_map.items() if key.startswith(_TRL_PREFIX)}
            files = [_find_file(source, shard, hub) for shard in shards]
        if all(files):
            return {key: tensor for file in files for key, tensor in _trl_value_head(str(file)).items()}
    return {}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    token_option = {"token": options["use_auth_token"]} if "use_auth_token" in options else {}
    return token_option | {name: options[name] for name in _HUB_OPTIONS if name in options}


def _checked_model(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return a model that the caller has loaded, and warn about options that only loading could apply."""
    if not hasattr(model, "get_output_embeddings"):
        raise TextEnvError(f"Expected a model, its name or its folder, but got a {type(model).__name__}.")
    names = [f"`{name}`" for name, value in options.items() if value is not None and value is not False]
    for name in names + ["A positional argument"] * bool(arguments):
        warn_ignored(name, "the model is already loaded")
    return model


def _load_base(auto_class: Any, adapter: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Load the model that an adapter was trained on, with room for any tokens that were added to it."""
    hub = hub_options(options)
    config = PeftConfig.from_pretrained(adapter, **hub)
    advice = "Set base_model_name_or_path in its adapter_config.json to that model's name or folder."
    if not (base := config.base_model_name_or_path):
        raise TextEnvError(f"The adapter {adapter} does not name its base model. {advice}")
    # The caller's `revision` and `subfolder` locate the adapter, and not its base.
    options = options | {"revision": config.revision or "main", "subfolder": ""}
    try:
        model = _from_pretrained(auto_class, base, arguments, options)
    except OSError as error:
        raise TextEnvError(f"Cannot load {base}, the base model of {adapter}. {advice}\n{error}") from error
    fit_embeddings(model, adapter, **hub)
    return model


def _from_pretrained(
    auto_class: Any, source: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    translated = _translate_options(options)
    model = auto_class.from_pretrained(source, *arguments, **translated)
    if getattr(model, "is_loaded_in_4bit", False):
        warn_of_unquantised_experts(model, str(source))
        # A BitsAndBytesConfig has float32 here unless the caller chose another type.
        chosen = model.hf_quantizer.quantization_config.bnb_4bit_compute_dtype
        if chosen == torch.float32 and not options.get("bnb_4bit_compute_dtype"):
            set_compute_dtype(model, model.dtype)
    return model


def _translate_options(original: dict[str, Any]) -> dict[str, Any]:
    """Translate the arguments of transformers 4.45, and its float32 default, for the current version."""
    options = {name: value for name, value in original.items() if name != "use_auth_token"} | hub_options(
        original
    )
    old_dtype = options.pop("torch_dtype", None)
    options["dtype"] = options.get("dtype") or old_dtype or torch.float32
    if old_dtype not in (None, options["dtype"]):
        warn_ignored("`torch_dtype`", "`dtype`, its new name, is also set")
    bnb_options = {
        name: options.pop(name) for name in list(options) if name.startswith(("load_in_", "bnb_", "llm_int8"))
    }
    if bnb_options.get("load_in_4bit") or bnb_options.get("load_in_8bit"):
        if options.get("quantization_config") is not None:
            raise TextEnvError("Pass `quantization_config` or `load_in_4bit`/`load_in_8bit`, not both.")
        options["quantization_config"] = quantisation(**bnb_options)
    else:
        for name in bnb_options:
            if not name.startswith("load_in_"):
                warn_ignored(f"`{name}`", "neither `load_in_4bit` nor `load_in_8bit` is set")
    if options.get("quantization_config") is not None:
        options.setdefault("device_map", {"": PartialState().device})
    return options


def _find_file(source: str | os.PathLike[str], name: str, hub: dict[str, Any]) -> str | None:
    try:
        return cached_file(source, name, **hub)
    except OSError:  # A wrong name or a failed connection is reported when the model itself is loaded.
        return None


def _trl_value_head(file: str) -> dict[str, torch.Tensor]:
    if file.endswith(".bin"):
        weights = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
        return {key.removeprefix(_TRL_PREFIX): weights[key] for key in weights if key.startswith(_TRL_PREFIX)}
    with safe_open(file, "pt") as opened:
        keys = [key for key in list(opened.keys()) if key.startswith(_TRL_PREFIX)]
        return {key.removeprefix(_TRL_PREFIX): opened.get_tensor(key) for key in keys}


def load_quantisation(model: nn.Module, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """Load the scales of each 4-bit and 8-bit layer from `state_dict`, and return its other entries.

    bitsandbytes writes them to a state dict, but cannot read them back.
    """
    remaining: Any = copy(state_dict)  # Unlike dict(), this keeps the metadata that torch attaches.
    layer: Any
    for name, layer in model.named_modules():
        weight: Any = layer._parameters.get("weight")
        if (state := getattr(weight, "quant_state", None)) is not None:
            prefix = f"{name}.weight."
            keys = [key for key in remaining if key.startswith(prefix)]
            if saved := {key.removeprefix(prefix): remaining.pop(key) for key in keys}:
                layer.quant_state = weight.quant_state = type(state).from_dict(saved, weight.device)
        elif hasattr(weight, "SCB") and f"{name}.SCB" in remaining:
            # An 8-bit layer moves its scales from the weight to its state in its first forward pass.
            (layer.state.SCB if weight.SCB is None else weight.SCB).copy_(remaining.pop(f"{name}.SCB"))
    loaded: Mapping[str, Any] = remaining
    return loaded
