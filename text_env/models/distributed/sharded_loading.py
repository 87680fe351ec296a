"""Loads a model straight into FSDP2 shards, so that no process ever holds all of it."""

import ctypes
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...errors import TextEnvError
from ..forward.passes import Model
from ..loading.source import ModelSource
from ..shards import blocks_of, is_sharded, local, mesh_of

_M_MMAP_THRESHOLD = -3  # glibc returns a freed block to the system if it is larger than this option.


def load_sharded(
    source: ModelSource,
    dtype: str,
    device: torch.device,
    in_bfloat16: bool,
    prepare: Callable[[Model], Model],
) -> Model:
    """Load this process's shards. `prepare` may add an adapter, but it cannot read the base weights.

    An adapter must exist before `fully_shard` is called, and peft needs ordinary parameters. So while
    `prepare` runs, each parameter is a placeholder that takes no memory.
    """
    if platform.libc_ver()[0] == "glibc":  # Otherwise each gathered layer would leave a hole in the heap.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
    with reading_shards(device):
        model = source.load_base(dtype, torch.device("cpu"), in_4bit=False)
    if getattr(model, "is_quantized", False):
        raise TextEnvError(f"'{source.base}' is quantised, and --fsdp can shard only ordinary weights.")
    shards = _swap_in_placeholders(model)
    model = prepare(source.with_adapter(model, is_trainable=True) if source.is_adapter else model).eval()
    source.check_embeddings(model)
    if any(weight.isnan().any() for weight in model.parameters() if weight not in shards):
        raise TextEnvError("This adapter starts from a copy of base weights, which --fsdp never has whole.")
    if not (blocks := blocks_of(model)):
        raise TextEnvError(f"{model.config.model_type} models do not name their layers, which --fsdp needs.")
    # Autocast alone would keep a bfloat16 copy of every whole layer.
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh_of(device.type)} | (
        {"mp_policy": precision} if in_bfloat16 else {}
    )
    for block in blocks.values():
        _shard(block, shards, **options, reshard_after_forward=True)
    # The embeddings and the LM head stay gathered after a forward pass, as the logits are computed later.
    _shard(model, shards, **options, reshard_after_forward=False)
    model.unshard()  # `model.dtype` is then the type that it computes in.
    return model


@contextmanager
def reading_shards(device: torch.device) -> Iterator[None]:
    """Make `from_pretrained` read only this process's rows, as it does for a parameter that is a DTensor."""
    mesh = mesh_of(device.type)

    def as_shard(_module: nn.Module, _name: str, weight: Any) -> Any:
        if weight is None or not weight.is_meta or is_sharded(weight) or not weight.ndim:
            return None
        rows = weight.chunk(mesh.size())[mesh.get_local_rank() :]
        part = (rows[0] if rows else weight[:0]).detach()
        shard = DTensor.from_local(part, mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())
        return nn.Parameter(shard, weight.requires_grad)

    with register_module_parameter_registration_hook(as_shard), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DTensor random")  # Those values are replaced by the stored ones.
        yield


def _swap_in_placeholders(model: Model) -> dict[Tensor, Tensor]:
    """Return each placeholder's shard. A placeholder is all NaN, so whatever is computed from it shows."""
    placeholders: dict[Tensor, nn.Parameter] = {}
    for path, weight in list(model.named_parameters(remove_duplicate=False)):
        if not is_sharded(weight):
            raise TextEnvError(f"--fsdp cannot shard the weight {path}, which has the shape {weight.shape}.")
        if weight not in placeholders:
            numbers = torch.full((), torch.nan, dtype=weight.dtype).expand(weight.shape)
            placeholders[weight] = nn.Parameter(numbers, weight.requires_grad)
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, placeholders[weight])
    return {placeholder: local(weight) for weight, placeholder in placeholders.items()}


@torch.no_grad()
def _shard(module: Any, shards: dict[Tensor, Tensor], **options: Any) -> None:
    waiting = {name: weight for name, weight in module.named_parameters() if weight in shards}
    for weight in waiting.values():
        weight.data = torch.empty(weight.shape, dtype=weight.dtype)
    fully_shard(module, **options)
    # Each process's loss is already divided by the size of the whole minibatch, so gradients are summed.
    module.set_gradient_divide_factor(1)
    module.set_force_sum_reduction_for_comms(True)
    for name, weight in waiting.items():
        local(module.get_parameter(name)).copy_(shards.pop(weight))
        weight.data = weight.new_empty(0)
