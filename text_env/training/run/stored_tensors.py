"""The optimiser's state and the reference model in a checkpoint, as one file or as FSDP2's shards.

Any number of processes can read either form. Shards are stored by `torch.distributed.checkpoint` as
safetensors, because its own format has a pickle in it.
"""

import warnings
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, distributed
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter

from ...models.distributed.collectives import gloo_group
from ...models.policy import Policy
from ...models.shards import is_sharded, shard_of
from ...runs.folder import TENSORS_FILE
from ..update.update import REFERENCE

SHARDS_FOLDER = "shards"
_FILE_BYTES = 2**27


def save_whole(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / TENSORS_FILE)


def save_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """All processes call this, and each writes its own files. If one fails, all raise an `OSError`."""
    tensors = tensors | {"sizes": torch.tensor([len(tensors), sum(t.numel() for t in tensors.values())])}
    # torch makes two copies of a file's contents in memory, so the files are kept small.
    ends = accumulate(t.numel() * t.element_size() // distributed.get_world_size() for t in tensors.values())
    files = {label: 1 + end // _FILE_BYTES for label, end in zip(tensors, ends, strict=True)}
    writer = HuggingFaceStorageWriter(str(folder / SHARDS_FOLDER), files, save_distributed=True)
    try:
        state_dict_saver.save(tensors, storage_writer=writer, process_group=gloo_group())
    except CheckpointException as error:
        raise OSError(_first_cause(error)) from None


def load(folder: Path, policy: Policy) -> dict[str, Tensor]:
    """Return the stored tensors by label. Each is sharded if the weight that it belongs to is."""
    if not (folder / SHARDS_FOLDER).is_dir():
        with safe_open(folder / TENSORS_FILE, "pt") as file:
            tensors = {}
            for label in file.keys():  # noqa: SIM118
                tensor, weight = file.get_tensor(label), _weight_of(label, policy)
                is_split = weight is not None and is_sharded(weight)
                tensors[label] = shard_of(tensor, policy.model.device) if is_split else tensor
            return tensors
    reader = HuggingFaceStorageReader(str(folder / SHARDS_FOLDER))
    stored: dict[str, Any] = dict(reader.read_metadata().state_dict_metadata)
    # torch would leave the rows of a missing file uninitialised, or take the tensor for a shorter one.
    sizes = torch.zeros(2, dtype=torch.long)
    if stored.pop("sizes", None):
        _read_into({"sizes": sizes}, reader)
    found = sum(chunk.sizes.numel() for entry in stored.values() for chunk in entry.chunks)
    if sizes.tolist() != [len(stored), found] or not stored:
        raise OSError(f"a file is missing from {SHARDS_FOLDER}/")
    tensors = {
        label: torch.empty(entry.size, dtype=entry.properties.dtype)
        if (weight := _weight_of(label, policy)) is None
        else torch.empty_like(weight, requires_grad=False)
        for label, entry in stored.items()
    }
    _read_into(tensors, reader)
    return tensors


def _read_into(tensors: dict[str, Tensor], reader: HuggingFaceStorageReader) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the process reads on its own.
            state_dict_loader.load(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise OSError(_first_cause(error)) from None


def _weight_of(label: str, policy: Policy) -> Tensor | None:
    """Return the weight that a tensor has the shape of, if it has."""
    key, _, name = label.partition("/")
    if key == "step":
        return None
    return (policy.model if key == REFERENCE else policy).get_parameter(name)


def _first_cause(error: CheckpointException) -> str:
    return str(next(iter(error.failures.values()))[0])
