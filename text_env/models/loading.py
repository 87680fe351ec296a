"""Models and tokenizers from the hub or a folder, which may hold a LoRA adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils.peft_utils import find_adapter_config_file

from ..errors import TextEnvError
from .passes import Model


@dataclass(frozen=True)
class ModelSource:
    """What can be known of a model without its weights, so that mistakes show before the long download."""

    name: str
    base: str
    """Where the weights are. It differs from `name` for an adapter."""
    config: Any
    tokenizer: Any
    trusted: bool = False
    """Whether code that comes with the model may run."""

    @classmethod
    def open(cls, name: str, trusted: bool = False) -> "ModelSource":
        with _loading(name):
            is_adapter = find_adapter_config_file(name) is not None
            base = str(PeftConfig.from_pretrained(name).base_model_name_or_path) if is_adapter else name
            if is_adapter and Path(base).is_absolute() and not Path(base).is_dir():
                raise FileNotFoundError(
                    f"its base model is no longer in {base}; correct that in its adapter_config.json"
                )
            config = AutoConfig.from_pretrained(base, trust_remote_code=trusted)
            has_tokenizer = not is_adapter or Path(name, "tokenizer_config.json").exists()
            tokenizer = AutoTokenizer.from_pretrained(
                name if has_tokenizer else base, trust_remote_code=trusted
            )
        # BERT and its kin have a causal class too, but attend both ways unless they were made as decoders.
        is_encoder = not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size")
        causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
            config, "auto_map", ()
        )
        if config.is_encoder_decoder or is_encoder or not causal:
            raise TextEnvError(f"'{name}' is a {config.model_type} model, not a causal language model.")
        if not tokenizer.encode("a", add_special_tokens=False):
            raise TextEnvError(f"'{name}' has no tokenizer files. Save the tokenizer beside the model.")
        return cls(name, base, config, tokenizer, trusted)

    @property
    def is_adapter(self) -> bool:
        return self.base != self.name

    def load(
        self, dtype: str, device: torch.device, in_4bit: bool = False, keep_adapter: bool = False
    ) -> Model:
        """An adapter is merged into its base, unless it is kept or 4 bits would round it away."""
        if dtype == "auto":
            native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = "bfloat16" if native else "float32"
        options: dict[str, Any] = {"dtype": getattr(torch, dtype), "trust_remote_code": self.trusted}
        if in_4bit:
            bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            config = quantisation(load_in_4bit=True, bnb_4bit_compute_dtype=options["dtype"], **bits)
            options |= {"quantization_config": config, "device_map": {"": device}}
        with _loading(self.name):
            model: Model = AutoModelForCausalLM.from_pretrained(self.base, **options)
            if self.is_adapter:
                model = PeftModel.from_pretrained(model, self.name, is_trainable=keep_adapter)
                if not (keep_adapter or in_4bit):
                    model = model.merge_and_unload().requires_grad_()
        rows = model.get_input_embeddings().weight.shape[0]
        if len(self.tokenizer) > rows:
            raise TextEnvError(
                f"The tokenizer of '{self.name}' has {len(self.tokenizer)} tokens, but the model has "
                f"embeddings for {rows}. Call resize_token_embeddings, and save the model again."
            )
        return model.to(device).eval()


def quantisation(**options: Any) -> BitsAndBytesConfig:
    if find_spec("bitsandbytes") is None:
        raise TextEnvError("4-bit and 8-bit loading need bitsandbytes: pip install bitsandbytes")
    return BitsAndBytesConfig(**options)


def eos_ids(model: Model, tokenizer: Any) -> frozenset[int]:
    own = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return frozenset(token for token in candidates if token is not None)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, transformers and safetensors share no narrower class
        cause = str(error).strip().partition("\n")[0]
        hint = "" if Path(name).is_dir() else " It is not a folder, and the hub did not supply it."
        if hint and name.startswith((".", "/")):
            raise TextEnvError(f"Cannot load the model '{name}': there is no such folder.") from error
        raise TextEnvError(f"Cannot load the model '{name}'.{hint} ({cause})") from error
