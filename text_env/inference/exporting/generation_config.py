"""The generation config, which makes other programs sample and stop as the run did."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .published import editing

_KEPT = "bos_token_id", "pad_token_id", "transformers_version"


def write_generation_config(out: Path, config: Mapping[str, Any], end_ids: Collection[int]) -> None:
    """transformers and vLLM read this file, and llama.cpp's converter copies its sampling."""
    with editing(out / "generation_config.json") as fields:
        first, kept = fields.get("eos_token_id"), {key: fields[key] for key in _KEPT if key in fields}
        order = first if isinstance(first, list) else [first]
        fields.clear()
        fields |= kept | {"do_sample": True, "repetition_penalty": 1.0} | sampling_of(config)
        if end_ids:
            fields["eos_token_id"] = sorted(end_ids, key=lambda token: (*order, token).index(token))


def sampling_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in ("temperature", "top_k", "top_p")} | {"min_p": 0.0}
