"""Chooses where an episode's task code runs, and decides how a task gets into worker processes."""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ....config.groups import RolloutSettings
from ....config.requests import request_defaults
from ....errors import TextEnvError
from ....records.episode import Problem
from ....tasks.loading import file_hash, load_task
from ....tasks.task import Task, without_data
from ..task_code import ProcessCode, TaskCode, ThreadCode
from .thread import ThreadWorker

_POOLS = WeakKeyDictionary[Task, Any]()


def code_for(task: Task, problem: Problem, settings: RolloutSettings) -> TaskCode:
    """Return the handle for one episode. Worker processes last as long as `task` does."""
    if settings.tool_mode == "thread":
        # A program waits for the rollout, so it cannot share the rollout's thread.
        member = task.for_problem(problem)
        threaded = settings.tool_timeout is not None or member.program is not None
        # Beside a program, calls run on a pool. A paused one must go on where it began.
        threaded |= task.has_program and bool(member.characters)
        return ThreadCode(ThreadWorker(threaded), settings.tool_timeout)
    from .process import ProcessPool, ProcessWorker

    if task not in _POOLS:
        _POOLS[task] = ProcessPool(_loader(task))
    return ProcessCode(ProcessWorker(_POOLS[task]), settings.tool_timeout)


def _loader(task: Task) -> Callable[[], Task]:
    """Return a function that gives a worker process the task, without its data.

    A task that has a name or a file is imported by each process, so its module may hold things that cannot
    be pickled, such as a database connection.
    """
    if task.origin is not None:
        return partial(_import, *task.origin, file_hash(task.origin[0]))
    return partial(copy, task.for_worker())


def _import(
    reference: str, options: Mapping[str, Any], requests: Mapping[str, Any], expected_hash: str | None
) -> Task:
    if file_hash(reference) != expected_hash:
        raise TextEnvError(f"{reference} was edited while it was in use, and a new worker process needs it.")
    if expected_hash is not None:
        _lighten_star_import(Path(reference).read_bytes())
    with without_data(), request_defaults(requests):
        return load_task(reference, dict(options))


def _lighten_star_import(source: bytes) -> None:
    """Keep `from text_env import *` from loading torch in every worker unless the task needs that."""
    package = vars(sys.modules["text_env"])
    package["__all__"] = [
        name
        for name, module in package["_MODULES"].items()
        if not module.startswith(("legacy.", "algorithms.", "inference.export")) or name.encode() in source
    ]
