"""Training from Python."""

from pathlib import Path
from typing import Any

from .runs.folder import Run, check_free
from .settings import Settings, read_yaml, resolve
from .tasks.task import Task


def train(task: Task | str | Path | None = None, *, config: str | Path | None = None, **settings: Any) -> Run:
    """Train a model on a task, as `text-env train` does, and return the run.

    Args:
        task: A `Task`, a registered task's name, or a .py file that defines `task`.
        config: A YAML file of settings.
        **settings: Under the flags' names. They beat the file, which beats the task's defaults.

    Raises:
        TextEnvError: A setting, the task or one of its rewards is at fault.
    """
    given = settings if task is None else settings | {"task": task}
    loaded, resolved = resolve(Settings, read_yaml(config) if config else {}, given)
    check_free(resolved.output_dir)

    from .training.job import run_job  # late, so that a wrong setting need not wait for torch

    return run_job(loaded, resolved)
