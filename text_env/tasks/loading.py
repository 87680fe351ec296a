"""Loads a task from its registered name or its file, and applies its options."""

import copy
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoints, entry_points
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..config.layers import is_task_file
from ..config.secrets import remember_secrets
from ..config.seeds import keyed_seed
from ..config.yaml_file import Unquoted
from ..errors import TextEnvError, unknown, users_code
from .task import Task
from .tools.tool import BadArguments, Tool, wrap

_JSON_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}


def registered() -> EntryPoints:
    return entry_points(group="text_env.tasks")


def load_task(reference: str | Task, options: dict[str, Any]) -> Task:
    """Return the task with its options applied.

    A name or a file can refer to a `Task`, whose simulation receives the options, or to a function that
    receives the options and returns a `Task`.

    Each `Unquoted` value in `options` is replaced by what the task takes it for, so that a run stores that.
    """
    remember_secrets(options)
    found = reference if isinstance(reference, Task) else _find(reference)
    if isinstance(found, Task):
        if found.simulation is None:
            if options:
                raise unknown("task option", next(iter(options)), [])
            return copy.copy(found)
        task = copy.copy(found)
        task.simulation = _with_options(found.simulation, options) if options else found.simulation
        return task
    with users_code(f"Task '{reference}'"):
        task = _with_options(found, options)() if callable(found) else found
    if not isinstance(task, Task):
        raise TextEnvError(
            f"`task` in {reference} must be a text_env.Task or a function that returns one, "
            f"not {type(task).__name__}."
        )
    return copy.copy(task)  # The function may return the same task each time, and the caller changes it.


def describe(name: str) -> list[str]:
    """Return the lines that describe a task: its purpose, its options, its levels and scripted policies."""
    found = _find(name)
    factory = found.simulation if isinstance(found, Task) else found
    lines = []
    if factory is not None:
        wrapped = wrap(factory, name)
        lines += wrapped.description.splitlines()[:1]
        for option, schema in wrapped.schema["properties"].items():
            kind = wrapped.kinds(option)[0]
            values = "|".join(map(str, kind.get("enum", ()))) or kind.get("type", "value").upper()
            default = "" if schema.get("default") is None else f" [{schema['default']}]"
            lines.append(f"{option}={values}  {' '.join(schema.get('description', '').split())}{default}")
    task = load_task(name, {})
    for label, names in ("levels", task.levels), ("policies", task.policies):
        lines += [f"{label}: {', '.join(names)}"] if names else []
    return lines


def _with_options(factory: Callable[..., Any], options: dict[str, Any]) -> Callable[[], Any]:
    wrapped = wrap(factory, "task")
    for name in options:
        if name not in wrapped.parameters:
            raise unknown("task option", name, wrapped.parameters)
        options[name] = _as_declared(options[name], wrapped.schema["properties"][name], wrapped.schema)
    try:
        return wrapped.bind({name: _parse_option(wrapped, name, value) for name, value in options.items()})
    except BadArguments as error:
        raise TextEnvError(f"A task option has an invalid value: {error}.") from None


def _as_declared(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """Read each unquoted YAML value as text where the schema asks for text, and else as YAML does."""
    kinds = [
        root.get("$defs", {}).get(kind.get("$ref", "").rpartition("/")[2], kind)
        for kind in (schema.get("anyOf", [schema]) if isinstance(schema, dict) else ())
    ]
    merged = {key: part for kind in kinds for key, part in kind.items()}
    if type(value) is list and _holds_unquoted(value):
        items = chain(merged.get("prefixItems", ()), repeat(merged.get("items")))
        return [_as_declared(item, kind, root) for item, kind in zip(value, items, strict=False)]
    if type(value) is dict and _holds_unquoted(value):
        fields, others = merged.get("properties", {}), merged.get("additionalProperties")
        return {key: _as_declared(item, fields.get(key, others), root) for key, item in value.items()}
    if not isinstance(value, Unquoted):
        return value
    # An option without a type hint has the type of its default.
    types = [kind.get("type", _JSON_TYPES.get(type(kind.get("default")))) for kind in kinds]
    is_text = "string" in types and _JSON_TYPES.get(type(value.value)) not in filter(None, types)
    return str(value) if is_text else value.value


def _holds_unquoted(value: Any) -> bool:
    """A program may pass its own list or dict as an option. That one must not be replaced by a copy."""
    if isinstance(value, list | dict):
        return any(map(_holds_unquoted, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Unquoted)


def _parse_option(factory: Tool, name: str, value: Any) -> Any:
    """Convert an option's command-line text in the two cases that the validator does not handle.

    "none" and "null" become None if the parameter allows it. A parameter without a type hint gets a number
    or a boolean if its default is one.
    """
    if not isinstance(value, str):
        return value
    parameter = factory.signature.parameters[name]
    if value.lower() in ("none", "null") and (
        parameter.default is None or {"type": "null"} in factory.kinds(name)
    ):
        return None
    if parameter.annotation is not parameter.empty or not isinstance(parameter.default, int | float):
        return value
    is_bool = isinstance(parameter.default, bool)
    try:
        return TypeAdapter(bool if is_bool else int | float).validate_python(value)
    except ValidationError:
        raise BadArguments(f"{name} must be {'true or false' if is_bool else 'a number'}") from None


def _find(reference: str) -> Any:
    if is_task_file(reference):
        return _from_file(Path(reference))
    if reference not in registered().names:
        error = unknown("task", reference, registered().names)
        raise TextEnvError(f"{error} To use your own task, pass the path of its .py file.")
    with users_code(f"Loading task '{reference}'"):
        return registered()[reference].load()


def _from_file(path: Path) -> Any:
    if not path.is_file():
        raise TextEnvError(f"The task file {path} does not exist.")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # The task file may import other files from its folder.
    # The module's name is a hash of its path, so that a task file called `random.py` cannot replace `random`.
    spec = importlib.util.spec_from_file_location(f"_task_{keyed_seed(str(path)):x}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with users_code(f"Importing {path.name}"):
        spec.loader.exec_module(module)
    if not hasattr(module, "task"):
        raise TextEnvError(
            f"{path} defines no `task`. Add a line such as: task = Task(simulation=MySimulation)"
        )
    return module.task


def file_hash(reference: str | None) -> str | None:
    """Return a hash of a task file that ignores line endings, or None if the task is not a readable file."""
    if reference is None or not is_task_file(reference) or not Path(reference).is_file():
        return None
    return hashlib.sha256(Path(reference).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
