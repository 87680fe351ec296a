"""Any callable as a tool: a schema from its hints and docstring, and checked arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from ..errors import TextEnvError, users_code

Function = Callable[..., Any]
_QUERY = Parameter("query", Parameter.POSITIONAL_ONLY, annotation=str)


class BadArguments(ValueError):
    """Arguments that a tool cannot take. The message says what it can. A tool may raise it too."""


@dataclass(frozen=True)
class Tool:
    name: str
    function: Function
    description: str
    schema: dict[str, Any]
    """JSON Schema of the arguments, as one object."""
    signature: inspect.Signature
    validator: type[BaseModel] | None
    """None for a tool that brought its own schema, and checks its own arguments."""

    @property
    def parameters(self) -> list[str]:
        return list(self.schema["properties"])

    @property
    def required(self) -> list[str]:
        return list(self.schema.get("required", ()))

    def kinds(self, parameter: str) -> list[dict[str, Any]]:
        """The schema of each type that a parameter may have."""
        about, named = self.schema["properties"][parameter], self.schema.get("$defs", {})
        kinds = (
            named.get(kind.get("$ref", "").rpartition("/")[2], kind) for kind in about.get("anyOf", [about])
        )
        return [
            own
            for kind in kinds
            for own in (
                [kind | {"type": t} for t in kind["type"]] if isinstance(kind.get("type"), list) else [kind]
            )
        ]

    def takes_text(self, parameter: str) -> bool:
        """Whether a parameter is a string or has no hint, so that it gets a query untouched."""
        return any(kind.get("type", "string") == "string" for kind in self.kinds(parameter))

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Validate and coerce the arguments; return the call, ready to run."""
        if self.validator is None:
            return partial(self.function, **arguments)
        try:
            valid = self.validator.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise BadArguments("; ".join(faults)) from None
        except Exception as error:  # from a validator of the tool's own
            raise BadArguments(f"{type(error).__name__}: {error}") from error
        positional, named = [], {}
        for parameter, (_, value) in zip(self.signature.parameters.values(), valid, strict=True):
            if parameter.name not in arguments and not isinstance(parameter.default, FieldInfo):
                value = parameter.default  # the object itself, where pydantic would give a copy
            if parameter.kind is parameter.KEYWORD_ONLY:
                named[parameter.name] = value
            else:
                positional.append(value)  # a decorator's wrapper may know it by another name
        return partial(self.function, *positional, **named)


def wrap(function: Function, name: str) -> Tool:
    if not callable(function):
        raise TextEnvError(f"Tool '{name}' must be callable, but is of type {type(function).__name__}.")
    if isinstance(own := getattr(function, "input_schema", None), Mapping):
        properties = {
            key: about if isinstance(about, dict) else {} for key, about in own.get("properties", {}).items()
        }
        schema = {**own, "type": "object", "properties": properties}
        return Tool(name, function, inspect.getdoc(function) or "", schema, inspect.Signature(), None)
    with users_code(f"Reading the signature of '{name}'"):
        parameters = _parameters(function)
        docstring = docstring_parser.parse(inspect.getdoc(_unwrapped(function)) or "")
        about = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = _hints(function, parameters)
        fields = {
            f"field_{i}": _field(p, hints.get(p.name, Any), about.get(p.name))
            for i, p in enumerate(parameters)
        }
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
        validator = create_model(name, __config__=config, **fields)
        schema = validator.model_json_schema()
    description = (docstring.description or "").strip()
    return Tool(name, function, description, schema, inspect.Signature(parameters), validator)


def wrap_for_queries(function: Function, name: str) -> Tool:
    """What can be called with one string gets the query as it is; its other parameters stay hidden."""
    if callable(function) and (parameters := _parameters(function)):
        first, *rest = parameters
        takes_text = first.kind is not first.KEYWORD_ONLY and first.annotation in (
            first.empty,
            str,
            "str",
            Any,
        )
        if takes_text and all(p.default is not p.empty for p in rest):
            return wrap(lambda query: function(query), name)
    return wrap(function, name)


def by_name(tools: Mapping[str, Function] | Iterable[Function]) -> dict[str, Function]:
    """Key a list of tools by each function's name, or each object's class name."""
    if isinstance(tools, Mapping):
        return dict(tools)
    if not isinstance(tools, Iterable):
        raise TextEnvError("`tools` must be a list or a dict of callables; put a single tool in a list.")
    named: dict[str, Function] = {}
    for function in tools:
        name = getattr(_unwrapped(function), "__name__", type(function).__name__)
        if name in named or name == "<lambda>":
            raise TextEnvError(f"Tool '{name}' needs a name of its own. Pass the tools as a dict of names.")
        named[name] = function
    return named


def _unwrapped(function: Function) -> Function:
    return function.func if isinstance(function, partial) else function


def _hints(function: Function, parameters: list[Parameter]) -> dict[str, Any]:
    """Only the parameters' hints are resolved: a return type may be imported for type checkers alone."""
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    owner = inspect.unwrap(_unwrapped(function))
    scope = getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    return get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)


def _field(parameter: Parameter, hint: Any, description: str | None) -> Any:
    # The alias lets a parameter have a name that pydantic keeps for itself, such as `json`.
    field = (
        Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    )
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default, field]
    return Annotated[hint, field], ... if parameter.default is parameter.empty else parameter.default


def _parameters(function: Function) -> list[Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some builtins have no signature
        return [_QUERY]
    # What a partial has fixed is its maker's choice, not the model's.
    fixed = function.keywords if isinstance(function, partial) else {}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in fixed]
    return named or [_QUERY for p in parameters if p.kind is p.VAR_POSITIONAL]
