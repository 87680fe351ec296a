"""The defaults that follow from a GPU's size and the model's.

They ignore how much memory is free, because that would make batches, and so rounding, differ between runs.
"""

from typing import Any

from ...engines.local import cache_bytes_per_token
from ...models.policy import Policy
from ...models.shards import local

_USABLE_SHARE = 0.9
_LOGITS_BYTES = 2 * 10**9  # A chunk of logits, its softmax and its gradient take this much.
_CACHE_SHARE = 0.4  # The cache keeps spare room, and is copied when it grows.
_ROW_BYTES = 4 * 10**8  # This leaves room for each episode's recurrent states.


def gpu_defaults(policy: Policy, memory: int) -> dict[str, int]:
    """Return settings for a GPU with this many bytes. A rollout and an update never hold memory together."""
    weights = [local(weight) for weight in policy.parameters()]
    # A trained weight also has a gradient, and two moments in the optimiser.
    taken = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)
    spare = _USABLE_SHARE * memory - taken - _LOGITS_BYTES
    activations = _activation_bytes(policy.model.config.get_text_config(), policy.model.dtype.itemsize)
    defaults = {
        "pack_tokens": _power_of_two(spare / activations, 256, 2**14),
        "rollout_batch_size": _power_of_two(spare / _ROW_BYTES, 32, 256),
    }
    if policy.fast and not policy.is_sharded:
        defaults["cache_tokens"] = _power_of_two(
            _CACHE_SHARE * spare / cache_bytes_per_token(policy), 2**13, 2**18
        )
    return defaults


def _activation_bytes(config: Any, itemsize: int) -> int:
    """Estimate what the backward pass keeps for each token. The update copes if this is too low."""
    width = config.hidden_size
    mlp_width = size if isinstance(size := getattr(config, "intermediate_size", None), int) else 4 * width
    return int(config.num_hidden_layers * (16 * width + 7 * mlp_width) * itemsize)


def _power_of_two(number: float, lowest: int, highest: int) -> int:
    return 1 << (int(min(max(number, lowest), highest)).bit_length() - 1)
