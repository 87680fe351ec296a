"""The model that a run started from: keeping it safe, finding it again, and noticing if it has changed.

A run that starts from another run's model gets its own links to those files, because the other run replaces
or prunes them when it is extended. `base/` then holds the full weights, and `start/` any adapter on them.
A model on the hub is pinned to its commit, which config.yaml and each saved adapter store.
"""

import hashlib
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..config.layers import absolute
from ..config.yaml_file import read_yaml
from ..errors import TextEnvError
from . import atomic
from .folder import BASE_FOLDER, CONFIG_FILE, START_FOLDER, STATE_FILE, TENSORS_FILE, Run, run_around
from .trained import SETTINGS_FILE

_ADAPTER_CONFIG = "adapter_config.json"
# An adapter's folder may also hold an optimiser's state or data, which are not needed to load it.
_MODEL_FILE = re.compile(
    r"(?:adapter|tokeniz|special_tokens|added_tokens|vocab|merges|chat_template|text_env|value_head).*|.*\.model"
)
_BLOCKS, _BLOCK_BYTES = 1024, 4096


def is_adapter(model: str) -> bool:
    """Whether `model` is a local folder with an adapter."""
    return Path(model, _ADAPTER_CONFIG).is_file()


def base_of(model: str, moved_to: str | None = None) -> str | None:
    """Return the base model of an adapter in a local folder, or None for any other model.

    Raises if that base is missing, or is not the one that the adapter was trained on.
    """
    folder = Path(model)
    if not is_adapter(model):
        return moved_to
    moved_to = moved_to and (str(absolute(moved_to)) if absolute(moved_to).is_dir() else moved_to)
    try:
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        base = moved_to or adapter["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise TextEnvError(f"Cannot read {folder / _ADAPTER_CONFIG}: {error!r}") from None
    if not moved_to and (pinned := run_around(folder) / BASE_FOLDER).is_dir():
        base = str(pinned.resolve())
    hint = "Pass --base_model with the folder or the name of the original model."
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        raise TextEnvError(
            f"{model} is an adapter for {base or 'an unnamed model'}, which is not there. {hint}"
        )
    if adapter.get("revision") and base == adapter.get("base_model_name_or_path") and not Path(base).is_dir():
        return str(base)  # That commit will be loaded.
    files = folder / SETTINGS_FILE, run_around(folder) / CONFIG_FILE
    stored = next((read_yaml(file) for file in files if file.is_file()), {})
    if expected := stored.get("base_fingerprint"):
        if fingerprint(base) not in (expected, None):
            raise TextEnvError(f"The weights in {base} are not those that {model} was trained on. {hint}")
    elif not moved_to and _is_in_a_run(base) and _is_newer(Path(base), folder / _ADAPTER_CONFIG):
        raise TextEnvError(f"{base} was written after {model}, so it may hold other weights now. {hint}")
    return str(base)


def starting_model(run: Run, moved_to: str | None = None) -> str:
    """Return the model that a run started from. Raise if its weights have changed since."""
    config, model = run.config, kept_model(run)
    if not is_adapter(model):
        model = moved_to if moved_to and moved_to != config["model_name_or_path"] else model
        if (expected := config.get("base_fingerprint")) and fingerprint(model) not in (expected, None):
            raise TextEnvError(
                f"The weights in {model} are not those that {run.path} started from. Pass --base_model with "
                "the folder of the original model."
            )
    return model


def kept_model(run: Run) -> str:
    """Return the run's own copy of its starting model, or else that model's folder, or its `NAME@COMMIT`."""
    config = run.config
    name, revision = config["model_name_or_path"], config.get("base_revision")
    if revision and not Path(name).is_absolute():
        name = f"{name.partition('@')[0]}@{revision}"
    return str(next(filter(Path.is_dir, (run.path / START_FOLDER, run.path / BASE_FOLDER)), name))


def pin(run: Run, model: str, base: str, revision: str | None) -> str:
    """Keep a starting model that may be replaced later. Return the place where its base weights now are."""
    if _is_in_a_run(base):
        atomic.link_folder(Path(base), run.path / BASE_FOLDER, skip=(STATE_FILE, TENSORS_FILE))
        base = str((run.path / BASE_FOLDER).resolve())
    folder = Path(model) if Path(model).is_dir() else _cached(model, _ADAPTER_CONFIG)
    if folder and is_adapter(str(folder)) and folder.resolve() != (run.path / START_FOLDER).resolve():
        _copy_adapter(folder, run.path / START_FOLDER, base, revision)
    return base


def _copy_adapter(source: Path, target: Path, base: str, revision: str | None) -> None:
    """Only a run's files can be linked, because another program may rewrite a file in place."""
    place = atomic.link_file if _is_in_a_run(str(source)) else shutil.copyfile
    config = json.loads((source / _ADAPTER_CONFIG).read_bytes())
    config |= {"base_model_name_or_path": base, "revision": revision}
    with atomic.writing(target) as partial:
        partial.mkdir()
        for file in filter(Path.is_file, source.iterdir()):
            if _MODEL_FILE.fullmatch(file.name) and file.name != _ADAPTER_CONFIG:
                place(file, partial / file.name)
        (partial / _ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def fingerprint(model: str, revision: str | None = None) -> str | None:
    """Return a hash of a model's weight files, or None if it has none on this machine.

    It reads 4 MB of each file, in evenly spaced blocks, so that a large model costs no more than a small one.
    """
    folder = Path(model) if Path(model).is_dir() else _cached(model, "config.json", revision)
    if folder is None:
        return None
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16] if files else None


def _is_in_a_run(model: str) -> bool:
    return run_around(Path(model)) != Path(model)


def _is_newer(first: Path, second: Path) -> bool:
    return first.stat().st_mtime > second.stat().st_mtime


def _cached(model: str, file: str, revision: str | None = None) -> Path | None:
    """Return the folder in the hub's cache that has one of a model's files, without contacting the hub."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The name is no valid name on the hub.
        if isinstance(found := try_to_load_from_cache(model, file, revision=revision), str):
            return Path(found).parent
    return None
