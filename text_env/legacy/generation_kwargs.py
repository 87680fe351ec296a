"""Builds a model player from options that have the names of `model.generate`'s arguments."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig

from ..dialects.codec import Codec
from ..engines.engine import Engine, SamplingParams
from ..engines.local import LocalEngine
from ..errors import TextEnvError, unknown
from ..models.loading.source import eos_ids
from ..models.policy import Policy
from ..rollout.players.model import ModelPlayer
from .generate_engine import GenerateEngine

# The options that the local engine supports, with the defaults of `generate`.
_SAMPLING_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0}
# For other options, the values at which they have no effect.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_length": (-1, 0),
    "min_new_tokens": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "typical_p": (1,),
    "synced_gpus": (False,),
    "use_cache": (True, False),
    "return_dict_in_generate": (False,),
    "output_scores": (False,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
}
_ARGUMENTS = {"stopping_criteria", "logits_processor", "prefix_allowed_tokens_fn", "synced_gpus", "tokenizer"}
_LIMITS = {"max_new_tokens", "max_length"}
_NOT_SAMPLING = {"bos_token_id", "pad_token_id", "transformers_version", "_from_model_config"}


def player_from_kwargs(policy: Policy, tokenizer: Any, generation_kwargs: Mapping[str, Any]) -> ModelPlayer:
    """Use the local engine if it supports the caller's and the model's options, and else `generate`."""
    if tokenizer is None:
        raise TextEnvError("A model needs its tokenizer too.")
    model = policy.model
    options, passed = _merge_options(model.generation_config, generation_kwargs)
    options["top_k"] = int(options.get("top_k", 0 if "top_k" in passed else _SAMPLING_DEFAULTS["top_k"]))
    listed_eos = torch.as_tensor(options.pop("eos_token_id", -1)).flatten().tolist()
    eos = listed_eos if "eos_token_id" in passed else eos_ids(model, tokenizer)
    max_new_tokens, max_length = options.pop("max_new_tokens", None), options.pop("max_length", None)
    if max_new_tokens is not None or max_length is None:
        max_new_tokens, max_length = int(20 if max_new_tokens is None else max_new_tokens), None
    elif model.config.is_encoder_decoder:  # Its max_length counts the decoder's tokens, with the start token.
        max_new_tokens, max_length = max_length - 1, None
    if max_new_tokens is not None and max_new_tokens < 1:
        raise TextEnvError(f"max_new_tokens must be at least 1, but is {max_new_tokens}.")

    unsupported = {name for name, value in options.items() if value not in _NEUTRAL.get(name, ())}
    unsupported -= _SAMPLING_DEFAULTS.keys() | _NOT_SAMPLING
    _refuse_impossible_options(unsupported)
    engine: Engine
    if unsupported or model.config.is_encoder_decoder:
        forwarded = {name: options[name] for name in options.keys() - _NOT_SAMPLING if options[name] != -1}
        forwarded |= {"eos_token_id": sorted(eos), "pad_token_id": tokenizer.pad_token_id or 0}
        cancelled = passed - options.keys() - forwarded.keys() - _LIMITS
        engine = GenerateEngine(policy, forwarded | dict.fromkeys(cancelled), Codec(tokenizer).decode)
    else:
        engine = LocalEngine(policy)
    ignored: list[str] = [
        name for name in ("temperature", "top_p") if name in passed and options.get(name, 1) != 1
    ]
    ignored += ["top_k"] * bool("top_k" in passed and options["top_k"])
    if ignored and not options.get("do_sample"):
        warnings.warn(
            f"Decoding is greedy without do_sample=True, so it ignores {', '.join(ignored)}.", stacklevel=3
        )
    sampling = _sampling_params(**{**_SAMPLING_DEFAULTS, **options})
    return ModelPlayer(engine, tokenizer, sampling, max_new_tokens, eos, max_length)


def _merge_options(defaults: GenerationConfig, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the model's options overridden by the caller's, and the names that the caller passed.

    Passing None cancels one of the model's options.
    """
    known = vars(GenerationConfig()).keys() | _ARGUMENTS
    passed = dict(kwargs)
    if (config := passed.pop("generation_config", None)) is not None:
        passed = {name: value for name, value in config.to_diff_dict().items() if name in known} | passed
    for name in passed.keys() - known:
        raise unknown("generation option", name, known)
    options = defaults.to_diff_dict() | passed
    options = {name: value for name, value in options.items() if name in known and value is not None}
    return options, set(passed)


def _sampling_params(
    do_sample: bool, temperature: float, top_k: int, top_p: float, **_: Any
) -> SamplingParams:
    if do_sample and not (temperature > 0 and top_k >= 0 and 0 <= top_p <= 1):
        raise TextEnvError(f"Cannot sample with temperature={temperature}, top_k={top_k} and top_p={top_p}.")
    return SamplingParams(temperature, top_k, top_p) if do_sample else SamplingParams(temperature=0)


def _refuse_impossible_options(names: set[str]) -> None:
    for name in sorted(names):
        if name in ("num_return_sequences", "return_dict_in_generate") or name.startswith("output_"):
            raise TextEnvError(
                f"The generation option {name} is not supported, because a turn is one sequence of tokens."
            )
    if {"num_beams", "stopping_criteria"} <= names:
        raise TextEnvError("stopping_criteria cannot be used together with beam search.")
