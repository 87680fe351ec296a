"""The settings that a trained model carries, which it is played with wherever it is named."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.groups import DialectSettings, SamplingSettings
from .migrations import read_config

SETTINGS_FILE = "text_env.yaml"
"""The copy of a run's settings in each of its saved models."""
BASE_TEMPLATE_FILE = "base_chat_template.json"
"""The base model's chat template, in an export."""
SPLITS_FILE = "splits.json"
"""The record of the data's splits, in a run folder or an export."""
FORMAT_KEYS = tuple(field.alias or name for name, field in DialectSettings.model_fields.items())
"""The settings that decide how a model is prompted and read."""
PLAY_KEYS = *SamplingSettings.model_fields, "max_turns", "max_length", "max_tool_response", "history"
"""The settings that decide how it samples, and how long it may go on."""
FRAMING_KEYS = "constrain", "history"
"""Those among them that suit only the task that it was trained on."""
SCRATCH_KEY = "text_env_from_scratch"
"""It marks the config.json of a model from `text-env scratch`."""
PRECISION_KEYS = "dtype", "load_in_4bit"
"""The settings that decide how its weights are stored."""


def config_of(model: Any) -> dict[str, Any]:
    """Return the settings that a run saved with a model. Any other model has none."""
    return read_config(file) if (file := file_of(model, SETTINGS_FILE)) else {}


def ancestors(name: str, revision: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield a model, the one that its run started from, and so on, up to an export or a published model."""
    seen = set()
    while name not in seen:
        seen.add(name)
        yield name, revision
        if not Path(name).is_dir() or file_of(name, BASE_TEMPLATE_FILE) or not (stored := config_of(name)):
            return
        name, revision = stored["model_name_or_path"], stored.get("base_revision")
        name = name.partition("@")[0] if revision else name


def scratch_notes(model: Any) -> dict[str, Any] | None:
    """Return what `text-env scratch` has noted of a model's task. Any other model has no such notes."""
    with suppress(OSError, ValueError, TypeError, LookupError):  # Loading the model reports a damaged file.
        return dict(json.loads(Path(model, "config.json").read_bytes())[SCRATCH_KEY])
    return None


def file_of(model: Any, name: str, revision: str | None = None) -> Path | None:
    """Return a file of a model in a folder or on the hub, or None if there is no such file."""
    if not model or not isinstance(model, str | Path):
        return None
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):  # Loading the model reports a wrong name.
        return Path(hf_hub_download(str(model), name, revision=revision))
    return None


def only(keys: tuple[str, ...], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def precision_of(model: str) -> dict[str, Any]:
    """Return the precision settings of a folder that a run saved. Any other model has none."""
    return only(PRECISION_KEYS, config_of(model)) if Path(model).is_dir() else {}
