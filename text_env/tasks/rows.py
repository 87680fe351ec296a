"""What a row of data must hold, and the question or conversation that it poses."""

import json
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..errors import TextEnvError
from .rewards import ReadyReward

Row = Mapping[str, Any]
COLUMNS = "question", "messages", "answer", "level", "tolerance"
_ROLES = "system", "user", "assistant"


class Conversation(str):
    """Chat messages that open an episode. As text, it is what a dialect with no turns shows."""

    messages: list[dict[str, str]]

    def __new__(cls, messages: list[dict[str, str]]) -> Self:
        lines = (f"{own['role'].capitalize()}: {own['content']}" for own in messages)
        text = super().__new__(cls, "\n".join(lines) if len(messages) > 1 else messages[0]["content"])
        text.messages = messages
        return text

    def __getnewargs__(self) -> Any:
        return (self.messages,)


@dataclass(frozen=True)
class RowReader:
    columns: Mapping[str, str] = field(default_factory=dict)
    """The data's own names, by ours."""
    reward: ReadyReward | None = None
    """With a reward of the user's own, a row needs no answer."""

    @property
    def names(self) -> list[str]:
        return [self.columns.get(name, name) for name in COLUMNS[:3]]

    def read(self, given: Any, place: str) -> Row:
        """The row with a `question`, and with our names beside its own. Raises where it is unusable."""
        place = getattr(given, "place", place)
        if not isinstance(given, Mapping):
            raise TextEnvError(f"{place} must be a dict with a question, but is {given!r:.80}.")
        ours = {name: self._cell(given, theirs, place) for name, theirs in self.columns.items()}
        row: Row = ChainMap(ours, given) if ours else given  # type: ignore[arg-type]
        question = row.get("question")
        if isinstance(question, list | tuple) or (_is_blank(question) and not _is_blank(row.get("messages"))):
            messages = _messages(question if isinstance(question, list | tuple) else row["messages"], place)
            ours = dict(ours)
            if messages[-1]["role"] == "assistant":  # as in data for fine-tuning; it must not be shown
                reply = messages.pop()["content"]
                ours["answer"] = reply if _is_blank(row.get("answer")) else row["answer"]
            if not messages or messages[-1]["role"] != "user":
                raise TextEnvError(
                    f"{place}: the messages must end with the user's, or with the reply to it."
                )
            row = ChainMap(ours | {"question": Conversation(messages)}, given)  # type: ignore[arg-type]
        for name in ("question", "answer") if self.reward else ("question",):
            if _is_blank(row.get(name)):
                self._cell(given, self.columns.get(name, name), place)
                raise TextEnvError(f"{place} has an empty '{self.columns.get(name, name)}'.")
        try:
            if self.reward:
                self.reward.expects(row)
        except ValueError as why:
            raise TextEnvError(f"{place}: the answer {row['answer']!r:.80} {why}.") from None
        return row

    def _cell(self, row: Row, name: str, place: str) -> Any:
        if name not in row:
            raise TextEnvError(
                f"{place} has no '{name}'. Its keys are: {', '.join(map(str, row))}. "
                'Give other names as in columns={"question": "prompt"}.'
            )
        return row[name]


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _messages(given: Any, place: str) -> list[dict[str, str]]:
    try:
        listed: Sequence[Any] = json.loads(given) if isinstance(given, str) else given
        messages = [{"role": own["role"].lower(), "content": own["content"]} for own in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        messages = []
    if not messages or any(m["role"] not in _ROLES or not isinstance(m["content"], str) for m in messages):
        raise TextEnvError(
            f"{place}: messages must be a list of objects, each with a role ({', '.join(_ROLES)}) and a text "
            f"as its content, but are {given!r:.80}."
        )
    return messages
