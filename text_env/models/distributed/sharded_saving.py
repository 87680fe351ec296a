"""Saves a sharded model as a plain model folder. The main process holds a few layers at a time."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..shards import blocks_of, is_sharded
from .lockstep import Lockstep

FILE_BYTES = 2**28
"""A file is closed once it has this size. A layer is never split between two files."""


class ShardedSaver:
    """All processes create one. The main process then calls it inside `on_main`."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep, self._model = lockstep, lockstep.policy.model
        lockstep.actions["gather weights"] = self._gather

    def __call__(self, folder: Path) -> None:
        model = self._model
        if isinstance(model, PeftModel):
            names = [name for name, weight in model.named_parameters() if weight.requires_grad]
            model.save_pretrained(str(folder), state_dict=self._lockstep.jointly("gather weights", names))
            return
        model.save_pretrained(folder, state_dict={})
        files, index, size = self._plan_files(), dict[str, str](), 0
        for number, names in enumerate(files, 1):
            file = f"model{f'-{number:05}-of-{len(files):05}' * (len(files) > 1)}.safetensors"
            weights = revert_weight_conversion(model, self._lockstep.jointly("gather weights", names))
            save_file({name: t.contiguous() for name, t in weights.items()}, folder / file, {"format": "pt"})
            index |= dict.fromkeys(weights, file)
            size += sum(tensor.nbytes for tensor in weights.values())
            del weights
        if len(files) > 1:
            text = json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2)
            (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")

    def _plan_files(self) -> list[list[str]]:
        """Return the names in each file. A tied weight is stored once."""
        model, blocks = self._model, blocks_of(self._model)
        distinct = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        groups, sizes = defaultdict(list), defaultdict[str, int](int)
        for name, tensor in model.state_dict().items():
            if name in distinct:
                group = next((path for path in blocks if name.startswith(f"{path}.")), name)
                groups[group].append(name)
                sizes[group] += tensor.numel() * tensor.element_size()
        files: list[list[str]] = []
        size = FILE_BYTES
        for group, names in groups.items():
            if size >= FILE_BYTES:
                files, size = [*files, []], 0
            files[-1] += names
            size += sizes[group]
        return files

    def _gather(self, names: list[str]) -> dict[str, Tensor]:
        self._model.reshard()
        tensors: dict[str, Any] = self._model.state_dict()
        return {n: (tensors[n].full_tensor() if is_sharded(tensors[n]) else tensors[n]).cpu() for n in names}
