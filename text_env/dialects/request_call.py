"""The `request_call` dialect: `<request><Name>query<call>`, then `result<response>`; `<submit>` ends."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..episode import Call
from ..tasks.tool import BadArguments, Tool


@dataclass(frozen=True)
class RequestCall:
    """Markers are literal text, and every method takes time in proportion to its input."""

    request: str = "<request>"
    call: str = "<call>"
    response: str = "<response>"
    submit: str = "<submit>"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.request, self.call, self.response, self.submit

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return self.call, self.submit

    def answer(self, turn: str) -> str | None:
        """The text that a turn submits, if it does."""
        text, marker, _ = turn.partition(self.submit)
        return text if marker else None

    def attempts_call(self, turn: str) -> bool:
        return self.request in turn and self.call in turn

    def parse(self, turn: str) -> tuple[str, str] | None:
        """The tool's name and the query of a turn's first call; None if it has no well-formed one."""
        body, called, _ = turn.partition(self.request)[2].partition(self.call)
        name, named, query = body.partition("<")[2].partition(">")
        # Stripped, as SentencePiece decodes a space after a marker that is a token of its own.
        return (name.strip(), query) if called and named else None

    def arguments(self, tool: Tool, query: str) -> dict[str, Any]:
        """A query is a tool's one argument, or a JSON object of several."""
        names = tool.parameters
        if not names or not (tool.required or query.strip()):
            return {}
        if len(names) == 1 and tool.takes_text(names[0]):
            return {names[0]: query}
        try:
            value = json.loads(query)
        except (ValueError, RecursionError):
            value = query.strip()
        if isinstance(value, dict) and (len(names) > 1 or list(value) == names):
            return value
        if len(tool.required) > 1:
            raise BadArguments(f"write a JSON object with the keys {', '.join(names)}")
        name = (tool.required or names)[0]
        return {name: query if tool.takes_text(name) else value}

    def write_call(self, call: Call, tool: Tool | None) -> str:
        query = call.arguments
        if not isinstance(query, str):
            lone = next(iter(query.values())) if tool and len(tool.parameters) == len(query) == 1 else query
            query = lone if isinstance(lone, str) else json.dumps(lone) if query else ""
        return f"{self.request}<{call.name}>{query}{self.call}"

    def write_answer(self, answer: str) -> str:
        return answer + self.submit

    def instructions(self, tools: Mapping[str, Tool], answer: str | None) -> str:
        """A prompt for a task that has none, from its tools' schemas and the form of its answer.

        It shows two episodes in outline, since a small model makes no call from a description alone.
        """
        lines = ["Do each task by calling tools." if tools else "Do each task."]
        for name, tool in tools.items():
            lines.append(f"{name}: {tool.description}".removesuffix(": "))
            for key, about in tool.schema["properties"].items():
                choices = [str(value) for kind in tool.kinds(key) for value in kind.get("enum", ())]
                notes = about.get("description", ""), f"One of: {', '.join(choices)}." if choices else ""
                lines += [f"  {key}: {note}" for note in notes if note]
        for number, title, names in (1, "An example.", list(tools)), (2, "Another example.", list(tools)[:1]):
            lines += ["", f"Task: {title}"]
            for name in names:
                tool = tools[name]
                call = Call(name, {key: _example(key, tool.kinds(key)[0], number) for key in tool.parameters})
                lines.append(f"{self.write_call(call, tool)}result{self.response}")
            lines += [] if answer is None else [self.write_answer(answer)]
        return "\n".join([*lines, "", "Task: "])


def _example(name: str, schema: Mapping[str, Any], number: int) -> Any:
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    fields = {key: _example(key, about, number) for key, about in schema.get("properties", {}).items()}
    by_type = {"integer": number, "number": number + 0.5, "boolean": True, "array": [], "object": fields}
    return by_type.get(schema.get("type", ""), name)
