"""Reads the parameters that a model may set from a callable's signature, with their type hints resolved."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter

Function = Callable[..., Any]
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
OMITTED: Any = type("Omitted", (), {})()
"""The default of an optional key of `**kwargs: Unpack[...]`. The function does not receive that key."""
_QUERY = Parameter("query", Parameter.POSITIONAL_ONLY, annotation=str)


def unwrap_partial(function: Function) -> Function:
    return function.func if isinstance(function, partial) else function


def fixed_keywords(function: Function) -> set[str]:
    """Return the arguments that the task's author has fixed with `partial`. The model must not set them."""
    return set(function.keywords) if isinstance(function, partial) else set()


def open_parameters(function: Function) -> list[Parameter]:
    """Return the parameters that are not fixed. Their hints may still be strings."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return [_QUERY]
    return [p for p in parameters if p.name not in fixed_keywords(function)]


def typed_parameters(function: Function) -> list[Parameter]:
    """Return the parameters of a tool.

    `*args` and `**kwargs` count only if their hints say what they hold. If there is nothing else, an `*args`
    without such a hint takes one string, the query.
    """
    parameters, typed = open_parameters(function), []
    for parameter in parameters:
        if parameter.kind in VARIADIC:
            typed += _variadic(function, parameter, is_needed=all(p.kind in VARIADIC for p in parameters))
        else:
            typed.append(_with_resolved_hint(function, parameter))
    return typed or [_QUERY for p in parameters if p.kind is p.VAR_POSITIONAL]


def _with_resolved_hint(function: Function, parameter: Parameter) -> Parameter:
    """Resolve a single hint, because the function's other hints may be imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return parameter
    owner = inspect.unwrap(unwrap_partial(function))
    scope = getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return parameter.replace(annotation=get_type_hints(holder, scope, include_extras=True)["hint"])


def _variadic(function: Function, parameter: Parameter, is_needed: bool) -> list[Parameter]:
    """Return what `*args` or `**kwargs` adds to a tool. `is_needed` says that it has no other parameters."""
    hint = parameter.empty
    try:
        parameter = _with_resolved_hint(function, parameter)
        hint = parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD and _is_unpacked(hint):
            return [p for p in _keys_of(get_args(hint)[0]) if p.name not in fixed_keywords(function)]
        return [parameter] if not _is_unpacked(hint) and TypeAdapter(hint).json_schema() else []
    except Exception:  # The hint is missing or has no JSON form.
        names_a_class = isinstance(hint, type) and hint is not parameter.empty
        if is_needed and names_a_class and parameter.kind is parameter.VAR_POSITIONAL:
            raise  # The function would otherwise be given a query, which it cannot use.
        return []


def _is_unpacked(hint: Any) -> bool:
    # Before Python 3.12, typing_extensions has an `Unpack` of its own.
    return getattr(get_origin(hint), "__name__", None) == "Unpack"


def _keys_of(typed_dict: Any) -> list[Parameter]:
    keys = []
    for name, hint in get_type_hints(typed_dict, include_extras=True).items():
        is_required = name in typed_dict.__required_keys__
        if get_origin(hint) in (Required, NotRequired):
            is_required, hint = get_origin(hint) is Required, get_args(hint)[0]
        default = Parameter.empty if is_required else OMITTED
        keys.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    return keys
