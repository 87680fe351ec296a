"""Loading the task that the settings name, and filling in the settings from its and the model's defaults."""

from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from ..config.algorithm_options import check_algorithm_options, implied_algorithm
from ..config.implied import implied_defaults, replacing_turns
from ..config.layers import Layer, absolute_task, is_same_task, is_stored, merge_layers
from ..config.requests import request_defaults
from ..config.settings import PlaySettings, TrainSettings
from ..config.unused import unused_settings
from ..errors import TextEnvError, warn
from ..runs.migrations import with_earlier_defaults
from ..runs.trained import (
    FORMAT_KEYS,
    FRAMING_KEYS,
    PLAY_KEYS,
    PRECISION_KEYS,
    config_of,
    only,
    scratch_notes,
)
from .characters import checked_characters
from .loading import load_task
from .needs import DERIVED_LIMITS, is_other_task, with_needs
from .task import Task

_MODEL_KEYS = "model_name_or_path", "base_model", "teacher_model"
_REQUEST_KEYS = "endpoint_timeout", "endpoint_retries", "endpoint_concurrency"
AnySettings = TypeVar("AnySettings", bound=PlaySettings)


def resolve(kind: type[AnySettings], *layers: Layer) -> tuple[Task, AnySettings]:
    """Return the task and the validated settings. Later layers win, and all win over the task's defaults."""
    layers = tuple(
        with_earlier_defaults(layer) if is_stored(layer) else replacing_turns(layer) for layer in layers
    )
    merged, fields = merge_layers(layers, kind), kind.flat_fields()
    reference = merged.get("task", fields["task"].default)
    if not isinstance(reference, Task | str | Path):
        raise TextEnvError(f"`task` must be a Task, a task's name or a .py file, but is {reference!r}.")
    if isinstance(reference, Task):
        merged["task"] = None
    else:
        reference = merged["task"] = str(absolute_task(reference))
    for key in merged.keys() & _MODEL_KEYS:  # This comes first, as a task's file may change the directory.
        merged[key] = _absolute_if_folder(merged[key])
    for key in merged.keys() & {"characters", "eval_characters"}:
        merged[key] = checked_characters(key, merged[key])
    requests = {key: merged[key] for key in merged.keys() & _REQUEST_KEYS}
    with request_defaults(requests) as endpoints:
        task = load_task(reference, merged["task_args"])
    task.origin = None if isinstance(reference, Task) else (reference, merged["task_args"], requests)
    run = next(filter(is_stored, layers), {})
    chosen = {key for layer in layers if not is_stored(layer) for key in layer}
    model = _absolute_if_folder((task.defaults | merged).get("model_name_or_path"))
    is_the_runs_start = str(model) == run.get("model_name_or_path")
    trained = {} if is_the_runs_start else config_of(model)
    if run:
        merged = _from_run(task, run, merged, chosen, not is_same_task(run.get("task"), reference))
    if trained:
        merged = _from_model(task, trained, merged, chosen)
    for key in task.defaults.keys() & {"task", "task_args"}:
        raise TextEnvError(
            f"A task's defaults cannot contain {key}. Give each option a default where it is defined."
        )
    implied = [{**layer, **implied_algorithm(layer)} for layer in (replacing_turns(task.defaults), merged)]
    values = merge_layers(implied, kind)
    values = implied_defaults(values, scratch_notes(model), task.only_decides) | values
    values = {key: value for key, value in values.items() if key in fields}
    values |= {key: _absolute_if_folder(values[key]) for key in values.keys() & _MODEL_KEYS}
    if values.get("use_peft") is not False:  # Training all weights needs them in float32.
        values |= {key: value for key, value in only(PRECISION_KEYS, trained).items() if key not in merged}
    _check_conflicts(task, values)
    settings = kind.from_flat(values)
    if isinstance(settings, TrainSettings):
        # A recipe's options for its own algorithm are dropped with that algorithm.
        name = settings.algorithm.name
        current = (layer for layer in layers if not is_stored(layer) and layer.get("algorithm", name) == name)
        check_algorithm_options(settings.algorithm, {key for layer in current for key in layer})
    for message in unused_settings(settings, chosen, task_has_endpoint=bool(endpoints)):
        warn(message)
    return task, settings


def as_trained(
    model: str, task: Task, settings: AnySettings, chosen: Collection[str]
) -> tuple[Task, AnySettings]:
    """Return the task and the settings for a second model, which plays in its own format.

    It gets at least the limits that it was trained with. What the user has `chosen` applies to both models.
    """
    task, trained, values = copy(task), config_of(model), settings.to_flat(exclude_unset=True)
    stated = only(tuple(chosen), values)
    values = {key: value for key, value in values.items() if key not in FORMAT_KEYS}
    values |= only(FORMAT_KEYS, task.defaults) | _format_of(trained, task, stated)
    for key in ("max_turns", *DERIVED_LIMITS) if trained else ():
        values[key] = max(trained[key], values.get(key, 0))
    values |= only(FRAMING_KEYS, trained)
    if trained and values.get("max_length"):
        values["max_length"] = trained["max_length"] and max(trained["max_length"], values["max_length"])
    return task, settings.from_flat(values | stated)


def _format_of(trained: Layer, task: Task, stated: Layer) -> dict[str, Any]:
    """Return a model's format, and give the task its wording, unless the user asks for another dialect."""
    if not trained or stated.get("dialect", trained.get("dialect")) != trained.get("dialect"):
        return {}
    task.keep_wording(trained.get("wording"))
    return only(FORMAT_KEYS, trained)


def _from_run(
    task: Task, run: Layer, merged: dict[str, Any], chosen: Collection[str], is_renamed: bool
) -> dict[str, Any]:
    """A run keeps its settings, even if its task's defaults change. Another task gets what it needs."""
    task.keep_wording(run.get("wording"))
    is_other = is_renamed and is_other_task(run, task)
    if not is_other and merged["task_args"] == run.get("task_args", {}):
        return merged
    return with_needs(merged, task, is_other) | only(tuple(chosen), merged)


def _from_model(
    task: Task, trained: Layer, merged: dict[str, Any], chosen: Collection[str]
) -> dict[str, Any]:
    """A trained model keeps its format. It also keeps its sampling and limits, unless a run supplies them."""
    carried = _format_of(trained, task, only(tuple(chosen), merged))
    if not is_stored(merged):
        playing = only((*PLAY_KEYS, "task_defaults"), trained)
        carried |= only(PLAY_KEYS, with_needs(playing, task, is_other_task(trained, task)))
    stated = merge_layers([carried, {k: merged[k] for k in carried if k in chosen}], PlaySettings)
    return merged | only(tuple(carried), stated)


def _check_conflicts(task: Task, values: Mapping[str, Any]) -> None:
    for key, wanted in task.conflicts.items():
        has_effect = key == "judge_model" or values.get("judge_model") or not key.startswith("judge_")
        if key not in values and has_effect:
            raise TextEnvError(
                f"The tasks of the mix do not agree on {key}: "
                f"{', '.join(f'{name} asks for {value!r:.40}' for name, value in wanted.items())}. "
                f"Choose one value for all of them, with --{key} or in the mix's `defaults`."
            )


def _absolute_if_folder(model: Any) -> Any:
    is_folder = model and isinstance(model, str | Path) and (path := Path(model).expanduser()).is_dir()
    return path.resolve() if is_folder else model
