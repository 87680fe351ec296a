"""The settings that a task needs in order to be played, and how they meet a run's or another task's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..config.layers import is_task_file
from ..config.settings import PlaySettings
from ..runs.trained import FORMAT_KEYS, FRAMING_KEYS
from .loading import file_hash
from .task import Task

DERIVED_LIMITS = "max_new_tokens", "max_tool_response"
"""Unless someone chooses these, they follow from the model's context window."""
_LARGEST_WINS = *DERIVED_LIMITS, "max_turns", "max_length", "tool_timeout", "max_failures"
_SMALLEST_WINS = "tool_concurrency", "rollout_batch_size"
_LIMITS = *_LARGEST_WINS, *_SMALLEST_WINS
_CHOICES = "tool_mode", "temperature", "top_k", "top_p"


def needs_of(task: Task) -> dict[str, Any]:
    """Return the task's defaults for limits, sampling and running its code. A run stores them."""
    return {key: task.defaults[key] for key in (*_LIMITS, *_CHOICES) if key in task.defaults}


def shared_defaults(tasks: Mapping[str, Task]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the defaults that suit all the tasks, and each task's value for a setting where none does."""
    stated = {name: task.defaults | _dialect_needed(task) for name, task in tasks.items()}
    shared, conflicts = {}, {}
    for key in dict.fromkeys(key for defaults in stated.values() for key in defaults):
        wanted = {name: defaults[key] for name, defaults in stated.items() if key in defaults}
        first, is_everyones = next(iter(wanted.values())), len(wanted) == len(tasks)
        agree = all(value == first for value in wanted.values())
        if key in _LIMITS and (is_everyones or key not in DERIVED_LIMITS):
            shared[key] = _safest(key, (defaults.get(key, _general(key)) for defaults in stated.values()))
        elif agree and (is_everyones or key in (*_CHOICES, *FORMAT_KEYS)):
            shared[key] = first
        elif key in (*_CHOICES, *FORMAT_KEYS) or key.startswith("judge_"):
            conflicts[key] = wanted
    return shared, conflicts


def with_needs(stored: Mapping[str, Any], task: Task, is_other: bool) -> dict[str, Any]:
    """Return a run's settings, with whatever `task` needs and the run's own task did not.

    If the task `is_other` than the run's, it also gets the general limits where the run's are tighter.
    """
    settings, earlier = dict(stored), stored.get("task_defaults") or {}
    general = {key: _general(key) for key in ("max_turns", "max_length", "tool_timeout")} if is_other else {}
    for key, value in (general | needs_of(task)).items():
        if is_other or key not in earlier or earlier[key] != value:
            settings[key] = _safest(key, [value, stored[key]]) if key in _LIMITS and key in stored else value
    if is_other:
        settings |= {key: task.defaults.get(key, _general(key)) for key in FRAMING_KEYS}
        settings |= {key: value for key, value in task.defaults.items() if key.startswith("judge_")}
    for key in DERIVED_LIMITS if is_other else ():
        if key not in task.defaults and key in settings:
            task.least_limits = task.least_limits | {
                key: max(settings.pop(key), task.least_limits.get(key, 0))
            }
    return settings


def is_other_task(stored: Mapping[str, Any], task: Task) -> bool:
    """Return whether a task is not the one that a run stored. A file that has moved is still the same."""
    old, new = stored.get("task"), task.origin and task.origin[0]
    if isinstance(old, str) and isinstance(new, str):
        if is_known_by_name(stored, task):
            return False
        if not (is_task_file(old) and is_task_file(new)):
            return True
    was, now = (
        [
            wording.get(key)
            for key in ("instructions", "prompt", "answer_keyword", "shared_tools", "simulated")
        ]
        for wording in (stored.get("wording") or {}, task.wording)
    )
    return was != now or stored.get("task_defaults", needs_of(task)) != needs_of(task)


def is_known_by_name(stored: Mapping[str, Any], task: Task) -> bool:
    """Return whether a task has the name that a run stored, or comes from a file with the same contents."""
    name = task.origin and task.origin[0]
    return bool(name) and (name == stored.get("task") or (file_hash(name) or "") == stored.get("task_hash"))


def _dialect_needed(task: Task) -> dict[str, str]:
    """A prompt that shows one dialect's calls would mislead a model that plays in another."""
    dialect = isinstance(task.prompt, str) and task.dialect_of_prompt
    return {"dialect": dialect} if dialect and "dialect" not in task.defaults else {}


def _general(key: str) -> Any:
    return PlaySettings.flat_fields()[key].default


def _safest(key: str, values: Iterable[Any]) -> Any:
    """None stands for no limit."""
    choose = min if key in _SMALLEST_WINS else max
    return choose(values, key=lambda value: math.inf if value is None else float(value))
