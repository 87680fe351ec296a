"""The interface between the episode loop and a dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import TextEnvError
from ..records.episode import Call, End
from ..records.segment import Segment
from ..tasks.data.chats.conversations import Conversation, Message
from ..tasks.task import Task
from ..tasks.tools.tool import Tool
from .codec import Codec
from .thinking import CallPattern, Thinking

Tools = Mapping[str, Tool]


@dataclass(frozen=True)
class ParsedTurn:
    """The content of a turn, independent of the dialect in which it was written."""

    calls: list[Call] = field(default_factory=list)
    """A call that could not be parsed has the error `malformed`, and its result says why."""
    answer: str | None = None
    said: str = ""
    """The text before the calls."""
    thought: str = ""
    stop_reason: End | None = None
    """Why the turn stopped, if the player knows. Otherwise that is worked out from its tokens."""
    ending: str | None = None
    """The text that only closes the turn, if the player knows."""


class Dialect:
    description = ""
    """A short description of the call format, which is shown in a run's header."""
    call_opening = ""
    """The text with which a turn's calls begin."""
    thinking: Thinking | None = None
    opens_thinking = False
    """Whether a turn begins inside a thinking block."""
    hides_past_thinking = False
    """Whether an opening leaves out the thinking in the texts of earlier turns."""
    several_calls = False
    """Whether a turn may hold more than one call."""
    answer_replaces_text = False
    """Whether an answer may leave out text that the turn had before it."""
    end_ids: frozenset[int] = frozenset()
    """Tokens that end a turn, in addition to the model's end-of-sequence tokens."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Strings that must not be encoded as control tokens when they appear in data."""
        return (self.thinking.start, self.thinking.end) if self.thinking else ()

    @property
    def call_pattern(self) -> CallPattern:
        return None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return ()

    @property
    def reserved(self) -> tuple[str, ...]:
        """Strings that would change how a call is parsed if they appeared in its arguments."""
        return *self.stop_strings, *([self.thinking.start] if self.thinking else [])

    @property
    def may_think(self) -> bool:
        """Whether the model's template or the user expects a thinking block before a call."""
        has_budget = self.thinking is not None and self.thinking.budget is not None
        return self.opens_thinking or self.hides_past_thinking or has_budget

    def check_writable(self, call: Call, codec: Codec, what: str) -> None:
        """An argument may be copied from data. A marker in that data would end the turn or add a call."""
        text = str(call.arguments)
        if any(marker in text for marker in self.reserved) or codec.quote(text) != text:
            raise TextEnvError(
                f"{what} of {call.name} cannot be written in this dialect, because its arguments contain a "
                f"marker or a special token: {text:.200}"
            )

    def opening(self, codec: Codec, task: Task, tools: Tools, text: str) -> Segment:
        """Return the prompt of a context: the task's instructions, followed by the simulation's `text`."""
        raise NotImplementedError

    def following(self, text: str) -> "Dialect":
        """Return the dialect of the turn that follows `text`, which is a prompt or a reply."""
        return self

    def for_task(self, task: Task) -> "Dialect":
        """Return the dialect of one of the tasks in a mix."""
        return self

    def ending_of(self, turn: str) -> str:
        """Return the end of a turn that only closes it."""
        return ""

    def is_over(self, text: str, new_length: int) -> bool:
        """Return whether the last `new_length` characters end the turn. `text` excludes thinking blocks."""
        return any(stop in text[-new_length - len(stop) :] for stop in self.stop_strings)

    def read(self, turn: str, tools: Tools) -> ParsedTurn:
        raise NotImplementedError

    def write(self, parsed: ParsedTurn, tools: Tools) -> str:
        """Return the text of a turn. This is the inverse of `read`."""
        raise NotImplementedError

    def reply(self, codec: Codec, turn: str, calls: Sequence[Call], note: str) -> Segment:
        """Return the segment after a turn: its calls' results, or the simulation's `note` if it had none."""
        raise NotImplementedError

    def continuation(
        self, codec: Codec, turn: str, calls: Sequence[Call], later: Sequence[Message]
    ) -> Segment:
        """Return the segment after a turn whose results, if it has any, are followed by `later` messages."""
        note = str(Conversation(list(later))) if later else ""
        if calls and note:
            calls = [*calls[:-1], replace(calls[-1], result=f"{calls[-1].result}\n{note}")]
        return self.reply(codec, turn, calls, note)

    def write_thought(self, thought: str) -> str:
        return f"{self.thinking.start}\n{thought}\n{self.thinking.end}\n" if self.thinking and thought else ""

    def split(self, turn: str) -> tuple[str, str]:
        """Return a turn's thinking and its remaining text. Calls and answers count only in the latter."""
        if self.thinking is None:
            return "", turn
        return self.thinking.split(turn, self.opens_thinking, self.call_pattern)


def malformed(text: str, reason: str) -> Call:
    return Call("", text, reason, "malformed")
