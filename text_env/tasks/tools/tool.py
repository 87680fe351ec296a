"""Wraps any callable as a tool, with validated arguments and a schema from its type hints and docstring."""

import inspect
import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import Parameter
from typing import Annotated, Any

import docstring_parser
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from ...errors import TextEnvError, users_code
from ..data.cells import BadCell
from .schema import Schema, kinds, property_schema
from .signatures import OMITTED, VARIADIC, fixed_keywords, open_parameters, typed_parameters, unwrap_partial

Function = Callable[..., Any]
_EXTRAS = "**"  # The validator receives the arguments for `**kwargs` as one dict, under this name.


class BadArguments(ValueError):
    """Raised when a call has invalid arguments. A tool may raise it too.

    The model sees the message, so it should say which arguments are valid.
    """


@dataclass(frozen=True)
class Tool:
    """A callable with its schema. Only `bind` needs more than the name, the description and the schema."""

    name: str
    function: Function
    description: str
    schema: Schema
    """The JSON Schema of an object that holds all the arguments."""
    signature: inspect.Signature
    validator: type[BaseModel] | None
    """It is None for a tool with an `input_schema`, because such a tool validates its arguments itself."""
    derived: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)
    """What has been worked out from the schema. The copies of a simulation's tool share it."""

    @property
    def parameters(self) -> list[str]:
        return list(self.schema["properties"])

    @property
    def required(self) -> list[str]:
        return list(self.schema.get("required", ()))

    @property
    def definition(self) -> dict[str, Any]:
        """What `declared_tools` needs to show this tool again."""
        return {"name": self.name, "description": self.description, "parameters": self.schema}

    @cached_property
    def fingerprint(self) -> str:
        """A text that is equal for two tools whose calls are written alike."""
        return f"{self.name} {self.schema}"

    def kinds(self, parameter: str) -> list[Schema]:
        """Return one schema for each type that an argument may have, even one that `**kwargs` takes."""
        if (found := self.derived.get(("kinds", parameter))) is None:
            found = kinds(self.schema, property_schema(self.schema, parameter)) or [{}]
            if parameter in self.schema["properties"]:
                self.derived["kinds", parameter] = found
        return list(found)

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Validate and coerce the arguments, and return a function that makes the call."""
        if self.validator is None:
            return partial(self.function, **arguments)
        try:
            valid = self._validate(self.validator, arguments)
        except ValidationError as error:
            raise BadArguments("; ".join(map(_describe_fault, error.errors()))) from None
        except BadArguments:
            raise
        except Exception as error:  # A custom validator in the tool's type hints may raise anything.
            raise BadArguments(f"{type(error).__name__}: {error}") from error
        positional, keywords = list[Any](), dict[str, Any]()
        for parameter, (_, value) in zip(self.signature.parameters.values(), valid, strict=True):
            has_plain_default = not (
                parameter.default is parameter.empty or isinstance(parameter.default, FieldInfo)
            )
            if parameter.name not in arguments and has_plain_default:
                value = parameter.default  # Pydantic would pass a copy of the default object.
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += value
            elif parameter.kind is parameter.VAR_KEYWORD:
                keywords |= value
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                positional.append(value)  # A decorator's wrapper may use another name for this parameter.
            elif value is not OMITTED:
                keywords[parameter.name] = value
        return partial(self.function, *positional, **keywords)

    def _validate(self, validator: type[BaseModel], arguments: Mapping[str, Any]) -> BaseModel:
        extras = {key: value for key, value in arguments.items() if key not in self.schema["properties"]}
        if self.schema["additionalProperties"]:
            if fixed := extras.keys() & fixed_keywords(self.function):
                raise BadArguments(f"{min(fixed)}: This argument cannot be set")
            arguments = {key: arguments[key] for key in arguments.keys() - extras.keys()} | {_EXTRAS: extras}
            extras = {}
        try:
            return validator.model_validate(arguments)
        except ValidationError as error:
            if converted := _with_integer_keys(arguments, error):
                with suppress(ValidationError):
                    return validator.model_validate(converted)
            # The schema also advertises forms that pydantic accepts only with these options: text for a
            # strict date, a list for a strict tuple, and the name of a field that has an `AliasPath`.
            if not extras:
                with suppress(TypeError, ValueError):
                    return validator.model_validate_json(json.dumps(arguments), by_name=True)
            raise


def wrap(function: Function, name: str) -> Tool:
    if not callable(function):
        raise TextEnvError(f"Tool '{name}' must be callable, but is of type {type(function).__name__}.")
    if isinstance(input_schema := getattr(function, "input_schema", None), Mapping):
        with users_code(f"Reading the input_schema of '{name}'"):
            schema = _with_properties(dict(input_schema))
        return Tool(name, function, inspect.getdoc(function) or "", schema, inspect.Signature(), None)
    with users_code(f"Reading the signature of '{name}'"):
        parameters = typed_parameters(function)
        docstring = docstring_parser.parse(inspect.getdoc(unwrap_partial(function)) or "")
        descriptions = {p.arg_name.lstrip("\\*"): p.description for p in docstring.params}
        fields = {f"field_{i}": _field(p, descriptions.get(p.name)) for i, p in enumerate(parameters)}
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
        validator = create_model(name, __config__=config, **fields)
        schema = validator.model_json_schema()
    if extras := schema["properties"].pop(_EXTRAS, None):
        described = {"description": extras["description"]} if "description" in extras else {}
        schema["additionalProperties"] = extras["additionalProperties"] | described
    description = (docstring.description or "").strip()
    return Tool(name, function, description, schema, inspect.Signature(parameters), validator)


def declared_tools(definitions: Any) -> dict[str, Tool]:
    """Return tools that can be shown but not run, from their definitions in OpenAI's format."""
    try:
        functions = [item.get("function", item) for item in definitions]
        tools = [
            Tool(
                f["name"],
                print,
                f.get("description") or "",
                _with_properties(_without_nulls(f.get("parameters") or {})),
                inspect.Signature(),
                None,
            )
            for f in functions
        ]
        if all(tool.name.strip() and isinstance(tool.description, str) for tool in tools):
            return {tool.name: tool for tool in tools}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    raise BadCell("must be a list of function schemas, each with a name")


def _without_nulls(schema: Any) -> Any:
    """Some clients write every keyword that a schema does not have as null."""
    if not isinstance(schema, dict):
        return list(map(_without_nulls, schema)) if isinstance(schema, list) else schema
    values = "default", "const"
    return {
        k: v if k in values else _without_nulls(v) for k, v in schema.items() if v is not None or k in values
    }


def wrap_for_queries(function: Function, name: str) -> Tool:
    """Wrap a tool so that it receives the raw query, if it can be called with a single string.

    The model then cannot see or set the tool's other parameters.
    """
    if callable(function):
        parameters = open_parameters(function)
        named = [p for p in parameters if p.kind not in VARIADIC]
        if candidates := named or [p for p in parameters if p.kind is p.VAR_POSITIONAL]:
            first, *rest = candidates
            is_text = first.annotation in (first.empty, str, "str", Any)
            needs_no_other = all(p.default is not p.empty for p in rest)
            if is_text and first.kind is not first.KEYWORD_ONLY and needs_no_other:
                return wrap(lambda query: function(query), name)
    return wrap(function, name)


def by_name(tools: Mapping[str, Function] | Iterable[Function]) -> dict[str, Function]:
    """Return the tools as a dict. A tool in a list is named after its function, or its object's class."""
    if isinstance(tools, Mapping):
        return dict(tools)
    if not isinstance(tools, Iterable):
        raise TextEnvError("`tools` must be a list or a dict of callables. Put a single tool in a list.")
    named: dict[str, Function] = {}
    for function in tools:
        name = getattr(unwrap_partial(function), "__name__", type(function).__name__)
        if name in named or name == "<lambda>":
            raise TextEnvError(f"Tool '{name}' needs a unique name. Pass the tools as a dict, keyed by name.")
        named[name] = function
    return named


def _with_properties(schema: Schema) -> Schema:
    """Return an `input_schema` that lists its parameters at the top level, as the dialects expect.

    The schema of a recursive model, for example, is only a `$ref`.
    """
    if schema.keys() & {"$ref", "allOf"} and len(expanded := list(kinds(schema, schema))) == 1:
        schema = expanded[0]
    properties = {
        key: value if isinstance(value, dict) else {}
        for key, value in (schema.get("properties") or {}).items()
    }
    return {**schema, "type": "object", "properties": properties}


def _field(parameter: Parameter, description: str | None) -> Any:
    hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    # The alias lets a parameter have a name that pydantic reserves, such as `json`.
    alias = _EXTRAS if parameter.kind is parameter.VAR_KEYWORD else parameter.name
    field = Field(alias=alias, description=description) if description else Field(alias=alias)
    default = ... if parameter.default is parameter.empty else parameter.default
    if parameter.kind is parameter.VAR_POSITIONAL:
        hint, default = Annotated[list[hint], BeforeValidator(_as_list)], Field(default_factory=list)
    elif parameter.kind is parameter.VAR_KEYWORD:
        hint, default = dict[str, hint], Field(default_factory=dict)
    elif default is OMITTED:
        default = Field(default_factory=lambda: OMITTED)
    if isinstance(default, FieldInfo):
        return Annotated[hint, default, field]
    return Annotated[hint, field], default


def _as_list(value: Any) -> Any:
    """Let `*args` take a single value, as it does in Python."""
    return value if isinstance(value, list | tuple) else [value]


def _with_integer_keys(arguments: Mapping[str, Any], error: ValidationError) -> Any:
    """Convert the keys that a `Literal` or an enum of integers has refused. JSON keys are always strings."""
    paths = {fault["loc"][:-1] for fault in error.errors() if fault["loc"][-1:] == ("[key]",)}
    refused = {(path[0], path[-1]) for path in paths if re.fullmatch(r"-?\d+", str(path[-1]))}

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {int(k) if (name, k) in refused else k: convert(name, v) for k, v in value.items()}
        return [convert(name, item) for item in value] if isinstance(value, list) else value

    return {name: convert(name, value) for name, value in arguments.items()} if refused else None


def _describe_fault(fault: Mapping[str, Any]) -> str:
    return f"{'.'.join(map(str, fault['loc'])).removeprefix(f'{_EXTRAS}.')}: {fault['msg']}"
