"""Using the settings that a run has stored, to play or resume it. The folder may come from a stranger."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.layers import RUN_KEYS, absolute, is_same_task
from ..config.secrets import HIDDEN, without_secrets
from ..config.settings import EvalSettings, TrainSettings
from ..errors import TextEnvError, warn
from .folder import CONFIG_FILE, Run, run_around
from .migrations import working_directory
from .writer import versions

_MACHINE_KEYS = "device", "num_threads", "output_dir", "working_directory"
_PATH_OPTION = re.compile("path|dir|folder|file|root|data|source|corpus|sector|db", re.IGNORECASE)
_UNTRUSTED_KEYS = (
    *("endpoint", "endpoint_model", "endpoint_key_variable"),
    *("judge_endpoint", "judge_key_variable", "trust_remote_code", "base_model"),
    *("character_endpoint", "character_key_variable"),
    *("use_vllm", "vllm_server_base_url", "vllm_weights_dir"),
)
# A resumed run cannot change these, because its weights, optimiser state and curriculum depend on them.
_FIXED_KEYS = (
    "critic_hidden_size",
    *("model_name_or_path", "use_peft", "lora_r", "lora_alpha", "lora_target_modules"),
    *("load_in_4bit", "algorithm", "curriculum"),
    *(name for name in TrainSettings.flat_fields() if name.startswith("warm_start")),
)


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored settings that are safe to use on another machine.

    That leaves out hardware, addresses, names of API keys, permission to run code, and unknown settings.
    """
    known = {*TrainSettings.flat_fields(), *EvalSettings.flat_fields(), *RUN_KEYS}
    if unknown := [str(key) for key in config if key not in known]:
        message = f"Ignoring stored settings that this text-env does not know: {', '.join(unknown)}."
        warn(message)
    safe = known - {*_MACHINE_KEYS, *_UNTRUSTED_KEYS}
    return {key: value for key, value in config.items() if key in safe}


def stored_settings(
    config: Mapping[str, Any], folder: Path, chosen: Mapping[str, Any], judged: bool = True
) -> dict[str, Any]:
    """Return the layer of settings that the user's `chosen` ones override.

    With `judged`, a run that had a judge at an endpoint needs that address to be passed again.
    """
    check_task(config, folder, chosen)
    if judged and config.get("judge_endpoint") and not chosen.keys() & {"judge_endpoint", "judge_model"}:
        raise TextEnvError(
            f"{folder} was judged at {config['judge_endpoint']}, and a stored address is never contacted. "
            "Pass --judge_endpoint, with any --judge_key_variable; or --judge_model none."
        )
    if judged and config.get("character_endpoint") and "character_endpoint" not in chosen:
        raise TextEnvError(
            f"The characters of {folder} were served at {config['character_endpoint']}, and a stored address "
            "is never contacted. Pass --character_endpoint, with any --character_key_variable."
        )
    return portable(config) | {"task_args": task_args_of(config, folder)}


def check_task(config: Mapping[str, Any], folder: Path, chosen: Mapping[str, Any]) -> None:
    """Raise if it is not safe, or not possible, to load the stored task."""
    if "task" in config and "task" in chosen and not is_same_task(config["task"], chosen["task"]):
        return  # The stored options are dropped with the stored task.
    for name, value in config["task_args"].items():
        again = f"Pass it again: --task_args {name}={without_secrets(value, name)}"
        if name not in (chosen.get("task_args") or {}):
            if HIDDEN in str(value):
                raise TextEnvError(
                    f"The task option {name} has a password or a key, which was not stored. {again}"
                )
            if re.match("https?://", str(value), re.IGNORECASE):
                raise TextEnvError(f"A stored address is never contacted. {again}")
    if "task" in chosen:
        return
    if (task := config.get("task")) is None:
        raise TextEnvError(
            f"{folder} names no task file: it is an export, or came from a Task object. Pass --task, "
            "with any --task_args."
        )
    if str(task).endswith(".py") and Path(task).resolve().is_relative_to(
        (run := run_around(folder)).resolve()
    ):
        raise TextEnvError(f"No code is run from inside {run}. If you trust it, pass --task {task}.")


def run_to_resume(chosen: Mapping[str, Any]) -> Run | None:
    """Return the run that the settings ask to resume, or None if a new run should start."""
    if (named := chosen.get("resume_from_checkpoint")) is None or str(named).lower() in ("none", "false"):
        return None
    folder = chosen.get("output_dir")
    if str(named).lower() in ("auto", "true"):
        if not folder:
            raise TextEnvError(
                "--resume_from_checkpoint auto starts or continues --output_dir, so it needs one."
            )
        return Run.open(folder) if Path(folder, CONFIG_FILE).exists() else None
    path = absolute(getattr(named, "path", named))
    run = Run.open(path.parents[1] if path.parent.name == "checkpoints" else path)
    if path != run.path and [path.name] != [run.checkpoint(step).name for step in run.checkpoints[-1:]]:
        raise TextEnvError(
            f"A run resumes from its last checkpoint, or its later steps would be lost. Pass {run.path}, or "
            f"start a new run with --model_name_or_path {path}."
        )
    if folder and Path(folder).resolve() != run.path.resolve():
        raise TextEnvError(f"A run resumes in its own folder, {run.path}, and not in --output_dir {folder}.")
    return run


def resumed_layer(run: Run, chosen: Mapping[str, Any]) -> dict[str, Any]:
    config = run.config
    if "max_steps" not in config:
        raise TextEnvError(f"{run.path} contains an evaluation, so there is no training to resume.")
    # If the user names the task again, perhaps at a new path, its stored options still apply.
    same_task = {"task": chosen["task"]} if "task" in chosen else {}
    kept = {key: config[key] for key in (*_MACHINE_KEYS[:2], "use_vllm") if key in config}
    return stored_settings(config | same_task, run.path, chosen) | kept


def without_auto_dtype(layer: Mapping[str, Any]) -> dict[str, Any]:
    """A run resolves `auto` when it starts. Repeating its command must not change that choice."""
    return {key: value for key, value in layer.items() if (key, value) != ("dtype", "auto")}


def changed_settings(run: Run, settings: TrainSettings) -> dict[str, Any]:
    """Return the new value of each setting that has changed since the run stopped. Raise if one must not."""
    config, now = run.shareable_config, without_secrets(settings.to_stored())
    config["task_args"] = without_secrets(task_args_of(config, run.path))
    changed = {
        key: value for key, value in now.items() if config.get(key, value) != value and key != "output_dir"
    }
    for key in changed.keys() & _FIXED_KEYS if run.checkpoints else ():
        if key in settings.to_flat(exclude_unset=True):
            hint = " If the model has moved, pass its new place as --base_model." * (
                key == "model_name_or_path"
            )
            raise TextEnvError(
                f"{run.path} has {key} {config[key]}, which cannot change to {now[key]} midway.{hint}"
            )
    return changed


def describe_changes(run: Run, changed: Mapping[str, Any]) -> list[str]:
    """Describe the `changed` settings, and any library that has another version now."""
    config = run.shareable_config
    libraries = {name: new for name, new in versions().items() if config["versions"].get(name, new) != new}
    before = config | config["versions"]
    notes = [f"{key} from {before[key]} to {value}" for key, value in {**changed, **libraries}.items()]
    if "kl_coef" in changed and not config["kl_coef"]:
        notes.append(
            "the reference model, which is the model as it is now, or the base model if the adapter was new"
        )
    return notes


def task_args_of(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the stored task options. A path relative to another working directory becomes absolute."""
    home, options = working_directory(config, run_around(folder)), dict(config["task_args"])
    return options if home == Path.cwd() else dict(_relocated(options, "", home))


def _relocated(value: Any, name: str, home: Path) -> Any:
    if isinstance(value, dict):
        return {key: _relocated(item, str(key), home) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, name, home) for item in value]
    if not isinstance(value, str) or not value:
        return value
    # A bare word, as in split=train, may be an ordinary value that happens to name a folder.
    may_be_path = re.search(r"\w[/\\]|[/\\]\w|[\w*]\.\w", value) or _PATH_OPTION.search(name)
    exists = os.path.exists(home / value) or ("*" in value and glob.glob(value, root_dir=home))  # noqa: PTH110, PTH207
    return str(home / value) if may_be_path and exists else value
