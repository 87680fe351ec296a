"""The JSON of a response, whole or as the events of a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from ..completions import calls_of, logprobs_of
from ..replies import Completion, Delta
from ..requests import ApiError, fields_of, request_of
from .inputs import Item, chat_fields, input_items
from .store import ResponseStore

# A response repeats these fields of its request.
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(["instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"]),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}},
    "text": {"format": {"type": "text"}},
}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesResponder:
    """Reads one request, and writes the response to it."""

    def __init__(self, body: bytes, model: str, store: ResponseStore, key: str) -> None:
        fields = fields_of(body)
        self._items = store.items(key, fields.get("previous_response_id")) + input_items(fields)
        self.request = request_of(chat_fields(fields, self._items))
        self._store, self._key, self._id = store if fields.get("store", True) else None, key, uuid.uuid4().hex
        self._header = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        self._header |= {"model": model} | {name: fields.get(name, value) for name, value in _ECHOED.items()}
        self._numbers, self._sent = count(), Delta()
        self._streamed: list[Item] = []  # Only the last of these can be unfinished.

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        (completion,), turn = completions, completions[0].turn
        calls = list(map(_call_item, calls_of(completion)))
        output = [self._text_item("reasoning", turn.thought)] if turn.thought else []
        output += [self._text_item("message", turn.said, completion)] if turn.said or not calls else []
        return self._final(output + calls, completion)

    def begin(self) -> Iterator[str]:
        for kind in "created", "in_progress":
            yield self._event(kind, response=self._response("in_progress"))

    def advance(self, delta: Delta) -> Iterator[str]:
        self._sent += delta
        for kind, text in ("reasoning", delta.thought), ("message", delta.content):
            if text:
                yield from self._write(kind, text)

    def finish(self, completion: Completion) -> Iterator[str]:
        yield from self.advance(completion.rest_after(self._sent))
        calls = list(map(_call_item, calls_of(completion)))
        if not (calls or self._sent.content):
            yield from self._write("message", "")
        yield from self._close(completion)
        for index, call in enumerate(calls, len(self._streamed)):
            place, begun = (
                {"item_id": call["id"], "output_index": index},
                {"arguments": "", "status": "in_progress"},
            )
            yield self._event("output_item.added", output_index=index, item=call | begun)
            yield self._event("function_call_arguments.delta", **place, delta=call["arguments"])
            yield self._event(
                "function_call_arguments.done", **place, name=call["name"], arguments=call["arguments"]
            )
            yield self._event("output_item.done", output_index=index, item=call)
        response = self._final(self._streamed + calls, completion)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[str]:
        failure = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._response("failed", error=failure))

    def _write(self, kind: str, text: str) -> Iterator[str]:
        if not self._streamed or self._streamed[-1]["type"] != kind:
            yield from self._close()
            self._streamed.append(item := self._text_item(kind, ""))
            begun = item | {"content": [], "status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._streamed) - 1, item=begun)
            yield self._part_event("content_part.added", part=item["content"][0])
        self._streamed[-1]["content"][0]["text"] += text
        yield self._part_event(f"{_PARTS[kind]}.delta", delta=text, logprobs=[])

    def _close(self, completion: Completion | None = None) -> Iterator[str]:
        for item in self._streamed[-1:]:
            (part,) = item["content"]
            if completion and item["type"] == "message":
                part["logprobs"] = logprobs_of(completion)
            yield self._part_event(
                f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", [])
            )
            yield self._part_event("content_part.done", part=part)
            yield self._event("output_item.done", output_index=len(self._streamed) - 1, item=item)

    def _text_item(self, kind: str, text: str, completion: Completion | None = None) -> Item:
        part = {"type": _PARTS[kind], "text": text}
        if kind == "reasoning":
            return {"type": kind, "id": f"rs_{uuid.uuid4().hex}", "summary": [], "content": [part]}
        content = [part | {"annotations": [], "logprobs": logprobs_of(completion) if completion else []}]
        identity = {"type": kind, "id": f"msg_{uuid.uuid4().hex}", "role": "assistant"}
        return {**identity, "status": "completed", "content": content}

    def _final(self, output: list[Item], completion: Completion) -> dict[str, Any]:
        if self._store:
            self._store.keep(self._key, f"resp_{self._id}", self._items + output)
        read, written = completion.prompt_tokens, completion.completion_tokens
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        details = {
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        fields: dict[str, Any] = {"output": output, "usage": usage | details}
        if completion.turn.finish_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        return self._response("completed", **fields)

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        empty: dict[str, Any] = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return {**self._header, "status": status, **empty, **fields}

    def _part_event(self, kind: str, **fields: Any) -> str:
        place = {
            "item_id": self._streamed[-1]["id"],
            "output_index": len(self._streamed) - 1,
            "content_index": 0,
        }
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _call_item(call: dict[str, Any]) -> Item:
    identity = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
    return {**identity, **call["function"], "status": "completed"}
