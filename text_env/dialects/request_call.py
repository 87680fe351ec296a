"""The `request_call` dialect.

The model writes `<request><Name>query<call>` and receives `result<response>`. `<submit>` ends the episode.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..records.episode import Call
from ..records.segment import Segment
from ..tasks.task import Task
from ..tasks.tools.tool import Tool
from .codec import Codec
from .dialect import Dialect, ParsedTurn, Tools, malformed
from .openings import plain_opening
from .thinking import CallPattern, Thinking
from .tools import arguments


@dataclass(frozen=True)
class RequestCall(Dialect):
    """A dialect whose markers are matched as literal text, so each method runs in linear time."""

    request: str = "<request>"
    call: str = "<call>"
    response: str = "<response>"
    submit: str = "<submit>"
    thinking: Thinking | None = None
    description = "<request> and <call> markers"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.request, self.call, self.response, self.submit, *super().markers

    @property
    def call_opening(self) -> str:  # type: ignore[override]
        return self.request

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return self.call, self.submit

    @property
    def call_pattern(self) -> CallPattern:
        return re.compile(rf"{re.escape(self.request)}.*?(?:{re.escape(self.call)}|\Z)", re.DOTALL)

    def opening(self, codec: Codec, task: Task, tools: Tools, text: str) -> Segment:
        def earlier_turn(content: str, calls: Sequence[Call]) -> str:
            # A tool of the same name may have other parameters, so only matching arguments are abbreviated.
            for call in calls:
                tool = tools.get(call.name)
                matching = tool if tool and tool.parameters == list(call.arguments) else None
                content += f"{self.write_call(call, matching)}{call.result}{self.response}"
            return content

        if (prompt := task.prompt_for("request_call")) is not None:
            return plain_opening(codec, prompt, text, "", earlier_turn)
        if task.instructions is None:
            prompt = self.outline(tools, task.answer_form)
        else:
            prompt = f"{task.instructions}\n\n{self._manual(task, tools)}\n\n"
        return plain_opening(codec, prompt, text, "\n", earlier_turn)

    def read(self, turn: str, tools: Tools) -> ParsedTurn:
        thought, rest = self.split(turn)
        text, submitted, _ = rest.partition(self.submit)
        if submitted:
            return ParsedTurn(answer=text, thought=thought)
        calls = []
        if self.request in rest and self.call in rest:
            calls = [self.call_of(rest, *self.parse(rest) or (None, None))]
        return ParsedTurn(calls, said=rest.partition(self.request)[0], thought=thought)

    def ending_of(self, turn: str) -> str:
        return turn[turn.rindex(self.submit) :] if self.submit in self.split(turn)[1] else ""

    def parse(self, turn: str) -> tuple[str, str] | None:
        """Return the tool name and the query of a turn's first call, or None if it has no well-formed one."""
        body, called, _ = turn.partition(self.request)[2].partition(self.call)
        name, named, query = body.partition("<")[2].partition(">")
        # The name is stripped, because SentencePiece decodes a space after a marker that is a single token.
        return (name.strip(), query) if called and named else None

    @staticmethod
    def call_of(turn: str, name: str | None, query: str | None) -> Call:
        is_malformed = name is None or query is None
        return malformed("", f"Unknown tool call: {turn}") if is_malformed else Call(str(name), str(query))

    def write(self, parsed: ParsedTurn, tools: Tools) -> str:
        text = self.write_thought(parsed.thought) + parsed.said
        text += "".join(self.write_call(call, tools.get(call.name)) for call in parsed.calls)
        return text if parsed.answer is None else text + parsed.answer + self.submit

    def write_call(self, call: Call, tool: Tool | None) -> str:
        query = (
            call.arguments if isinstance(call.arguments, str) else arguments.to_query(call.arguments, tool)
        )
        return f"{self.request}<{call.name}>{query}{self.call}"

    def reply(self, codec: Codec, turn: str, calls: Sequence[Call], note: str) -> Segment:
        return codec.segment("tool", data=(calls[0].result or "") if calls else note, after=self.response)

    def outline(self, tools: Tools, answer: str | None) -> str:
        """Build a prompt for a task without instructions, from its tools and its answer format.

        The prompt sketches two example episodes, because a description alone does not get a small model to
        call tools.
        """
        lines = ["Do each task by calling tools." if tools else "Do each task."]
        for name, tool in tools.items():
            lines.append(f"{name}: {tool.description}".removesuffix(": "))
            for key, schema in tool.schema["properties"].items():
                choices = arguments.choices(tool, key)
                notes = schema.get("description", ""), f"One of: {', '.join(choices)}." if choices else ""
                lines += [f"  {key}: {note}" for note in notes if note]
            lines += arguments.details(tool)
        all_tools = list(tools.values())
        for number, title, shown in (1, "An example.", all_tools), (2, "Another example.", all_tools[:1]):
            lines += ["", f"Task: {title}"]
            lines += [
                f"{self.write_call(arguments.example(t, number), t)}result{self.response}" for t in shown
            ]
            lines += [] if answer is None else [answer + self.submit]
        return "\n".join([*lines, "", "Task: "])

    def _manual(self, task: Task, tools: Tools) -> str:
        lines = []
        if tools:
            lines += ["Tools:", *map(arguments.manual, tools.values())]
            form = f"{self.request}<name>argument{self.call}"
            lines.append(f"Call one as {form}. Several arguments go in a JSON object.")
        if task.answer_rule and task.wording_version == 1:
            lines.append(f"End with {task.answer_form}{self.submit}")
        elif task.answer_rule:
            lines.append(f"{task.answer_rule}\nThen write {self.submit}")
        return "\n".join(lines)
