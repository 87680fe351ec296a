"""Loads models and tokenizers from the hub or from a folder. Either may hold a LoRA adapter."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
)
from transformers.utils.hub import cached_file
from transformers.utils.logging import set_tqdm_hook
from transformers.utils.peft_utils import find_adapter_config_file

from ...errors import TextEnvError, warn
from ...runs.trained import BASE_TEMPLATE_FILE, file_of, precision_of
from ..forward.passes import Model
from ..pictures.processor import PROCESSORS, Origin, PictureProcessor
from ..pictures.tower import Tower
from . import precision
from .lora import merged, pin_targets

# An export's chat template is for other programs. text-env writes its prompts with the base model's.
EXPORTED_TEMPLATE_MARK = "{#- Written by text-env export. -#}\n"


@dataclass(frozen=True)
class ModelSource:
    """A model's config and tokenizer. They load first, so that mistakes show before the weights download."""

    name: str
    base: str
    """The name or folder of the base weights. It differs from `name` for an adapter."""
    config: Any
    tokenizer: Any
    trusted: bool = False
    """Whether code that comes with the model may run."""
    revision: str | None = None
    """The commit of `base`, if that is on the hub."""

    def __post_init__(self) -> None:
        """`tokenizer` may be a processor, which contains one."""
        given = self.tokenizer if hasattr(self.tokenizer, "tokenizer") else None
        object.__setattr__(self, "tokenizer", given.tokenizer if given else self.tokenizer)
        PROCESSORS[self.tokenizer] = PictureProcessor(
            Origin(self.base, self.revision, self.config), self.tokenizer, given
        )

    @cached_property
    def tower(self) -> Tower:
        return Tower(PROCESSORS[self.tokenizer])

    @classmethod
    def open(cls, name: str, trusted: bool = False, base: str | None = None) -> "ModelSource":
        """`base` replaces the base model that an adapter names. A `name` on the hub may end in `@COMMIT`."""
        pinned = None if Path(name).is_dir() else re.fullmatch(r"(.+)@([0-9a-f]{40})", name)
        name, revision = pinned.groups() if pinned else (name, None)
        with _explaining_load_errors(name):
            is_adapter = find_adapter_config_file(name, revision=revision) is not None
        if base and not is_adapter:
            raise TextEnvError(f"--base_model is for a LoRA adapter, but '{name}' is not one.")
        if pinned and is_adapter:
            raise TextEnvError(f"'{name}' is an adapter, so it takes no commit. Download it to a folder.")
        with _explaining_load_errors(name):
            if is_adapter:
                adapter = PeftConfig.from_pretrained(name)
                base = base or str(adapter.base_model_name_or_path)
                revision = adapter.revision if base == adapter.base_model_name_or_path else None
            base = base or name
            revision = _commit_of(base, revision)
            config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trusted)
            is_own = is_adapter and file_of(name, "tokenizer_config.json")
            owner, commit = (name, None) if is_own else (base, revision)
            tokenizer = AutoTokenizer.from_pretrained(owner, revision=commit, trust_remote_code=trusted)
            # A multimodal checkpoint may store its chat template only for its processor.
            is_multimodal = config.get_text_config() is not config
            lacks_template = is_multimodal and not tokenizer.chat_template
            if lacks_template and (file := file_of(base, "chat_template.json", revision)):
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
            if str(tokenizer.chat_template).startswith(EXPORTED_TEMPLATE_MARK) and (
                file := file_of(owner, BASE_TEMPLATE_FILE, commit)
            ):
                tokenizer.chat_template = json.loads(file.read_bytes())
        # BERT-like models have a causal class too, but are bidirectional unless configured as decoders.
        is_encoder = not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size")
        if config.is_encoder_decoder or is_encoder or _auto_class(config) is None:
            raise TextEnvError(f"'{name}' is a {config.model_type} model, not a causal language model.")
        if not tokenizer.encode("a", add_special_tokens=False):
            raise TextEnvError(f"'{name}' has no tokenizer files. Save the tokenizer beside the model.")
        return cls(name, base, config, tokenizer, trusted, revision)

    @property
    def is_adapter(self) -> bool:
        return self.base != self.name

    def load(
        self, dtype: str, device: torch.device, in_4bit: bool = False, keep_adapter: bool = False
    ) -> Model:
        """Load the weights. An adapter is merged into float32 weights, unless `keep_adapter` is set.

        Merging into bfloat16 or quantised weights would round much of the adapter's change away.
        """
        dtype = precision.resolve_dtype(dtype, device)
        is_float32 = not self.is_adapter and self.config.dtype == torch.float32
        if dtype == "bfloat16" and is_float32 and precision_of(self.name).get("dtype") == "float32":
            warn(
                f"{self.name} holds trained float32 weights, and bfloat16 may round much of that training "
                "away. To keep it, first run text-env export with --dtype bfloat16."
            )
        model = self.load_base(dtype, device, in_4bit)
        if in_4bit:
            precision.warn_of_unquantised_experts(model, self.base)
        if self.is_adapter:
            can_merge = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
            model = self.with_adapter(model, is_trainable=keep_adapter)
            if can_merge and not keep_adapter:
                model = merged(model)
        self.check_embeddings(model)
        return model.to(device).eval()

    def load_merged(self, dtype: str, in_4bit: bool) -> Model:
        """Return a plain float32 model on the CPU, with the weights that `load` would compute with.

        An adapter was trained on rounded or quantised weights, so it is merged into those same numbers.
        """
        if not self.is_adapter:
            return self.load("float32", torch.device("cpu"))
        model = self.load_base(dtype, torch.device("cpu"), in_4bit)
        if getattr(model, "is_quantized", False):
            with _explaining_load_errors(self.name):
                model = model.dequantize()
        return merged(self.with_adapter(model.float(), is_trainable=False))

    def load_base(self, dtype: str, device: torch.device, in_4bit: bool) -> Model:
        options: dict[str, Any] = {"dtype": getattr(torch, dtype), "trust_remote_code": self.trusted}
        if in_4bit:
            nf4_options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            config = precision.quantisation(load_in_4bit=True, **nf4_options)
            options |= {"quantization_config": config, "device_map": {"": device}}
        with _explaining_load_errors(self.name), without_progress_bars():
            model: Model = _auto_class(self.config).from_pretrained(
                self.base, revision=self.revision, **options
            )
        model.hub_commit, model.picture_tower = self.revision, self.tower
        precision.set_compute_dtype(model, options["dtype"])
        return model

    def with_adapter(self, base: Model, is_trainable: bool) -> Model:
        with _explaining_load_errors(self.name), without_progress_bars():
            fit_embeddings(base, self.name)
            model: Model = PeftModel.from_pretrained(base, self.name, is_trainable=is_trainable)
        if model.active_peft_config.is_prompt_learning:
            raise TextEnvError(f"'{self.name}' is a prompt-tuning adapter, which is not supported. Use LoRA.")
        model.active_peft_config.base_model_name_or_path = self.base
        model.active_peft_config.revision = self.revision
        pin_targets(model)
        return model

    def check_embeddings(self, model: Model) -> None:
        """A special token may lack an embedding, as data never becomes one. But a prompt must not need it."""
        embedding_count = model.get_input_embeddings().weight.shape[0]
        tokenizer, template = self.tokenizer, str(self.tokenizer.chat_template or "")
        if template:
            with suppress(Exception):  # A template that refuses this is reported when a dialect uses it.
                turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
                template = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        unused = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in template
        } - {tokenizer.eos_token_id, *tokenizer.encode("a")}
        if not unused.issuperset(range(embedding_count, len(tokenizer))):
            raise TextEnvError(
                f"The tokenizer of '{self.name}' has {len(self.tokenizer)} tokens, but the model has "
                f"embeddings for {embedding_count}. Call resize_token_embeddings, and save the model again."
            )


def _commit_of(model: str, revision: str | None) -> str | None:
    """Return the commit that a branch or a tag on the hub points to now. A folder has none."""
    if Path(model).is_dir():
        return None
    try:
        file = cached_file(model, "config.json", revision=revision)
    except OSError:
        if revision is None:
            raise
        file = None
    if file is None and revision:
        raise TextEnvError(
            f"The run needs revision {revision} of '{model}', which is neither cached nor on the hub. Pass "
            "--base_model with a folder of those weights."
        )
    return file and Path(file).parent.name  # The cache has a folder for each commit.


def _auto_class(config: Any) -> Any:
    """Return the class that loads a model which continues text, or None if the model is of another kind."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING else None


def fit_embeddings(model: Model, adapter: str, **hub_options: Any) -> None:
    """Resize a base model's embeddings for an adapter that was trained with added tokens."""
    embedding = model.get_input_embeddings()
    names = [name for name, module in model.named_modules(remove_duplicate=False) if module is embedding]
    endings = tuple(f".{name}.{suffix}" for name in names for suffix in ("weight", "base_layer.weight"))
    for key, weight in load_peft_weights(adapter, device="cpu", **hub_options).items():
        if key.endswith(endings) and len(weight) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(weight), mean_resizing=False)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers shows while it loads or saves weights. Downloads keep theirs."""
    previous = set_tqdm_hook(lambda new_bar, args, kwargs: new_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def eos_ids(model: Model, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(token for token in candidates if token is not None)


@contextmanager
def _explaining_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except TextEnvError:
        raise
    except Exception as error:  # The hub, transformers and safetensors share no narrower error class.
        cause = str(error).strip().partition("\n")[0]
        hint = "" if Path(name).is_dir() else " It is not a folder, and the hub did not supply it."
        if hint and name.startswith((".", "/")):
            raise TextEnvError(f"Cannot load the model '{name}': there is no such folder.") from error
        raise TextEnvError(f"Cannot load the model '{name}'.{hint} ({cause})") from error
