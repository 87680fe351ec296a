"""The defaults that follow from a GPU's size and the model's.

They ignore how much memory is free, because that would make batches, and so rounding, differ between runs.
"""

from typing import Any

import torch

from ...config.settings import TrainSettings
from ...engines.local import cache_bytes_per_token
from ...models.distributed.processes import Processes
from ...models.policy import Policy
from ...models.shards import local

_USABLE_SHARE = 0.9
_LOGITS_BYTES = 2 * 10**9  # A chunk of logits, its softmax and its gradient take this much.
_CACHE_SHARE = 0.4  # The cache keeps spare room, and is copied when it grows.
_ROW_BYTES = 4 * 10**8  # This leaves room for each episode's recurrent states.
_MIN_EFFICIENT_PACK = 1024  # In smaller packs, launching kernels costs more than recomputing a layer does.
# Compiling takes some seconds, and saves about a millisecond in each pass.
_PASSES_TO_REPAY_COMPILING, _USUAL_TURN_TOKENS = 2**15, 256


def with_gpu_defaults(settings: TrainSettings, policy: Policy, processes: Processes) -> TrainSettings:
    """Derive the settings that the user has not chosen."""
    device = policy.model.device
    share = torch.cuda.get_per_process_memory_fraction(device)
    memory = int(share * torch.cuda.get_device_properties(device).total_memory)
    chosen = settings.to_flat(exclude_unset=True)
    each = processes.gather(lambda: [gpu_defaults(policy, memory, chosen.get("gradient_checkpointing"))])
    derived = min(
        each, key=lambda found: (not found["gradient_checkpointing"], *found.values())
    )  # All processes must make the same batches, so they take the most frugal result.
    return settings.replace(**derived | {"torch_compile": repays_compiling(settings)} | chosen)


def repays_compiling(settings: TrainSettings) -> bool:
    turn_tokens = min(settings.sampling.max_new_tokens, _USUAL_TURN_TOKENS)
    return settings.steps.max_steps * settings.rollout.max_turns * turn_tokens >= _PASSES_TO_REPAY_COMPILING


def gpu_defaults(policy: Policy, memory: int, checkpointing: bool | None = None) -> dict[str, int]:
    """Return settings for a GPU with this many bytes. A rollout and an update never hold memory together."""
    model, weights = policy.model, [local(weight) for weight in policy.parameters()]
    # A trained weight also has a gradient, and two moments in the optimiser.
    taken = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)
    spare = _USABLE_SHARE * memory - taken - _LOGITS_BYTES
    kept, checkpointed = _activation_bytes(model.config.get_text_config(), model.dtype.itemsize)
    if checkpointing is None:
        can_checkpoint = model.supports_gradient_checkpointing and not policy.is_sharded
        checkpointing = can_checkpoint and spare / kept < _MIN_EFFICIENT_PACK
    defaults = {
        "gradient_checkpointing": checkpointing,
        "pack_tokens": _power_of_two(spare / (checkpointed if checkpointing else kept), 256, 2**14),
        "rollout_batch_size": _power_of_two(spare / _ROW_BYTES, 32, 256),
    }
    if policy.fast and not policy.is_sharded:
        defaults["cache_tokens"] = _power_of_two(
            _CACHE_SHARE * spare / cache_bytes_per_token(policy), 2**13, 2**18
        )
    return defaults


def _activation_bytes(config: Any, itemsize: int) -> tuple[int, int]:
    """Estimate what the backward pass keeps for each token, without gradient checkpointing and with it.

    The update copes if this is too low.
    """
    layers, width = config.num_hidden_layers, config.hidden_size
    mlp_width = size if isinstance(size := getattr(config, "intermediate_size", None), int) else 4 * width
    layer = 16 * width + 7 * mlp_width
    return layers * layer * itemsize, (layers * 2 * width + layer) * itemsize


def _power_of_two(number: float, lowest: int, highest: int) -> int:
    return 1 << (int(min(max(number, lowest), highest)).bit_length() - 1)
