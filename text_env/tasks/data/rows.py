"""Validates a row of data, and extracts its question or its conversation."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ...errors import TextEnvError, users_code
from ..pictures import illustrated, is_picture
from ..rewards.answers import BuiltinReward
from ..rewards.numerals import check_separators
from .cells import BadCell, as_text, is_blank, plain
from .chats.conversations import Conversation, Message, is_serialised, read_messages
from .identity import Identify, cells_of, digest, identity_of, text_of
from .picture_cells import PICTURE_COLUMNS, with_pictures
from .table_row import folder_of

Row = Mapping[str, Any]
COLUMNS = "question", "messages", "answer", "level", "tolerance", "split", "image"
_SHAREGPT_COLUMN, _TRL_COLUMN = "conversations", "prompt"


@dataclass(frozen=True)
class RowReader:
    """Returns rows with a `question` that is text, and with the other standard column names added.

    Other cells are left as they are, because a task's own reward may rely on their types.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    """Maps a standard column name, such as `question`, to the name that the data uses."""
    reward: BuiltinReward | None = None
    """The task's built-in reward. It is None if the task uses none, and a row then needs no answer."""
    prefers_prompt: bool = False
    """Whether a `prompt` column wins over a question. Data for TRL often has both."""
    identify: Identify | None = None
    """The task's own `identity`, if it has one."""
    opens_files: bool = True
    """Whether a picture in a conversation may be a path."""
    shows_question: ClassVar[bool] = True
    """Whether the model is shown a row's question and nothing else."""

    @property
    def names(self) -> list[str]:
        return [*(self.columns.get(name, name) for name in COLUMNS[:3]), _SHAREGPT_COLUMN, _TRL_COLUMN]

    def shown(self, row: Row) -> Row:
        """Return the cells that the problem may depend on."""
        if not self.shows_question:
            return row
        if any(name in row for name in PICTURE_COLUMNS):
            with suppress(BadCell):  # It is reported where the row's other columns are checked.
                return {"question": with_row_pictures(row, row["question"])}
        return {"question": row["question"]}

    def identity(self, row: Row, columns: Sequence[str]) -> str:
        """Return the hash that copies of a row's problem share. `columns` are those that identify it."""
        if self.identify is None:
            return identity_of(cells_of(self.shown(row), columns))
        with users_code("The task's `identity`"):
            return digest(text_of(self.identify(row)))

    def read(self, raw_row: Any, place: str) -> Row:
        """Read a row that stands alone."""
        row = self._read(raw_row, place)
        self._check_numbers([row], [place])
        return row

    def read_all(self, raw_rows: Sequence[Any]) -> list[Row]:
        """Read a data set. One row's answer may show what the comma in another's means."""
        rows = [self._read(row, place_of(row, index)) for index, row in enumerate(raw_rows)]
        self._check_numbers(rows, (place_of(row, index) for index, row in enumerate(raw_rows)))
        return rows

    def _check_numbers(self, rows: Iterable[Row], places: Iterable[str]) -> None:
        if self.reward and self.reward.reads_numbers:
            check_separators(zip(places, (as_text(row["answer"]) for row in rows), strict=True))

    def _read(self, raw_row: Any, place: str) -> Row:
        if not isinstance(raw_row, Mapping):
            raise TextEnvError(f"{place} must be a dict with a question, but is {raw_row!r:.80}.")
        overrides = {name: self._cell(raw_row, column, place) for name, column in self.columns.items()}
        if self._uses_prompt(raw_row):
            overrides["question"] = raw_row[_TRL_COLUMN]
        row: Row = ChainMap(overrides, raw_row) if overrides else raw_row  # type: ignore[arg-type]
        if converted := self._convert(row, place, hasattr(raw_row, "place"), "question" in overrides):
            row = ChainMap(overrides | converted, raw_row)  # type: ignore[arg-type]
        for name in ("question", "answer") if self.reward else ("question",):
            if is_blank(row.get(name)):
                if name not in row:
                    self._cell(raw_row, name, place)
                raise TextEnvError(f"{place} has an empty '{self.columns.get(name, name)}'.")
        try:
            if self.reward:
                self.reward.expects(row)
        except BadCell as error:
            raise TextEnvError(f"{place}: the answer {row['answer']!r:.80} {error}.") from None
        return row

    def _uses_prompt(self, row: Row) -> bool:
        if self.columns.keys() & {"question", "messages"}:
            return False
        others = () if self.prefers_prompt else ("question", "messages", _SHAREGPT_COLUMN)
        return all(is_blank(row.get(name)) for name in others) and not is_blank(row.get(_TRL_COLUMN))

    def _convert(self, row: Row, place: str, from_file: bool, is_chosen: bool) -> dict[str, Any]:
        """Return the cells to replace, so that the row's question is a text or a conversation."""
        original = row.get("question")
        log_column = _SHAREGPT_COLUMN if is_blank(row.get("messages")) else "messages"
        log = row.get(log_column)
        if log is None and type(original) is str and "{" not in original:
            return {}  # Most rows need nothing, and a file may have millions.
        try:
            question = illustrated(original) or plain(original, is_picture)
        except BadCell as error:
            raise TextEnvError(f"{place}: the question {error}.") from None
        if isinstance(question, list) or (
            from_file and isinstance(question, str) and is_serialised(question)
        ):
            return self._conversation(question, row, place)
        if not is_blank(log):
            if is_blank(question) or self.columns.keys() & {"question", "messages"} == {"messages"}:
                return self._conversation(log, row, place)
            if not is_chosen and _says_more(log, question, folder_of(row)):
                raise TextEnvError(
                    f"{place} has both a question and a conversation that differs from it. Choose one, with "
                    f'columns={{"question": "question"}} or columns={{"messages": "{log_column}"}}.'
                )
        try:
            text = original if is_blank(question) else as_text(question)
        except BadCell as error:
            raise TextEnvError(f"{place}: the question {original!r:.80} {error}.") from None
        return {} if text is original else {"question": text}

    def _conversation(self, log: Any, row: Row, place: str) -> dict[str, Any]:
        try:
            messages = read_messages(log, folder=folder_of(row) if self.opens_files else None)
        except BadCell as error:
            raise TextEnvError(f"{place}: the messages {error}.") from None
        cells: dict[str, Any] = {}
        if _ends_with_reply(messages):  # SFT data ends with the answer, which must stay hidden.
            if self.prefers_prompt and self._uses_prompt(row):
                raise TextEnvError(
                    f"{place}: the prompt ends with an assistant's message, which the model cannot continue."
                )
            reply = messages.pop()["content"]
            if is_blank(row.get("answer")):
                cells["answer"] = self.reward.reference_in(reply) if self.reward else reply
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise TextEnvError(
                f"{place}: the messages must end with a user message or a tool's result, or with a reply to "
                "one that makes no call."
            )
        if isinstance(system := plain(row.get("system")), str | bytes) and not is_blank(system):
            (first,) = read_messages([{"role": "system", "content": system}])
            messages = messages if first in messages else [first, *messages]
        return cells | {"question": Conversation(messages)}

    def _cell(self, row: Row, name: str, place: str) -> Any:
        if name not in row:
            raise TextEnvError(
                f"{place} has no '{name}'. Its keys are: {', '.join(map(str, row))}. "
                'If the data uses other names, map them as in columns={"answer": "label"}.'
            )
        return row[name]


class SimulationRowReader(RowReader):
    """Reads the rows that start simulations. They may have any columns."""

    shows_question = False

    @property
    def names(self) -> list[str]:
        return []

    def _read(self, raw_row: Any, place: str) -> Row:
        if not isinstance(raw_row, Mapping):
            raise TextEnvError(f"{place} must be a dict, but is {raw_row!r:.80}.")
        overrides = {name: self._cell(raw_row, column, place) for name, column in self.columns.items()}
        return {**raw_row, **overrides} if overrides else raw_row


def messages_of(question: str) -> list[Message]:
    return (
        question.messages if isinstance(question, Conversation) else [{"role": "user", "content": question}]
    )


def with_row_pictures(row: Row, question: str) -> str:
    """Return a question with the pictures of the row's `image` or `images` column."""
    if (shown := with_pictures(row, messages := messages_of(question))) is messages:
        return question
    return Conversation(shown) if isinstance(question, Conversation) else shown[0]["content"]


def place_of(raw_row: Any, index: int) -> str:
    """Return where a row is in its file or its list, for error messages."""
    return getattr(raw_row, "place", None) or f"data[{index}]"


def _ends_with_reply(messages: Sequence[Message]) -> bool:
    return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def _says_more(log: Any, question: Any, folder: Path) -> bool:
    """Return whether a cell is a conversation that would show the model more than the question does."""
    try:
        messages = read_messages(log, folder=folder)
        shown = messages[:-1] if _ends_with_reply(messages) else messages
        return any(message["content"].strip() != as_text(question).strip() for message in shown)
    except BadCell:
        return False
