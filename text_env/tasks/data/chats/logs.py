"""Reads a row of a file of chat logs: its messages, and the columns that say how to train on them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ....errors import TextEnvError
from ...tools.tool import Tool
from ..cells import BadCell, is_blank, plain
from ..picture_cells import with_pictures
from ..row_fields import has_value, naming, refuse_media, template_options, tools_of, with_system
from ..table_row import TableRow
from .conversations import is_serialised, read_messages
from .messages import Message, from_json, read_weight

LOG_COLUMNS = "messages", "conversations", "completion"
_REFUSED_COLUMNS = "documents", "mask", "loss_mask"
_REPLY_COLUMNS = "chosen", "response", "choices", "output"


@dataclass(frozen=True)
class Log:
    messages: list[Message]
    tools: dict[str, Tool] | None
    """The tools that the log declares. Without any, the prompt shows the task's."""
    options: dict[str, Any]
    """Its own options for the chat template."""
    task: str | None
    place: str


def read_log(row: TableRow, task_names: Collection[str | None]) -> Log:
    name = None if None in task_names else row.get("task")
    if name not in task_names:
        raise TextEnvError(f"{row.place} must name its 'task', as one of: {', '.join(map(str, task_names))}.")
    with naming(row.place):
        messages = _joined(with_system(row, with_pictures(row, _messages(row))))
        _check(row, messages)
        if not _is_wanted(row):
            messages = [message | {"weight": 0} for message in messages]
        tools = {} if row.get("tool_choice") == "none" else tools_of(row)
        return Log(_with_last_results(messages), tools, template_options(row), name, row.place)


def _messages(row: TableRow) -> list[Message]:
    """With a `completion`, as in TRL's prompt-completion data, only that is trained on."""
    has_completion = has_value(row.get("completion"))
    columns = [*LOG_COLUMNS[:2], *["prompt"] * has_completion]
    if (column := next((name for name in columns if not is_blank(row.get(name))), None)) is None:
        raise BadCell(f"is neither a chat log with 'messages' nor an episode. It has: {', '.join(row)}")
    try:
        log = _as_messages(row[column], "user") if column == "prompt" else row[column]
        messages = read_messages(log, folder=row.folder)
        if not has_completion or (column != "prompt" and messages[-1]["role"] == "assistant"):
            return messages
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        return prompt + read_messages(_as_messages(row["completion"], "assistant"), folder=row.folder)
    except BadCell as error:
        raise TextEnvError(f"{row.place}: the messages {error}.") from None


def _as_messages(cell: Any, role: str) -> Any:
    is_text = isinstance(cell := plain(cell), str) and not is_serialised(cell)
    return [{"role": role, "content": cell}] if is_text else cell


def _joined(messages: list[Message]) -> list[Message]:
    """Join a turn's thinking or text to the message that continues it. Alone, it would end the turn."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        is_same_turn = last.get("role") == message["role"] == "assistant" and "tool_calls" not in last
        is_continued = is_same_turn and ("tool_calls" in message or not last["content"])
        if is_continued and last.get("weight", 1) == message.get("weight", 1):
            keys = [key for key in ("content", "reasoning_content") if last.get(key)]
            joined[-1] = message | {k: "\n".join(filter(None, [last[k], message.get(k)])) for k in keys}
        else:
            joined.append(message)
    return joined


def _check(row: TableRow, messages: list[Message]) -> None:
    if next((m["role"] for m in messages if m["role"] != "system"), None) != "user":
        raise TextEnvError(f"{row.place}: the first message after any system message must be the user's.")
    refuse_media(row)
    for name in filter(lambda name: has_value(row.get(name)), _REFUSED_COLUMNS):
        raise BadCell(f"has '{name}', which a warm start cannot use. Put it in the messages, or remove it")
    if has_value(form := row.get("response_format")) and "schema" in str(form):
        raise BadCell("has a 'response_format', which the model would not see. Put it in the system message")
    replies = [name for name in _REPLY_COLUMNS if has_value(row.get(name))]
    if replies and messages[-1]["role"] != "assistant":
        raise BadCell(f"has its last reply in '{replies[0]}'. Make that the last of its messages")
    for message in messages:
        if (weight := message.get("weight", 0)) not in (0, 1):
            raise BadCell(f"has a message of weight {weight}. A weight must be 0 or 1")
        if weight and message["role"] != "assistant":
            raise BadCell(
                f"gives a weight to a {message['role']} message. Only the assistant's are trained on"
            )
    trained = (m for m in messages if m["role"] == "assistant" and m.get("weight") != 0)
    if len(names := {str(message["name"]) for message in trained if "name" in message}) > 1:
        raise BadCell(
            f"has several assistants: {', '.join(sorted(names))}. Give a weight of 0 to all but the one "
            "to imitate"
        )


def _is_wanted(row: TableRow) -> bool:
    """Data for KTO marks the replies that a model should avoid with a `label` or a `kto_tag` of false."""
    weight = 1 if is_blank(row.get("weight")) else read_weight(plain(row["weight"]))
    if weight not in (0, 1):
        raise BadCell(f"has the weight {weight}. A weight must be 0 or 1")
    labels = (plain(row.get(name)) for name in ("label", "kto_tag"))
    return bool(weight) and all(
        (from_json(x.lower()) if isinstance(x, str) else x) is not False for x in labels
    )


def _with_last_results(messages: list[Message]) -> list[Message]:
    """A log may end before its last calls have their results. No turn follows, so these are never read."""
    last = max(index for index, message in enumerate(messages) if message["role"] != "tool")
    unanswered = messages[last].get("tool_calls", [])[len(messages) - 1 - last :]
    return messages + [{"role": "tool", "content": ""} for _ in unanswered]
