"""The latest conversations, which a request can continue with `previous_response_id`."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from threading import Lock
from typing import Any

from ..requests import ApiError
from .inputs import Item

_MAX_BYTES, _MAX_RESPONSES = 2**28, 2**14


class ResponseStore:
    """A client finds only the responses to its own key. Any thread may use it."""

    def __init__(self) -> None:
        self._conversations, self._bytes, self._lock = OrderedDict[tuple[str, str], str](), 0, Lock()

    def keep(self, key: str, response_id: str, items: Sequence[Item]) -> None:
        text = json.dumps(items)
        with self._lock:
            self._conversations[key, response_id] = text
            self._bytes += len(text)
            while self._bytes > _MAX_BYTES or len(self._conversations) > _MAX_RESPONSES:
                self._bytes -= len(self._conversations.popitem(last=False)[1])

    def items(self, key: str, response_id: Any) -> list[Item]:
        if response_id is None:
            return []
        if (text := self._conversations.get((key, str(response_id)))) is None:
            raise ApiError(
                f"The response {response_id!s:.80} is not stored. Send the whole conversation instead.",
                "previous_response_not_found",
                "previous_response_id",
            )
        items: list[Item] = json.loads(text)
        return items
