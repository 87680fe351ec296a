"""Loading a model as old scripts asked for it, and finding the value head that was saved with it."""

import json
import os
import warnings
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from accelerate import PartialState
from peft import PeftConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.utils.hub import cached_file

from ..errors import TextEnvError
from ..models.loading import quantisation
from ..models.passes import Model
from ..training.checkpoints import VALUE_HEAD_FILE

_HUB_OPTIONS = ("token", "revision", "cache_dir", "local_files_only", "subfolder")
_OLD_PREFIX = "v_head.summary."


def load_model(auto_class: Any, source: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Model:
    """`source` is a name, a folder or a model, any of which may have an adapter already."""
    options = _translated(options)
    peft_config, trainable = options.pop("peft_config", None), options.pop("is_trainable", False)
    checkpointing = options.pop("use_gradient_checkpointing", True)
    options.pop("gradient_checkpointing_kwargs", None)  # the update does its own, which is never reentrant
    if options.pop("reward_adapter", None):
        raise TextEnvError("`reward_adapter` is not supported. Load the reward model on its own.")
    if not isinstance(peft_config, PeftConfig | None):
        raise TextEnvError(f"`peft_config` must be a peft.PeftConfig, not {type(peft_config).__name__}.")

    adapter, hub = None, hub_options(options)
    if isinstance(source, str | os.PathLike):
        if _file(source, "adapter_config.json", hub):
            adapter, source = source, PeftConfig.from_pretrained(str(source), **hub).base_model_name_or_path
            options = {
                name: value for name, value in options.items() if name not in ("revision", "subfolder")
            }
        model = auto_class.from_pretrained(source, *arguments, **options)
    elif hasattr(source, "get_output_embeddings"):
        model = source
    else:
        raise TextEnvError(f"Expected a model, its name or its folder, but got a {type(source).__name__}.")

    has_adapter = adapter is not None or isinstance(model, PeftModel)
    if has_adapter and peft_config is not None:
        warnings.warn("`peft_config` has no effect, as the model already has an adapter.", stacklevel=3)
    if not isinstance(model, PeftModel) and (adapter or peft_config):
        if getattr(model, "is_quantized", False):
            model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=checkpointing)
        if adapter is not None:
            model = PeftModel.from_pretrained(model, adapter, is_trainable=trainable, **hub)
        else:
            model = get_peft_model(model, peft_config)
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise TextEnvError("Prompt and prefix tuning are not supported for PPO. Use LoRA.")
    return model


def saved_value_head(source: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Its weight and bias, or nothing. trl kept them with the model's, or in a .bin beside LoRA's."""
    if ours := _file(source, VALUE_HEAD_FILE, hub):
        return load_file(ours)
    for name in ("model.safetensors", "pytorch_model.bin"):
        files = [_file(source, name, hub)]
        if not files[0] and (index := _file(source, f"{name}.index.json", hub)):
            places = json.loads(Path(index).read_bytes())["weight_map"]
            shards = {shard for key, shard in places.items() if key.startswith(_OLD_PREFIX)}
            files = [_file(source, shard, hub) for shard in shards]
        if all(files):
            return {key: tensor for file in files for key, tensor in _old_head(str(file)).items()}
    return {}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    given = {"token": options["use_auth_token"]} if "use_auth_token" in options else {}
    return given | {name: options[name] for name in _HUB_OPTIONS if name in options}


def _translated(old: dict[str, Any]) -> dict[str, Any]:
    """The arguments that transformers 4.45 took, and its float32 default, in today's terms."""
    options = {name: value for name, value in old.items() if name != "use_auth_token"} | hub_options(old)
    options.setdefault("dtype", options.pop("torch_dtype", None) or torch.float32)
    bits = {
        name: options.pop(name) for name in list(options) if name.startswith(("load_in_", "bnb_", "llm_int8"))
    }
    if bits.get("load_in_4bit") or bits.get("load_in_8bit"):
        if options.get("quantization_config") is not None:
            raise TextEnvError("Pass `quantization_config` or `load_in_4bit`/`load_in_8bit`, not both.")
        options["quantization_config"] = quantisation(**bits)
    if options.get("quantization_config") is not None:
        options.setdefault("device_map", {"": PartialState().device})
    return options


def _file(source: str | os.PathLike[str], name: str, hub: dict[str, Any]) -> str | None:
    try:
        return cached_file(source, name, **hub)
    except OSError:  # a wrong name or a dead connection shows when the model itself is loaded
        return None


def _old_head(file: str) -> dict[str, torch.Tensor]:
    if file.endswith(".bin"):
        weights = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
        return {key.removeprefix(_OLD_PREFIX): weights[key] for key in weights if key.startswith(_OLD_PREFIX)}
    with safe_open(file, "pt") as opened:
        keys = [key for key in list(opened.keys()) if key.startswith(_OLD_PREFIX)]
        return {key.removeprefix(_OLD_PREFIX): opened.get_tensor(key) for key in keys}
