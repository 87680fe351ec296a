"""A transformers model with a value head beside its LM head."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ..errors import TextEnvError
from ..models import versions
from ..models.forward.passes import Model
from ..training.run.checkpoints import VALUE_HEAD_FILE
from .config import warn_ignored
from .loading import enable_checkpointing, hub_options, load_model, load_quantisation, saved_value_head

Module = TypeVar("Module", bound=nn.Module)
_HEAD_OPTIONS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")
_UPLOAD_OPTIONS = ("push_to_hub", "repo_id", "private", "commit_message", "create_pr", "token")
_DELEGATED = (
    "activation_checkpointing_disable",
    "activation_checkpointing_enable",
    "config",
    "device",
    "dtype",
    "enable_input_require_grads",
    "generation_config",
    "prepare_inputs_for_generation",
)


class _Default(float):
    """A default value, which its type tells apart from an equal value that the caller passed."""


_DROPOUT, _INITIALIZER_RANGE = _Default(0.1), _Default(0.2)


class ValueHead(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.summary = nn.Linear(width, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        values: Tensor = self.summary(self.dropout(hidden_states).to(self.summary.weight))
        return values


class ModelWithValueHead(nn.Module):
    transformers_parent_class: ClassVar[Any]

    def __init__(
        self,
        pretrained_model: Model,
        summary_dropout_prob: float | None = _DROPOUT,
        v_head_init_strategy: str | None = None,
        v_head_initializer_range: float = _INITIALIZER_RANGE,
    ) -> None:
        super().__init__()
        if (head := pretrained_model.get_output_embeddings()) is None:
            raise TextEnvError(f"{type(pretrained_model).__name__} has no language-model head.")
        if pretrained_model.config.is_encoder_decoder != hasattr(self, "is_encoder_decoder"):
            raise TextEnvError(f"{type(self).__name__} cannot wrap a {type(pretrained_model).__name__}.")
        self.pretrained_model: Model = pretrained_model
        self.is_peft_model = isinstance(pretrained_model, PeftModel)
        self.is_loaded_in_4bit = getattr(pretrained_model, "is_loaded_in_4bit", False)
        self.is_loaded_in_8bit = getattr(pretrained_model, "is_loaded_in_8bit", False)
        self.v_head = ValueHead(head.weight.shape[1], float(summary_dropout_prob or 0))
        if summary_dropout_prob and not isinstance(summary_dropout_prob, _Default):
            warn_ignored("`summary_dropout_prob`", "sampling and `step` run with all dropout off")
        # The head starts at zero. On GPT-2's large hidden states, the noise of a random head would outweigh
        # the rewards of a small batch.
        nn.init.zeros_(self.v_head.summary.weight)
        nn.init.zeros_(self.v_head.summary.bias)
        if v_head_init_strategy == "normal":
            nn.init.normal_(self.v_head.summary.weight, std=v_head_initializer_range)
        elif v_head_init_strategy is not None:
            warn_ignored("`v_head_init_strategy`", "the only strategy is 'normal'")
        elif not isinstance(v_head_initializer_range, _Default):
            warn_ignored("`v_head_initializer_range`", "`v_head_init_strategy` is not 'normal'")
        self.v_head.to(pretrained_model.device)
        self.eval()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Self:
        """Wrap a model, or load one by name or folder, with its value head if one was saved.

        `options` may hold transformers' options, `peft_config`, and `is_trainable` for a saved adapter.
        """
        source = pretrained_model_name_or_path
        head_options = {name: options.pop(name) for name in _HEAD_OPTIONS if name in options}
        wrapper = cls(load_model(cls.transformers_parent_class, source, arguments, options), **head_options)
        if isinstance(source, str | os.PathLike) and (
            saved := saved_value_head(source, hub_options(options))
        ):
            wrapper.v_head.summary.load_state_dict(saved)
            if head_options.get("v_head_init_strategy") == "normal":
                warn_ignored("`v_head_init_strategy`", "the model was saved with its value head")
        return wrapper

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Return the logits, the loss (None without `labels`), the values and, if requested, the KV cache."""
        cache = versions.cache_keyword(self.pretrained_model)
        kwargs |= {"output_hidden_states": True} | (
            {} if past_key_values is None else {cache: past_key_values}
        )
        output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        states = output.decoder_hidden_states if hasattr(self, "is_encoder_decoder") else output.hidden_states
        result = output.logits.float(), output.loss, self.v_head(states[-1]).squeeze(-1)
        return (*result, getattr(output, cache)) if return_past_key_values else result

    def generate(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(options.get("top_k"), float):  # trl scripts pass 0.0.
            options["top_k"] = int(options["top_k"])
        return self.pretrained_model.generate(*arguments, **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder that plain transformers or peft loads, with the value head in a file of its own."""
        if options.get("push_to_hub"):
            warn_ignored("`push_to_hub`", f"text-env uploads nothing. The model is saved in {save_directory}")
            options = {name: value for name, value in options.items() if name not in _UPLOAD_OPTIONS}
        self.pretrained_model.save_pretrained(save_directory, **options)
        save_file(self.v_head.summary.state_dict(), Path(save_directory, VALUE_HEAD_FILE))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load the weights. Unlike torch's method, this one accepts the state of a quantised model."""
        return super().load_state_dict(load_quantisation(self, state_dict), strict, assign)

    # transformers has deprecated these two names, which trl scripts call.

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        enable_checkpointing(self.pretrained_model, gradient_checkpointing_kwargs, **options)

    def gradient_checkpointing_disable(self) -> None:
        versions.activation_checkpointing_disable(self.pretrained_model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pretrained_model, name) if name in _DELEGATED else super().__getattr__(name)


class AutoModelForCausalLMWithValueHead(ModelWithValueHead):
    """A causal language model with a value head."""

    transformers_parent_class = AutoModelForCausalLM


class AutoModelForSeq2SeqLMWithValueHead(ModelWithValueHead):
    """An encoder-decoder model with a value head on its decoder."""

    transformers_parent_class = AutoModelForSeq2SeqLM
    # trl scripts test whether this attribute exists, so the causal class must not define it.
    is_encoder_decoder = True


def create_reference_model(
    model: Module, num_shared_layers: int | None = None, pattern: str | None = None
) -> Module:
    """Return a frozen copy of `model`.

    With `num_shared_layers`, the parameters below that layer are shared, and frozen in both models. If the
    layers have an unusual name, `pattern` gives it, as in `"transformer.h.{layer}"`.
    """
    shared: list[torch.nn.Parameter] = []
    if num_shared_layers is not None:
        names, parameters = zip(*model.named_parameters(), strict=True)
        usual = rf"\b(h|layers|block)\.{num_shared_layers}"
        layer = re.compile((re.escape(pattern.format(layer=num_shared_layers)) if pattern else usual) + r"\b")
        if (first := next((index for index, name in enumerate(names) if layer.search(name)), None)) is None:
            raise TextEnvError(
                f"The model has no layer {num_shared_layers}. Check the number, or pass `pattern`."
            )
        shared = [parameter.requires_grad_(False) for parameter in parameters[:first]]
    elif pattern is not None:
        warn_ignored("`pattern`", "`num_shared_layers` is not set")
    reference = copy.deepcopy(model, {id(parameter): parameter for parameter in shared})
    return reference.requires_grad_(False).eval()
