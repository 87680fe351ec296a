"""Adapts chat requests to one server, by leaving out the fields that it has rejected by name."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import warn
from .replies import REASONING_FIELDS

# Ollama silently ignores the first name, and OpenAI rejects the second. So a limit is sent under both.
_NEW_LIMIT, _OLD_LIMIT = "max_completion_tokens", "max_tokens"
_OPTIONAL_FIELDS = "top_k", "seed", "chat_template_kwargs", "response_format", "thinking_token_budget"
# These are optional only at 1, the API's default. Any other value changes what a score means.
_SAMPLING_FIELDS = "top_p", "temperature"
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unknown|unrecogni[sz]ed|unexpected|remove", re.IGNORECASE
)


@dataclass
class OutgoingRequest:
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    optional: Collection[str] = ()
    """The options that the caller can do without, in addition to those that are always optional."""

    def __post_init__(self) -> None:
        if _NEW_LIMIT in self.options:
            self.options.setdefault(_OLD_LIMIT, self.options[_NEW_LIMIT])

    def can_omit(self, name: str) -> bool:
        if name in (_NEW_LIMIT, _OLD_LIMIT):
            return {_NEW_LIMIT, _OLD_LIMIT} <= self.options.keys()
        if name in REASONING_FIELDS:
            return any(name in part for part in self._message_parts())
        is_default = name in _SAMPLING_FIELDS and self.options.get(name) == 1
        return name in self.options and (is_default or name in (*_OPTIONAL_FIELDS, *self.optional))

    def omit(self, name: str) -> None:
        for fields in self._message_parts() if name in REASONING_FIELDS else [self.options]:
            fields.pop(name, None)

    def omit_token_limit(self) -> bool:
        """Remove the limit on the reply's length, and return whether there was one."""
        limits = [self.options.pop(name, None) for name in (_NEW_LIMIT, _OLD_LIMIT)]
        return any(limits)

    def _message_parts(self) -> list[dict[str, Any]]:
        return [part for message in self.messages for part in (message, *(message.get("tool_calls") or ()))]


class RejectedFields:
    """The fields that one server does not accept. Several threads may share it."""

    def __init__(self) -> None:
        self._names: dict[str, object] = {}

    def remove_from(self, request: OutgoingRequest) -> None:
        for name in list(self._names):
            if request.can_omit(name):
                request.omit(name)

    def learn(self, request: OutgoingRequest, error_text: str, message: str) -> bool:
        """Record the field that an error rejects. Return whether `request` can be repeated without it."""
        if (name := _rejected_field(request, _complaint(error_text))) is None:
            return False
        # Only the first thread to see a rejection logs it. Nothing is lost with one name of the token limit.
        is_first = self._names.setdefault(name, marker := object()) is marker
        if is_first and name not in (_NEW_LIMIT, _OLD_LIMIT):
            warn(f"Leaving out {name}, as {message}")
        return True


def sampling_hint(options: Mapping[str, Any], error_text: str) -> str:
    """Return what to do if an error names a sampling option of the request, and otherwise nothing."""
    for name in _SAMPLING_FIELDS:
        if name in options and _names(_complaint(error_text), name):
            return f" If this model does not accept {name}={options[name]}, set {name} to its default of 1."
    return ""


def _rejected_field(request: OutgoingRequest, complaint: str) -> str | None:
    # An error may also name a limit because it is too high, or a reasoning field because it is missing.
    is_unsupported = _UNSUPPORTED.search(complaint)
    candidates = [
        *([_OLD_LIMIT] if is_unsupported or _names(complaint, _NEW_LIMIT) else []),
        _NEW_LIMIT,
        *(REASONING_FIELDS if is_unsupported else ()),
        *_OPTIONAL_FIELDS,
        *_SAMPLING_FIELDS,
        *request.optional,
    ]
    return next((name for name in candidates if request.can_omit(name) and _names(complaint, name)), None)


def _complaint(error_text: str) -> str:
    # FastAPI echoes the request under `input`. That part names every field, so it is ignored.
    return error_text.partition('"input"')[0].replace("json_schema", "response_format")


def _names(complaint: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", complaint) is not None
