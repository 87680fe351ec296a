"""Writes trained weights under the published model's names, and in its files.

Tensors that training never loaded, such as a vision tower or a block for multi-token prediction, are copied.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ...config.seeds import keyed_seed
from ...models.forward.passes import Model
from ...models.loading.precision import rounded
from .published import editing

_INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# A text model's weights have other prefixes inside a multimodal model, and GPT-2's were published with none.
_PREFIXES = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")


def write_weights(model: Model, published: Path, out: Path, dtype: str) -> str:
    """Write the weights, and make config.json agree.

    Return their type, which for `auto` is the published one.
    """
    stored = _stored_tensors(published)
    embeddings = [
        kind for _, shape, kind in stored.values() if shape == model.get_input_embeddings().weight.shape
    ]
    is_half = any(kind != "float32" for kind in embeddings)
    with editing(out / "config.json") as config:
        parts = [config, *filter(None, [config.get("text_config")])]
        places = [(part, key) for part in parts for key in ("dtype", "torch_dtype") if part.get(key)]
        if dtype == "auto":
            candidates = [*(part[key] for part, key in places), *embeddings]
            dtype = next((str(kind) for kind in candidates if kind in _DTYPES.values()), "float32")
        for part, key in places or [(config, "torch_dtype")]:
            part[key] = dtype
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        if not is_tied and (len(embeddings) < 2 or any(part.get("tie_word_embeddings") for part in parts)):
            for part in parts:
                part["tie_word_embeddings"] = False
    trained = revert_weight_conversion(model, model.state_dict())
    if (files := _placed(trained, stored)) is None:
        _save_in_own_layout(model, out, getattr(torch, dtype))
        return dtype
    seeds: dict[int, int] = {}  # Tied weights must be rounded alike.
    index, total = {}, 0
    for file, replaced in files.items():
        tensors = load_file(published / file)
        for name, tensor in (tensors | replaced).items():
            # A model in half precision keeps its sensitive weights in float32.
            stays = not tensor.is_floating_point() or (
                is_half and name in stored and stored[name][2] == "float32"
            )
            seed = (
                seeds.setdefault(tensor.data_ptr(), keyed_seed(name))
                if name in replaced
                else keyed_seed(name)
            )
            tensors[name] = (
                (tensor if stays else rounded(tensor, getattr(torch, dtype), seed)).contiguous().clone()
            )
            index[name], total = file, total + tensors[name].nbytes
        save_file(tensors, out / file, {"format": "pt"})
    if (published / _INDEX_FILE).is_file():
        text = json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2)
        (out / _INDEX_FILE).write_text(text, "utf-8")
    return dtype


def _stored_tensors(published: Path) -> dict[str, tuple[str, torch.Size, str | None]]:
    """Return the file, the shape and the type of each published tensor. A quantised one has no type."""
    stored = {}
    for path in sorted(published.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                part = file.get_slice(name)
                stored[name] = path.name, torch.Size(part.get_shape()), _DTYPES.get(part.get_dtype())
    return stored


def _placed(
    trained: Mapping[str, Tensor], stored: Mapping[str, tuple[str, torch.Size, str | None]]
) -> dict[str, dict[str, Tensor]] | None:
    """Return the trained tensors by file and published name, or None if they do not all have a place."""
    names = {_PREFIXES.sub("", name): name for name in stored}
    files: dict[str, dict[str, Tensor]] = {file: {} for file, _, _ in stored.values()}
    left = {}
    for own_name, tensor in trained.items():
        if (name := own_name if own_name in stored else names.get(_PREFIXES.sub("", own_name))) is None:
            left[own_name] = tensor
            continue
        file, shape, kind = stored[name]
        if shape != tensor.shape or name in files[file] or (tensor.is_floating_point() and not kind):
            return None
        files[file][name] = tensor
    placed = {tensor.data_ptr() for tensors in files.values() for tensor in tensors.values()}
    untied = {name: tensor for name, tensor in left.items() if tensor.data_ptr() not in placed}
    if not files or any(not name.endswith("lm_head.weight") for name in untied):
        return None
    files[max(files)] |= untied
    return files


def _save_in_own_layout(model: Model, out: Path, dtype: torch.dtype) -> None:
    """Let transformers choose the names and write the configuration, as for a base that was quantised."""
    kept = [f".{name}." for name in model._keep_in_fp32_modules_strict or ()]
    for path, weight in model.named_parameters():
        if not any(name in f".{path}." for name in kept):
            weight.data = rounded(weight.data, dtype, keyed_seed(path))
    model.save_pretrained(out)
