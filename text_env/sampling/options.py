"""A sampler from options under the names that `model.generate` has for them."""

from collections.abc import Mapping
from typing import Any

from ..errors import TextEnvError, unknown
from ..models.loading import eos_ids
from ..models.passes import Model
from ..models.policy import Policy
from .choice import Choice
from .local import LocalSampler

# The defaults of `generate`, which apply where neither the caller nor the model has a value.
_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "max_new_tokens": 20}


def sampler_for(model: Model, tokenizer: Any, generation_kwargs: Mapping[str, Any]) -> LocalSampler:
    if tokenizer is None:
        raise TextEnvError("A TextEnvironment with a model needs its tokenizer too.")
    for name in generation_kwargs:
        if name not in _DEFAULTS and name != "pad_token_id":  # no padding reaches a history
            raise unknown("generation option", name, _DEFAULTS)
    own = {name: value for name in _DEFAULTS if (value := getattr(model.generation_config, name)) is not None}
    options = _DEFAULTS | own | dict(generation_kwargs)
    temperature = options["temperature"] if options["do_sample"] else 0.0
    choice = Choice(temperature, int(options["top_k"] or 0), options["top_p"])
    return LocalSampler(Policy(model), choice, int(options["max_new_tokens"]), eos_ids(model, tokenizer))
