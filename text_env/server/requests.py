"""Reads the body of a chat completion request, and refuses what cannot be honoured."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ..dialects.constraints.grammar import json_rule
from ..dialects.constraints.matching import fault_of
from ..dialects.stopping import TurnOptions
from ..dialects.tools.arguments import example, manual
from ..tasks.data.cells import BadCell
from ..tasks.data.chats.conversations import Message, read_messages
from ..tasks.tools.schema import TooComplex, kinds, limited_work
from ..tasks.tools.tool import Tool, declared_tools

WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "reasoning_effort", "verbosity"),
}
# These options are accepted only with the value that turns them off.
NEUTRAL: dict[str, Any] = {
    "logit_bias": {},
    "modalities": ["text"],
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256
_MAX_SCHEMA_CHARACTERS = 100_000
_MAX_DEPTH = 100  # Much code that walks a request is recursive, and Python allows only 1,000 calls.
_CHARACTERS_PER_EXTRA_STEP = 10  # Many tools may take more work to expand than one.
SCHEMA_ERRORS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError
"""A client's schema can have any shape, so code that reads it may raise any of these."""
STOPPING = "The server is shutting down. Send the request again later.", "shutting_down", None, 503
"""The arguments of the `ApiError` for a request that the server will no longer answer."""


class ApiError(Exception):
    """A refusal, which the client receives in OpenAI's error format."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    stream: bool = False
    stream_options: dict[str, Any] = {}
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    parallel_tool_calls: bool = True
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = None
    n: int = Field(1, ge=1, le=128)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @field_validator("temperature")
    @classmethod
    def _greedy_if_tiny(cls, temperature: float) -> float:
        """Dividing the logits by a tiny temperature would overflow."""
        return temperature if temperature >= 1e-5 else 0.0

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: Mapping[str, Tool]
    stop: tuple[str, ...]
    required_call: str | None
    """The tool that the reply must call. It is empty if any tool will do, and None if no call is required."""
    options: Options
    reply_schema: Mapping[str, Any] | None = None
    has_strict_tools: bool = False

    @property
    def turn_options(self) -> TurnOptions:
        options = self.options
        return TurnOptions(
            options.token_limit,
            self.stop,
            self.required_call,
            options.sampling,
            options.seed,
            self.reply_schema,
            self.has_strict_tools,
            options.parallel_tool_calls,
        )

    @cached_property
    def keys(self) -> list[str]:
        """For each number of first messages, from none to all, a hash of them and of the tools."""
        tools = _hash([(tool.name, tool.description, tool.schema) for tool in self.tools.values()])
        return list(accumulate(self.messages, extended_key, initial=tools))


def extended_key(key: str, message: Message) -> str:
    """Hash what the model can see of a message. Programs often strip texts, and make up their own ids."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return _hash([key, message["role"], content, calls])


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def read_request(body: bytes) -> ChatRequest:
    return request_of(fields_of(body))


def fields_of(body: bytes) -> dict[str, Any]:
    """Return the fields of a request that are not null."""
    try:
        fields = json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ApiError("The body of the request must be a JSON object.", "invalid_json")
    _require_shallow(fields)
    return {name: value for name, value in fields.items() if value is not None}


def refuse_others(fields: Mapping[str, Any], known: Collection[str], neutral: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name not in known and value != neutral.get(name):
            advice = f"Set it to {json.dumps(neutral[name])}" if name in neutral else "Leave it out"
            raise ApiError(f"This server cannot honour {name:.80}. {advice}.", "unsupported_parameter", name)


def request_of(fields: Mapping[str, Any]) -> ChatRequest:
    known = {"messages", "tools", "tool_choice", "stop", "response_format", *Options.model_fields}
    refuse_others(fields, known | WITHOUT_EFFECT, NEUTRAL)
    try:
        options = Options.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise invalid(str(fault["loc"][0]), f"is not valid: {fault['msg']}") from None
    definitions, choice = fields.get("tools", []), fields.get("tool_choice", "auto")
    tools = _tools(definitions)
    strict = [f["name"] for item in definitions if (f := item.get("function", item)).get("strict")]
    for name in strict:
        _require_enforceable(tools[name].schema, "tools", f"has the strict tool {name:.80}, whose schema")
    return ChatRequest(
        _messages(fields.get("messages")),
        {} if choice == "none" else tools,
        _stops(fields.get("stop", [])),
        None if choice in ("auto", "none") else _required_call(choice, tools),
        options,
        _reply_schema(fields.get("response_format", {"type": "text"})),
        bool(strict) and choice != "none",
    )


def _reply_schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            _require_enforceable(schema, "response_format", "has a schema that")
            return schema
    raise invalid("response_format", "must have the type text, json_object, or json_schema with a schema")


def _require_enforceable(schema: Mapping[str, Any], param: str, subject: str) -> None:
    if len(rule := json_rule(schema)) > _MAX_SCHEMA_CHARACTERS:
        raise invalid(param, f"{subject} is longer than {_MAX_SCHEMA_CHARACTERS:,} characters")
    if fault := fault_of(f"start: {rule}"):
        raise invalid(param, f"{subject} cannot be enforced: {fault:.300}")


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(_MAX_DEPTH):
        children = (child for part in level for child in (part.values() if isinstance(part, dict) else part))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(f"The request is nested too deeply. It may have {_MAX_DEPTH} levels.", "invalid_json")


def _tools(definitions: Any) -> dict[str, Tool]:
    """Read the tools, and expand their schemas as any dialect may, so that none of that can take long."""
    for item in definitions if isinstance(definitions, list) else ():
        if isinstance(item, dict) and (kind := item.get("type", "function")) != "function":
            message = f"This server runs no tools, so it has no {kind!s:.80}. Offer only function tools."
            raise ApiError(message, "unsupported_parameter", "tools")
    with limited_work(len(repr(definitions)) // _CHARACTERS_PER_EXTRA_STEP) as work:
        try:
            tools = declared_tools(definitions)
            for tool in tools.values():
                manual(tool)
                # Any other fault in a schema matters only if the dialect meets it.
                for expand in example, lambda tool: kinds(tool.schema, tool.schema):
                    with suppress(*SCHEMA_ERRORS):
                        expand(tool)
                work.spend(tool.name)
        except (BadCell, TooComplex, *SCHEMA_ERRORS) as error:
            complaint = str(error) if isinstance(error, BadCell) else f"has a faulty schema: {error}"
            complaint = f"cannot be used. {TooComplex()}".rstrip(".") if work.is_spent else complaint
            raise invalid("tools", complaint) from None
    return tools


def _messages(items: Any) -> list[Message]:
    if not isinstance(items, list):
        raise invalid("messages", "must be a list")
    for item in items:
        if isinstance(item, dict) and item.get("role") == "assistant" and item.get("content") is None:
            item["content"] = ""
    try:
        messages = read_messages(items, strict=False)
    except BadCell as error:
        raise invalid("messages", str(error)) from None
    last = max(index for index, message in enumerate(messages) if message["role"] != "tool")
    if messages[last]["role"] == "assistant" and not (
        0 < len(messages[last].get("tool_calls", ())) == len(messages) - 1 - last
    ):
        raise invalid("messages", "must end with a user's message, or with a result for every tool call")
    if all(message["role"] == "system" for message in messages):  # Every dialect needs a text to reply to.
        messages[-1]["role"] = "user"
    return messages


def _stops(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    is_list = isinstance(stops, list) and len(stops) <= _MAX_STOPS
    if not is_list or not all(isinstance(s, str) and len(s) <= _MAX_STOP_CHARACTERS for s in stops):
        raise invalid("stop", f"must be at most {_MAX_STOPS} texts of {_MAX_STOP_CHARACTERS} characters")
    return tuple(filter(None, stops))


def _required_call(choice: Any, tools: Mapping[str, Tool]) -> str:
    match choice:
        case "required" if tools:
            return ""
        case {"function": {"name": str(name)}} if name in tools:
            return name
    raise invalid("tool_choice", "must be auto, none, required or a function, and needs that tool in tools")


def invalid(param: str, complaint: str) -> ApiError:
    return ApiError(f"{param} {complaint}.", "invalid_value", param)
