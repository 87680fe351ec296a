"""A model that the caller has already loaded. It is trained in place."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import TextEnvError, warn
from ..forward.passes import Model
from .lora import pin_targets
from .source import ModelSource

_INITIALISATIONS = True, False, "gaussian", "orthogonal"  # The others change the base weights.


@dataclass(frozen=True)
class LoadedModel(ModelSource):
    model: Any = None

    @classmethod
    def of(cls, model: Model, tokenizer: Any, trusted: bool) -> "LoadedModel":
        name = _name_of(model)
        if tokenizer is None:
            if not model.name_or_path:
                raise TextEnvError(
                    "This model was not loaded from a folder or the hub, so pass its tokenizer= too."
                )
            tokenizer = ModelSource.open(name, trusted).tokenizer
        return cls(name, name, model.config, checked_tokenizer(tokenizer), trusted, model=model)

    @property
    def is_adapter(self) -> bool:
        return _adapter_of(self.model) is not None

    def load(
        self, dtype: str, device: torch.device, in_4bit: bool = False, keep_adapter: bool = False
    ) -> Model:
        model = self.model
        self.check_embeddings(model)
        (model.get_base_model() if isinstance(model, PeftModel) else model).picture_tower = self.tower
        was_rounded = any(b.is_floating_point() and b.itemsize < 4 for b in model.buffers())
        if dtype == "float32" and not getattr(model, "is_quantized", False):
            model.float()
        if was_rounded:
            _rebuild_constants(model.get_base_model() if isinstance(model, PeftModel) else model)
        if self.is_adapter:
            model = model if isinstance(model, PeftModel) else _as_peft_model(model)
            _choose_trained_weights(model)
            for weight in model.parameters():
                if weight.requires_grad:  # Half precision would round most updates away.
                    weight.data = weight.data.float()
            pin_targets(model)
        elif not keep_adapter and not any(weight.requires_grad for weight in model.parameters()):
            raise TextEnvError("Every weight of the model is frozen, so there is nothing to train.")
        return model.to(device).eval()


def _choose_trained_weights(model: Model) -> None:
    """Unfreeze all that an adapter trains if peft has frozen it, and otherwise keep the caller's choice."""
    config, weights = model.active_peft_config, dict(model.named_parameters())
    chosen = {name for name, weight in weights.items() if weight.requires_grad}
    is_frozen = config.inference_mode or not chosen
    model.set_adapter(model.active_adapter)
    model.base_model._mark_only_adapters_as_trainable(model.get_base_model())  # This covers the biases.
    unsaved = sorted(name for name in chosen if not weights[name].requires_grad)
    if unsaved or not is_frozen:
        for name, weight in weights.items():
            weight.requires_grad_(name in chosen)
    if unsaved:
        raise TextEnvError(
            f"{unsaved[0]} is trainable, but is no part of the adapter, so a checkpoint would lose its "
            "training. Freeze it, or name its layer in the adapter's modules_to_save."
        )
    config.inference_mode = False


def _rebuild_constants(model: Model) -> None:
    """Recompute the buffers that a model folder does not store, such as the rotary frequencies.

    `model.bfloat16()` rounds them and loading does not, so the saved model would differ from the trained one.
    """
    with init_empty_weights(include_buffers=False):
        skeleton = type(model)._from_config(deepcopy(model.config), dtype=model.dtype)
    for name, buffer in skeleton.named_non_persistent_buffers():
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        module = getattr(module, "base_layer", module)
        setattr(module, key, buffer.to(getattr(module, key).device))


def checked_tokenizer(tokenizer: Any) -> Any:
    if not isinstance(getattr(tokenizer, "tokenizer", tokenizer), PreTrainedTokenizerBase):
        raise TextEnvError(f"`tokenizer` must be a transformers tokenizer, but is {tokenizer!r:.80}.")
    return tokenizer


def settings_of(model: Any, peft_config: Any, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that describe a model and its adapter. Raise if `chosen` contradicts them."""
    fixed: dict[str, Any] = {}
    if model is not None:
        _check_model(model)
        fixed["load_in_4bit"] = bool(getattr(model, "is_loaded_in_4bit", False))
        # Half-precision weights can become float32 without loss, but not the other way round.
        is_bfloat16 = model.dtype == torch.bfloat16
        if chosen.get("dtype") == "bfloat16" and not is_bfloat16:
            raise TextEnvError(f"dtype is bfloat16, but the model is in {model.dtype}. Load it in bfloat16.")
        if chosen.get("base_model"):
            raise TextEnvError("base_model has no effect on a loaded model. Remove it.")
        if peft_config is not None and _adapter_of(model) not in (None, peft_config):
            _check_same_adapter(_adapter_of(model), peft_config)
    if (adapter := _adapter_of(model) if peft_config is None else peft_config) is not None:
        _check_adapter(adapter)
        fixed |= {"use_peft": True, "lora_r": adapter.r, "lora_alpha": adapter.lora_alpha}
        if peft_config is not None and chosen.get("lora_target_modules"):
            raise TextEnvError("Pass either peft_config or lora_target_modules, not both.")
    for name, value in fixed.items():
        if chosen.get(name, value) != value:
            raise TextEnvError(
                f"{name} is {chosen[name]}, but the model or its adapter has {value}. Remove it."
            )
    if model is None:
        return fixed
    kept = "bfloat16" if getattr(model, "is_quantized", False) else "auto"
    dtype = chosen.get("dtype", kept) if is_bfloat16 else "float32"
    return fixed | {"model_name_or_path": _name_of(model), "dtype": dtype}


def _name_of(model: Model) -> str:
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    return str(base.name_or_path or f"a loaded {type(base).__name__}")


def _adapter_of(model: Any) -> Any:
    return next(iter(getattr(model, "peft_config", {}).values()), None)


def _check_model(model: Any) -> None:
    is_model = isinstance(model, PreTrainedModel | PeftModel)
    if not is_model or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise TextEnvError(
            "`model` must be a causal language model from transformers or peft, or the name of one, but is a "
            f"{type(model).__name__}."
        )
    if len({weight.device for weight in model.parameters()}) > 1:
        raise TextEnvError("The model is spread over several devices. Load it onto one, without device_map.")
    if list(getattr(model, "peft_config", {})) not in ([], ["default"]):
        raise TextEnvError("The model must have only one adapter, with peft's usual name, 'default'.")


def _check_adapter(config: Any) -> None:
    if not isinstance(config, LoraConfig):
        raise TextEnvError(f"An adapter must have a peft.LoraConfig, and not a {type(config).__name__}.")
    if config.init_lora_weights not in _INITIALISATIONS:
        raise TextEnvError(
            f"init_lora_weights={config.init_lora_weights!r} is not supported, because a checkpoint could "
            "not rebuild the same model."
        )
    if config.lora_dropout:
        warn(
            "lora_dropout has no effect, because the update must compute the probabilities that were sampled."
        )


def _check_same_adapter(existing: Any, wanted: Any) -> None:
    """A call that is repeated, to resume a run, finds the adapter that it added the first time."""
    if not all(
        getattr(existing, key, 0) == getattr(wanted, key, 1) for key in ("r", "lora_alpha", "use_dora")
    ):
        raise TextEnvError(
            "The model already has another adapter. Remove peft_config, or merge that adapter first."
        )


def _as_peft_model(model: Model) -> Model:
    """Wrap a model that has an adapter's layers, as it does after `add_adapter` or an earlier `train`."""
    weights = {
        name: w.detach().clone() for name, w in model.named_parameters() if "default" in name.split(".")
    }
    config = _adapter_of(model)
    config.inference_mode = False
    with warnings.catch_warnings(action="ignore"):  # peft warns that it sets the adapter up a second time.
        wrapped: Model = get_peft_model(model, config)
    model.load_state_dict(weights, strict=False)
    return wrapped
