"""What an OpenAI-compatible server answers: a chat completion, or an error in place of one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field

from ..errors import TextEnvError

REASONING_FIELDS = "reasoning", "reasoning_content", "reasoning_details", "extra_content"
"""Servers put a model's thinking, or a signature of it, in these fields, and expect to get them back."""

# These servers answer 500 when they cannot parse what their own model wrote.
_PARSER_ERROR = re.compile(
    r"error parsing tool call|tool call parsing failed|failed to parse (XML|JSON):"  # Ollama
    r"|XML syntax error|expected element type"  # Ollama, for models that write calls in XML
    r"|^invalid character '.{1,6}' (after (object|array)|in string|looking for beginning of object)"  # Ollama
    r"|failed to parse input at pos|model produced output that does not match",  # llama.cpp
    re.IGNORECASE,
)
_QUOTED_CALL = re.compile(r"raw='(.*)', err=|parse input at pos \d+: (.*)", re.DOTALL)


class NoReply(TextEnvError):
    """One request failed, even after retries. The next request may succeed."""


class TimedOut(NoReply):
    """The server sent nothing in time. It may be down, or the reply may be very long."""


class Refused(NoReply):
    """The server works, but refuses what this request holds."""


class TooLong(Refused):
    """The conversation does not fit in the served model's context window."""


class MalformedCall(NoReply):
    """The model wrote a tool call that the server could not parse. The server itself is working."""

    def __init__(self, message: str, reply: "Reply | None" = None) -> None:
        super().__init__(message)
        self.reply = reply or Reply("")


@dataclass(frozen=True)
class ServedCall:
    id: str | None
    name: str
    arguments: str
    """The arguments as the model wrote them."""
    reasoning_fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    text: str
    thought: str = ""
    calls: list[ServedCall] = field(default_factory=list)
    cut_off: bool = False
    reasoning_fields: dict[str, Any] = field(default_factory=dict)
    parser_error: str | None = None
    """Why the server could not parse the model's call. `text` is then as much of the call as it quoted."""


class _Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _WithReasoning(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: Any = None
    extra_content: Any = None

    def reasoning_fields(self) -> dict[str, Any]:
        return {name: value for name in REASONING_FIELDS if (value := getattr(self, name)) is not None}


class _ToolCall(_WithReasoning):
    id: str | None = None
    function: _Function

    def served_call(self) -> ServedCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        return ServedCall(self.id, self.function.name or "", text, self.reasoning_fields())


class _Part(BaseModel):
    text: str = ""


class _Message(_WithReasoning):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None

    def reply(self) -> Reply:
        message, content = self.message, self.message.content
        text = "".join(part.text for part in content) if isinstance(content, list) else content
        return Reply(
            text or message.refusal or "",
            message.reasoning or message.reasoning_content or "",
            [call.served_call() for call in message.tool_calls or ()],
            self.finish_reason == "length",
            message.reasoning_fields(),
        )


class ResponseBody(BaseModel):
    """A chat completion. It is validated here, because the openai package does not validate responses."""

    choices: list[Choice] = Field(min_length=1)


class _ErrorDetails(BaseModel):
    message: str
    code: Any = None
    failed_generation: str = ""


class _ErrorBody(BaseModel):
    error: _ErrorDetails | str


def unparsed_reply(status: int, body: str) -> Reply | None:
    """Return the model's turn if an error response reports a malformed tool call, and otherwise None."""
    try:
        error = _ErrorBody.model_validate_json(body).error
    except ValueError:
        error = body
    if isinstance(error, str):
        error = _ErrorDetails(message=error)
    if error.code == "tool_use_failed":  # Groq
        return Reply(error.failed_generation, parser_error=error.message)
    if status != 500 or not _PARSER_ERROR.search(error.message):
        return None
    quoted = _QUOTED_CALL.search(error.message)
    return Reply((quoted[1] or quoted[2] or "") if quoted else "", parser_error=error.message)
