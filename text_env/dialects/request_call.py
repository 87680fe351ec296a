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
        return (name, query) if called and named else None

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
        """A prompt for a task that has none, from its tools' schemas and the form of its answer."""
        lines = ["You can call these tools.", ""] if tools else []
        for name, tool in tools.items():
            properties = tool.schema["properties"]
            lines.append(f"{name}: {tool.description}".removesuffix(": "))
            for key, about in properties.items():
                choices = [str(value) for kind in tool.kinds(key) for value in kind.get("enum", ())]
                notes = about.get("description", ""), f"One of: {', '.join(choices)}." if choices else ""
                lines += [f"  {key}: {note}" for note in notes if note]
            example = Call(name, {key: _example(key, tool.kinds(key)[0]) for key in properties})
            lines += [f"Example: {self.write_call(example, tool)}", ""]
        if answer is not None:
            lines += [f"End with your answer: {self.write_answer(answer)}", ""]
        return "".join(f"{line}\n" for line in lines)


def _example(name: str, schema: Mapping[str, Any]) -> Any:
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    fields = {key: _example(key, about) for key, about in schema.get("properties", {}).items()}
    by_type = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": fields}
    return by_type.get(schema.get("type", ""), name)
