"""Training from Python."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from ...config.layers import with_absolute_paths
from ...config.settings import TrainSettings
from ...config.yaml_file import read_yaml
from ...errors import TextEnvError
from ...evaluation.stored_splits import keep_splits
from ...models.distributed.processes import launched, launcher_settings
from ...runs.folder import Run
from ...runs.stored_settings import resumed_layer, run_to_resume, without_auto_dtype
from ...runs.writer import check_free
from ...tasks.defaults import resolve
from ...tasks.task import Task
from ..callbacks.callback import Callback
from .supplied import Supplied


@overload
def train(task: Task | str | Path | None = None, *, dry_run: Literal[True], **settings: Any) -> None: ...
@overload
def train(
    task: Task | str | Path | None = None, *, config: str | Path | None = None, **settings: Any
) -> Run: ...
def train(
    task: Task | str | Path | None = None,
    *,
    config: str | Path | None = None,
    model: Any = None,
    tokenizer: Any = None,
    peft_config: Any = None,
    callbacks: Sequence[Callback] | None = None,
    **settings: Any,
) -> Run | None:
    """Train a model on a task, as `text-env train` does, and return the run. A dry run returns None.

    Args:
        task: A `Task`, a registered task's name, or a .py file that defines `task`.
        config: A YAML file of settings.
        model: A transformers or peft model, which is trained in place. A name or a folder works too.
        tokenizer: The model's tokenizer. By default, it is loaded from where the model came from.
        peft_config: A `peft.LoraConfig`, in place of the `lora_` settings.
        callbacks: Instances of `Callback` subclasses.
        **settings: Settings, named like the flags. They override the file. The file overrides the settings
            of a resumed run, and those override the task's defaults. `algorithm` may be an `Algorithm`.

    Raises:
        TextEnvError: A setting, the task or one of its rewards is invalid.
    """
    started, home = time.monotonic(), Path.cwd()
    if model is not None and "model_name_or_path" in settings:
        raise TextEnvError("Pass either model or model_name_or_path, not both.")
    if isinstance(model, str | Path):
        settings["model_name_or_path"], model = model, None
    algorithm = None if isinstance(settings.get("algorithm", ""), str) else settings.pop("algorithm")
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
    supplied = Supplied(model, tokenizer, peft_config, algorithm, listed)
    settings |= supplied.as_settings(settings)
    layers = [read_yaml(config) if config else {}, settings if task is None else settings | {"task": task}]
    layers = list(map(with_absolute_paths, layers))
    requested = layers[0] | layers[1]
    resumed = run_to_resume(requested)
    if resumed:
        layers = [resumed_layer(resumed, requested), *map(without_auto_dtype, layers)]
    loaded_task, resolved = resolve(TrainSettings, *layers[:-1], launcher_settings(), layers[-1])
    if resumed:
        keep_splits(loaded_task, resumed.path, resolved.task_args, is_resumed=True)
    else:
        keep_splits(loaded_task, resolved.model.name_or_path)
    if not (resumed or resolved.run.dry_run or launched() > 1):
        check_free(resolved.run.output_dir)

    # These imports load torch, which is slow. They come last, so that a wrong setting is reported at once.
    if resolved.run.dry_run:
        from .dry_run import dry_run

        dry_run(loaded_task, resolved, supplied)
        return None
    from .stages import run_training

    return run_training(loaded_task, resolved, resumed, started, home, supplied)
