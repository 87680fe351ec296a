"""Answers questions about a tool's JSON Schema. The schema may come from pydantic or from anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from ...errors import TextEnvError

Schema = dict[str, Any]
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_MAX_STEPS, _CHARACTERS_PER_STEP = 50_000, 256


class TooComplex(TextEnvError):
    def __init__(self, *_: Any) -> None:
        """Unpickling passes the message back, so arguments are accepted."""
        super().__init__(
            "The tools' schemas are too large or too complex to expand. Use fewer combinations of anyOf, "
            "oneOf, allOf and $ref, shorter chains of them, or smaller nested arrays."
        )


class Work:
    """Counts the steps of expanding schemas. A small schema can have exponentially many alternatives."""

    def __init__(self, extra_steps: int) -> None:
        self._steps = -extra_steps

    @property
    def is_spent(self) -> bool:
        return self._steps > _MAX_STEPS

    def spend(self, part: Any) -> None:
        """Count one step, and more for a large part of a schema. Raise once there have been too many."""
        if not self.is_spent:
            self._steps += 1 + len(repr(part)) // _CHARACTERS_PER_STEP
        if self.is_spent:
            raise TooComplex

    def give_up(self) -> TooComplex:
        self._steps = _MAX_STEPS + 1
        return TooComplex()


_WORK = ContextVar[Work | None]("work", default=None)


@contextmanager
def limited_work(extra_steps: int = 0) -> Iterator[Work]:
    """All expansions in this block share one limit. Outside such a block, each has its own."""
    token = _WORK.set(work := _WORK.get() or Work(extra_steps))
    try:
        yield work
    finally:
        _WORK.reset(token)


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def resolve(root: Schema, reference: str) -> Any:
    """Return the part of `root` that a `$ref` points to, or None if it is not in that document."""
    document, *steps = unquote(reference).split("/")
    target: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        target = None
    if work := _WORK.get():
        work.spend([reference, target])
    return target if document == "#" else None


def kinds(root: Schema, schema: Any) -> list[Schema]:
    """Return one schema for each alternative that `schema` allows, with references and unions expanded.

    Each has a single `type`, or none if it allows any value. A `const` becomes an `enum` of one value.
    """
    with limited_work() as work:
        try:
            return list(_kinds(root, schema, (), work))
        except RecursionError:
            raise work.give_up() from None


def _kinds(root: Schema, schema: Any, followed: tuple[str, ...], work: Work) -> Iterator[Schema]:
    work.spend(schema)
    rest = dict(schema) if isinstance(schema, dict) else {}
    if reference := rest.pop("$ref", None):
        if reference in followed:
            return
        for kind in _kinds(root, resolve(root, reference), (*followed, reference), work):
            yield from _kinds(root, _merged(kind, rest), followed, work)
    elif options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
        for option in options:
            for kind in _kinds(root, option, followed, work):
                yield from _kinds(root, _merged(rest, kind), followed, work)
    elif parts := rest.pop("allOf", None):
        for kind in _kinds(root, parts[0], followed, work):
            yield from _kinds(root, _merged(rest, kind) | {"allOf": parts[1:]}, followed, work)
    else:
        yield from _by_type(rest, work)


def property_schema(root: Schema, name: str) -> Any:
    """Return the schema of one key of the object that `root` describes, even if `properties` omits it."""
    if name in root["properties"]:
        return root["properties"][name]
    options = [kind["properties"][name] for kind in kinds(root, root) if name in kind.get("properties", ())]
    others = *root.get("patternProperties", {}).values(), root.get("additionalProperties")
    return {"anyOf": options or [schema for schema in others if schema]}


def _merged(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged


def _by_type(schema: Schema, work: Work) -> list[Schema]:
    work.spend(schema)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    values, types = schema.get("enum"), schema.get("type")
    if isinstance(types, str):
        return [{"type": "null"} if types == "null" and not values else schema]
    if values:
        return [
            schema | {"type": name, "enum": [value for value in values if json_type(value) == name]}
            for name in dict.fromkeys(map(json_type, values))
        ]
    types = types or [name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema][:1]
    return [kind for name in types for kind in _by_type(schema | {"type": name}, work)] or [schema]
