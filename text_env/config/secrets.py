"""Keeping passwords and keys out of everything that a run stores or shows."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..masking import (
    HIDDEN as HIDDEN,
    is_secret,
    masked,
    masked_by_form,
    names_a_secret,
    remember,
    without_keys,
)

# Transcripts contain these anyway, and a stored run must keep them exactly.
_SHOWN_TO_THE_MODEL = "wording", "judge_rubric", "chat_template_kwargs"


def without_secrets(value: Any, name: str = "") -> Any:
    """Return a message, or a setting or a mapping of settings, with `HIDDEN` in place of each secret.

    A text without a name is a message. It loses the values of all secret environment variables and task
    options. A setting keeps those that are ordinary words, and a path is kept whole, so that it stays usable.
    """
    if name in _SHOWN_TO_THE_MODEL:
        return value
    if isinstance(value, Mapping):
        return {key: without_secrets(item, _name_within(name, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if _is_plain(value) and is_secret(name, str(value)):
        return HIDDEN
    if not isinstance(value, str):
        return value
    if not name:
        return masked(value)
    return masked_by_form(value if os.path.exists(value) else without_keys(value))  # noqa: PTH110


def remember_secrets(options: Mapping[str, Any]) -> None:
    """Have the secrets among a task's options masked in every later message."""
    remember(_named_values(options, ""))


def _named_values(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_values(item, _name_within(name, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_values(item, name)
    elif _is_plain(value) and (is_secret(name, text := str(value)) or masked_by_form(text) != text):
        yield name, text


def _name_within(name: str, key: Any) -> str:
    """Everything in a mapping such as `credentials` is secret, whatever its own name."""
    return name if names_a_secret(name) or name.lower() == "secrets" else str(key)


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool) and bool(value)
