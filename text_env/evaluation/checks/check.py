"""Runs every check in order, and defines the check of the tools' schemas."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...config.settings import PlaySettings
from ...config.yaml_file import read_yaml
from ...errors import TextEnvError
from ...tasks.defaults import resolve
from ...tasks.task import Task
from . import exploits, lazy, model, repeats, splits
from .trial import Result, Trial

EPISODES, EXPLOIT_SECONDS = 16, 20.0
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def check(
    task: Task | str | Path,
    *,
    config: str | Path | None = None,
    episodes: int = EPISODES,
    exploit_seconds: float = EXPLOIT_SECONDS,
    **settings: Any,
) -> list[Result]:
    """Return a task's errors and warnings, as `text-env check` does. A test can assert that there are none.

    Args:
        task: A registered task's name, a .py file or a `Task`. A `Task` object cannot be loaded in another
            process, so the `process` check is skipped for it.
        config: A YAML file of settings.
        episodes: The number of episodes that each policy plays.
        exploit_seconds: How long to search for exploits. Confirming one takes extra time.
        **settings: Settings, named like the flags. With `model_name_or_path`, that model is tested too.

    Returns:
        The results. Each has the name of its `check`, a `status` of `error` or `warning`, and a `text`.
    """
    all_results = results(
        read_yaml(config) if config else {}, settings | {"task": task}, episodes, exploit_seconds
    )
    return [result for result in all_results if result.status in ("error", "warning")]


def results(
    recipe: Mapping[str, Any], flags: Mapping[str, Any], episodes: int, exploit_seconds: float
) -> Iterator[Result]:
    if episodes < 2:
        raise TextEnvError("--episodes must be at least 2.")
    if not exploit_seconds >= 0:
        raise TextEnvError("--exploit_seconds must be 0 or more.")
    task, settings = resolve(PlaySettings, recipe, flags)
    has_model = "model_name_or_path" in {*recipe, *flags}
    for name, member in task.members.items():
        for result in _run_checks(Trial(member, settings, episodes, has_model, name, exploit_seconds)):
            yield replace(result, text=f"{name}: {result.text}") if name else result


def _run_checks(trial: Trial) -> Iterator[Result]:
    reported_errors = set()

    def report(name: str, outcomes: Iterable[Result | TextEnvError]) -> Iterator[Result]:
        for outcome in outcomes:
            if isinstance(outcome, Result):
                yield outcome
            elif str(outcome) in reported_errors:
                yield Result(name, "skipped", "It hit an error that is reported above.")
            else:
                reported_errors.add(str(outcome))
                yield Result(name, "error", str(outcome))

    def run(check: Callable[[Trial], Iterator[Result]]) -> Iterator[Result | TextEnvError]:
        try:
            yield from check(trial)
        except TextEnvError as error:
            yield error

    # Reproducibility is checked first, before another check can change any state that episodes share.
    yield from report("repeats", run(repeats.check))
    yield from report("tools", run(_check_tools))
    # The splits and exploits checks stop on time, so how far they advance a policy's random generator
    # varies. The rewards are measured before either of them.
    reward_outcomes = list(run(lazy.check))
    yield from report("splits", run(splits.check))
    yield from report("rewards", reward_outcomes)
    yield from report("exploits", run(exploits.check))
    yield from report("window", run(model.check_window))
    yield from report("learning", run(model.check_learning))


def _check_tools(trial: Trial) -> Iterator[Result]:
    faults = []
    for name, tool in trial.tools.items():
        if not _NAME.fullmatch(name):
            text = f"'{name}' is not a valid tool name. Use ASCII letters, digits and _."
            faults.append(Result("tools", "error", text))
        try:
            json.dumps(tool.schema, allow_nan=False)
        except (TypeError, ValueError) as error:
            faults.append(Result("tools", "error", f"The schema of {name} is not JSON: {error}."))
        if not tool.description:
            text = f"{name} has no docstring, so the model is not told what it does. Add one."
            faults.append(Result("tools", "warning", text))
        for parameter, schema in tool.schema["properties"].items():
            if not schema.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"}:
                text = f"{name}'s argument {parameter} has no type hint, so it is not validated. Add one."
                faults.append(Result("tools", "warning", text))
    if not trial.tools and trial.task.simulation is not None and trial.task.program is None:
        yield Result("tools", "skipped", "The simulation has no tools. To add one, mark a method with @tool.")
    else:
        yield from faults or [
            Result("tools", "ok", f"Tools with valid schemas: {', '.join(trial.tools) or 'no tools'}.")
        ]
