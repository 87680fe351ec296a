"""Turns requests into prompts. A request that continues an earlier reply keeps that reply's token ids."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..dialects.chat_log import write_prompt
from ..dialects.codec import Codec, FarTooLong
from ..dialects.dialect import Dialect
from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.data.chats.conversations import Message
from ..tasks.task import Task
from .replies import Completion, valid_calls
from .requests import ApiError, ChatRequest, extended_key

TOO_LONG = "context_length_exceeded"


@dataclass(eq=False)
class Exchange:
    """A reply, with the whole context that ends in it."""

    segments: list[Segment]
    completion: Completion
    is_continued: bool = False


@dataclass(frozen=True)
class Prompt:
    added: Segment
    earlier: Exchange | None = None
    """The exchange that `added` follows. Without one, `added` is the whole prompt."""
    later: Sequence[Message] = ()
    """The messages after that exchange."""

    @property
    def segments(self) -> list[Segment]:
        return [*(self.earlier.segments if self.earlier else ()), self.added]

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]


class Prompter:
    """Remembers the latest `capacity` replies. A prompt must have fewer than `limit` tokens."""

    def __init__(
        self, task: Task, dialect: Dialect, codec: Codec, limit: int | None, capacity: int | None = None
    ) -> None:
        self._task, self._dialect, self._codec = task, dialect, codec
        self._limit, self._capacity = limit, capacity
        self._exchanges = OrderedDict[Exchange, str]()

    def remember(self, request: ChatRequest, segments: Sequence[Segment], completion: Completion) -> None:
        key = extended_key(request.keys[-1], completion.message)
        self._exchanges[Exchange(list(segments), completion)] = key
        if self._capacity is not None and len(self._exchanges) > self._capacity:
            self._exchanges.popitem(last=False)

    def prompt(self, request: ChatRequest) -> Prompt:
        """Several threads may call this at once, while another calls `remember`."""
        if self._limit is not None and len(request.messages) + len(request.tools) > self._limit:
            raise self._too_long("far more")
        try:
            prompt = self._continued(request) or Prompt(
                write_prompt(
                    request.messages, self._dialect, self._codec, self._task, request.tools, self._limit
                )
            )
        except FarTooLong:
            raise self._too_long("far more") from None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            # A client's schemas can have any shape, and a chat template can refuse any conversation.
            raise ApiError(f"The prompt cannot be written: {error}", "invalid_value", "messages") from None
        if self._limit is not None and (length := len(prompt.token_ids)) >= self._limit:
            raise self._too_long(str(length))
        if self._codec.tokenizer is not None and not prompt.token_ids:
            raise ApiError("The prompt is empty.", "invalid_value", "messages")
        if prompt.earlier:
            prompt.earlier.is_continued = True
        return prompt

    def _continued(self, request: ChatRequest) -> Prompt | None:
        positions = {key: position for position, key in enumerate(request.keys)}
        exchanges = self._exchanges.copy()

        def fit(exchange: Exchange) -> tuple[int, bool, bool]:
            """The longest match wins. Equal replies to equal requests may still differ in their tokens."""
            position = positions[exchanges[exchange]]
            ids = [call["id"] for call in request.messages[position - 1].get("tool_calls", ())]
            return position, ids == exchange.completion.call_ids, not exchange.is_continued

        matches = [exchange for exchange, key in exchanges.items() if key in positions]
        if (earlier := max(matches, key=fit, default=None)) is None:
            return None
        turn, later = earlier.completion.turn, request.messages[fit(earlier)[0] :]
        calls: list[Call] = [
            replace(call, result=result["content"])
            for call, result in zip(valid_calls(turn), later, strict=False)
        ]
        others = later[len(calls) :]
        # System messages are merged into the first. A task with questions was trained on whole conversations.
        if any(message["role"] == "system" or self._task.simulation is None for message in others):
            return None
        return Prompt(self._dialect.continuation(self._codec, turn.text, calls, others), earlier, later)

    def _too_long(self, count: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._limit} tokens, which must leave room for a "
            f"reply, but the messages have {count}.",
            TOO_LONG,
            "messages",
        )
