"""The `line` dialect: a call is one line, `TOOL_CALL: {"tool_name": ..., "arguments": {...}}`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.task import Task
from .codec import Codec
from .dialect import Dialect, ParsedTurn, Tools, malformed
from .openings import plain_opening
from .thinking import CallPattern, Thinking
from .tools import arguments

_CALL_FORMAT = 'TOOL_CALL: {"tool_name": "name", "arguments": {"parameter": "value"}}'
_ANSWER = "ANSWER:"
_CALL = re.compile(r"^[^\S\n]*TOOL_CALL[^\S\n]*:(.*)", re.IGNORECASE | re.MULTILINE)


class LineCalls:
    """Reads and writes calls and results as lines, either in plain text or inside chat turns."""

    pattern, opening = _CALL, "TOOL_CALL:"

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """Return the text before the first call, and the calls."""
        lines = list(_CALL.finditer(text))
        return text[: lines[0].start() if lines else None], [_parse_call(line[1].strip()) for line in lines]

    def write(self, content: str, calls: Sequence[Call], tools: Tools) -> str:
        objects = ({"tool_name": call.name, "arguments": arguments.to_write(call, tools)} for call in calls)
        lines = [f"TOOL_CALL: {json.dumps(call, ensure_ascii=False)}" for call in objects]
        return "\n".join([content.rstrip(), *lines] if content.strip() else lines)

    def results(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"TOOL_RESULT: {call.result}" for call in calls)

    def exchange(self, content: str, calls: Sequence[Call]) -> tuple[str, str]:
        """Return an earlier turn of a conversation, and its results."""
        return self.write(content, calls, {}), self.results(calls)

    def manual(self, tools: Tools) -> str:
        if not tools:
            return ""
        lines = ["Tools:", *map(arguments.manual, tools.values())]
        return "\n".join(
            [*lines, "To call one, write a line of this form, and wait for its result:", _CALL_FORMAT]
        )


@dataclass(frozen=True)
class Line(Dialect):
    """The dialect without a chat template. A turn ends with its first call, or with the answer line."""

    keyword: str | None = None
    """The task's answer keyword, which starts the answer line. Case and indentation are ignored.

    With a keyword, the answer is the turn up to the end of that line. Without one, the answer is the text
    after `ANSWER:`.
    """
    thinking: Thinking | None = None
    eos: str = ""
    """The end-of-sequence token's text, which may end a line in place of a newline."""
    several_calls: bool = False
    """This is true when a scripted policy stands in for a chat model, which may make several calls a turn."""
    description = "TOOL_CALL lines"
    answer_replaces_text = True
    calls = LineCalls()
    call_opening = calls.opening

    @property
    def call_pattern(self) -> CallPattern:
        return _CALL

    def opening(self, codec: Codec, task: Task, tools: Tools, text: str) -> Segment:
        if (prompt := task.prompt_for("line")) is None:
            # A simulation's instructions already say how the episode ends, so they need no default rule.
            needs_rule = task.simulation is None or task.instructions is None
            rule = task.answer_rule or (task.ending_rule(_ANSWER) if needs_rule else None)
            parts = task.instructions, self.calls.manual(tools), rule
            prompt = "".join(f"{part}\n\n" for part in parts if part)
        return plain_opening(codec, prompt, text, "" if text.endswith("\n") else "\n", self._earlier_turn)

    def for_task(self, task: Task) -> Dialect:
        return replace(self, keyword=task.answer_keyword)

    def _earlier_turn(self, content: str, calls: Sequence[Call]) -> str:
        return "\n".join(self.calls.exchange(content, calls))

    def is_over(self, text: str, new_length: int) -> bool:
        if "\n" not in text[-new_length:]:
            return False
        completed_lines = text[text.rfind("\n", 0, -new_length) + 1 : text.rindex("\n") + 1]
        return bool(_CALL.search(completed_lines) or self._answer_line(completed_lines))

    def read(self, turn: str, tools: Tools) -> ParsedTurn:
        ended = self.eos and turn.endswith(self.eos)
        thought, rest = self.split(turn.removesuffix(self.eos) + "\n" if ended else turn)
        content, calls = self.calls.read(rest, tools)
        if line := self._answer_line(content):
            return ParsedTurn(
                answer=(content[: line.end()] if self.keyword else line[1]).strip(), thought=thought
            )
        return ParsedTurn(calls, said=content, thought=thought)

    def write(self, parsed: ParsedTurn, tools: Tools) -> str:
        text = self.calls.write(parsed.said, parsed.calls, tools)
        if parsed.answer is not None:
            has_keyword = self.keyword and self._answer_line(parsed.answer + "\n")
            text = (
                parsed.answer
                if has_keyword
                else " ".join([self.keyword or _ANSWER, *parsed.answer.splitlines()])
            )
        return self.write_thought(parsed.thought) + text + "\n"

    def reply(self, codec: Codec, turn: str, calls: Sequence[Call], note: str) -> Segment:
        return codec.segment(
            "tool", "" if turn.endswith("\n") else "\n", self.calls.results(calls) or note, "\n"
        )

    def _answer_line(self, text: str) -> re.Match[str] | None:
        """Find an answer line that ends in a newline. A line that was cut off may hold half a number."""
        line = rf"^[^\S\n]*{re.escape(self.keyword or _ANSWER)}(.*)\n"
        return re.search(line, text, re.IGNORECASE | re.MULTILINE)


def _parse_call(text: str) -> Call:
    try:
        return arguments.json_call(text, "tool_name")
    except arguments.Unreadable as reason:
        return malformed(text, f"Malformed call: {reason}. Write one line: {_CALL_FORMAT}")
