"""Turns what the model wrote, in any dialect, into the assistant's message of the API."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..dialects.dialect import Dialect, ParsedTurn
from ..dialects.tools import arguments
from ..records.episode import Call, Turn
from ..tasks.data.chats.conversations import Message
from .requests import ChatRequest


@dataclass(frozen=True)
class Delta:
    """The next part of a reply that is still being written."""

    content: str = ""
    thought: str = ""

    def __add__(self, later: "Delta") -> "Delta":
        return Delta(self.content + later.content, self.thought + later.thought)


class TokenLogprob(NamedTuple):
    text: str
    logprob: float
    alternatives: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True)
class Completion:
    turn: Turn
    call_ids: Sequence[str]
    """One for each of `valid_calls(turn)`."""
    prompt_tokens: int
    completion_tokens: int
    logprobs: Sequence[TokenLogprob] | None = None

    def rest_after(self, sent: Delta) -> Delta:
        return Delta(self.turn.said[len(sent.content) :], self.turn.thought[len(sent.thought) :])

    @property
    def message(self) -> Message:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call_id, call in zip(self.call_ids, valid_calls(self.turn), strict=True)
        ]
        return {"role": "assistant", "content": self.turn.said} | ({"tool_calls": calls} if calls else {})


def valid_calls(turn: Turn) -> list[Call]:
    """Return the calls that the client is told about."""
    return [call for call in turn.calls if call.error != "malformed"]


def complete_turn(turn: Turn, parsed: ParsedTurn, dialect: Dialect, request: ChatRequest) -> None:
    """Fill in a turn's `said`, `calls` and `finish_reason`, which together are the reply.

    The API has no form for a call that cannot be parsed, so the client gets it as text.
    """
    visible = dialect.split(turn.text.removesuffix(turn.ending))[1]
    calls = parsed.calls[: None if request.options.parallel_tool_calls else 1] if request.tools else []
    turn.calls = [call if call.error else _named(call, request) for call in calls]
    said = parsed.said if parsed.answer is None else parsed.answer
    said = visible if parsed.calls and not valid_calls(turn) else said.removesuffix(turn.ending)
    if valid_calls(turn):
        said = "\n".join(
            [said, *(str(call.arguments).strip() for call in calls if call.error == "malformed")]
        )
    if request.reply_schema is not None and not valid_calls(turn):
        said = said.strip().removeprefix(getattr(dialect, "keyword", None) or "")  # An answer line keeps it.
    stops = [visible.index(stop) for stop in request.stop if stop in visible]
    turn.said = said.strip().removesuffix(visible[min(stops) :].strip() if stops else "").strip()
    is_whole = stops or turn.ending or parsed.answer is not None or dialect.is_over(visible, len(visible))
    if not is_whole or parsed.stop_reason == "max_new_tokens":
        turn.finish_reason = "length"  # Even after whole calls, because the model may have had more to make.
    else:
        turn.finish_reason = "tool_calls" if valid_calls(turn) else "stop"


def _named(call: Call, request: ChatRequest) -> Call:
    error = None if call.name in request.tools else "unknown_tool"
    return replace(call, arguments=arguments.to_write(call, request.tools), error=error)  # type: ignore[arg-type]


class Streamer:
    """Finds the part of an unfinished turn that is sure to be in the reply."""

    def __init__(self, dialect: Dialect, request: ChatRequest) -> None:
        self._dialect, self._request, self._sent = dialect, request, Delta()
        markers = *dialect.reserved, *dialect.markers, *request.stop, "\nTOOL_CALL :"
        self._held = max(map(len, markers))
        """The last characters may be the beginning of a marker, so they wait."""

    def advance(self, text: str) -> Delta:
        """Return what has become certain, given the whole turn so far."""
        parsed = self._dialect.read(text, self._request.tools)
        content = "" if self._dialect.answer_replaces_text else parsed.said.strip()
        if self._request.tools:  # In some formats, a call is a JSON object without a marker.
            content = content.partition("{")[0]
        thought = parsed.thought if content else parsed.thought[: -self._held].rstrip()
        content, sent = content[: -self._held].rstrip(), self._sent
        delta = Delta(_after(sent.content, content), _after(sent.thought, thought))
        self._sent = sent + delta
        return delta


def _after(sent: str, text: str) -> str:
    return text.removeprefix(sent) if text.startswith(sent) else ""
