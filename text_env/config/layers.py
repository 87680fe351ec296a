"""Merging layers of flat settings, such as a task's defaults, a stored run, a YAML file and flags."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import TextEnvError
from .groups import is_cispo
from .settings import DEFAULT_LEARNING_RATES, EvalSettings, PlaySettings, TrainSettings
from .trl_names import unknown_setting

Layer = Mapping[str, Any]
RUN_KEYS = (
    "format_version",
    "versions",
    "tools",
    "tool_definitions",
    "wording",
    "working_directory",
    "task_hash",
    "task_defaults",
    "split_version",
    "rules_version",
    "base_fingerprint",
    "base_revision",
)
"""The keys of a run's config.yaml that are not settings."""


def merge_layers(layers: Iterable[Layer], kind: type[PlaySettings]) -> dict[str, Any]:
    """Merge layers, where later ones win. The result always has `task_args`.

    Training settings are accepted for every `kind`, so that one YAML file serves every command.
    """
    known = TrainSettings.flat_fields().keys() | kind.flat_fields().keys()
    stored_only = {*RUN_KEYS, *EvalSettings.flat_fields()}
    merged: dict[str, Any] = {"task_args": {}}
    for layer in layers:
        for key in layer:
            if key not in known and not (is_stored(layer) and key in stored_only):
                raise unknown_setting("setting", str(key), TrainSettings.flat_fields())
        task_args = layer.get("task_args") or {}
        if not isinstance(task_args, Mapping):
            raise TextEnvError(f"`task_args` must map options to values, but is {task_args!r}.")
        # A layer that names another task drops the options of the earlier task.
        if "task" not in merged or is_same_task(layer.get("task", merged["task"]), merged["task"]):
            task_args = {**merged["task_args"], **task_args}
        # A stored learning rate may be only the default for the stored use_peft, which this layer replaces.
        default_rate = DEFAULT_LEARNING_RATES.get(merged.get("use_peft"))
        if "use_peft" in layer and is_stored(merged) and merged.get("learning_rate") == default_rate:
            merged["learning_rate"] = None
        # cispo's epsilon_high is a ratio, and any other loss's is a clip range.
        if is_stored(merged) and is_cispo(merged) != is_cispo({**merged, **layer}):
            merged["epsilon_high"] = None
        earlier, later = merged.get("chat_template_kwargs"), layer.get("chat_template_kwargs")
        merged |= {**layer, "task_args": task_args}
        if isinstance(earlier, Mapping) and isinstance(later, Mapping):
            merged["chat_template_kwargs"] = {**earlier, **later}
    return merged


def is_stored(layer: Layer) -> bool:
    """Whether a layer comes from a run's config.yaml, which lists even the settings that nobody chose."""
    return "format_version" in layer


def is_task_file(reference: str) -> bool:
    """Whether a task is given as a Python file, and not by its registered name."""
    return reference.endswith(".py")


def absolute_task(task: Any) -> Any:
    """Make the path of a task file absolute, so that a run can be evaluated from any folder."""
    return (
        str(Path(task).expanduser().resolve())
        if isinstance(task, str | Path) and is_task_file(str(task))
        else task
    )


def is_same_task(first: Any, second: Any) -> bool:
    return bool(absolute_task(first) == absolute_task(second))


def absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def with_absolute_paths(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings whose `output_dir` is absolute, and whose `~` is expanded in a warm start's source."""
    # This comes before any task code runs, because that may change the directory.
    paths = {key: value for key, value in layer.items() if value and isinstance(value, str | Path)}
    changes = {key: str(absolute(paths[key])) for key in paths.keys() & {"output_dir"}}
    changes |= {key: str(Path(paths[key]).expanduser()) for key in paths.keys() & {"warm_start"}}
    return {**layer, **changes}
