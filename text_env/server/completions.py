"""The JSON of a chat completion, whole or as the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from .replies import Completion, Delta, TokenLogprob
from .requests import ApiError, ChatRequest


class ChatResponder:
    """Writes the response to one request. A stream has its choices one after another."""

    def __init__(self, request: ChatRequest, model: str) -> None:
        self.request = request
        self._header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._finished: list[Completion] = []
        self._sent = Delta()

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        choices = []
        for index, completion in enumerate(completions):
            turn, calls = completion.turn, calls_of(completion)
            message: dict[str, Any] = {
                "role": "assistant",
                "content": turn.said or (None if calls else ""),
                "refusal": None,
            }
            message |= {"reasoning_content": turn.thought} if turn.thought else {}
            message |= {"tool_calls": calls} if calls else {}
            choices.append({"index": index, "message": message, **_ending(completion)})
        return self._header | {"object": "chat.completion", "choices": choices, "usage": _usage(completions)}

    def begin(self) -> Iterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})

    def advance(self, delta: Delta) -> Iterator[str]:
        self._sent += delta
        if delta.thought:
            yield self._chunk({"reasoning_content": delta.thought})
        if delta.content:
            yield self._chunk({"content": delta.content})

    def finish(self, completion: Completion) -> Iterator[str]:
        yield from self.advance(completion.rest_after(self._sent))
        for index, call in enumerate(calls_of(completion)):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, completion)
        self._finished, self._sent = [*self._finished, completion], Delta()
        if len(self._finished) == self.request.options.n:
            if self.request.options.stream_options.get("include_usage"):
                yield self._line(choices=[], usage=_usage(self._finished))
            yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield f"data: {json.dumps(error.body)}\n\ndata: [DONE]\n\n"

    def _chunk(self, delta: dict[str, Any], completion: Completion | None = None) -> str:
        ending = _ending(completion) if completion else {"logprobs": None, "finish_reason": None}
        return self._line(choices=[{"index": len(self._finished), "delta": delta, **ending}])

    def _line(self, **fields: Any) -> str:
        return f"data: {json.dumps(self._header | {'object': 'chat.completion.chunk', **fields})}\n\n"


def calls_of(completion: Completion) -> list[dict[str, Any]]:
    """Return a reply's calls, with their arguments as JSON text."""
    calls: list[dict[str, Any]] = completion.message.get("tool_calls", [])
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return calls


def logprobs_of(completion: Completion) -> list[dict[str, Any]]:
    def entry(token: TokenLogprob) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    tokens = completion.logprobs or ()
    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in tokens]


def _ending(completion: Completion) -> dict[str, Any]:
    logprobs = None if completion.logprobs is None else {"content": logprobs_of(completion), "refusal": None}
    return {"logprobs": logprobs, "finish_reason": completion.turn.finish_reason}


def _usage(completions: Sequence[Completion]) -> dict[str, int]:
    prompt, written = completions[0].prompt_tokens, sum(each.completion_tokens for each in completions)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
