"""The chat template of an export, which renders a conversation as the run's dialect does.

It is the run's texts as constants, followed by a part from `jinja/`. A chat dialect then ends with the base
model's own template.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...config.groups import DialectSettings
from ...dialects.chat import Chat, system_text
from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, Tools
from ...dialects.line import Line
from ...dialects.selection import select_dialect
from ...dialects.templates.native import schema_of
from ...dialects.tools.arguments import manual
from ...models.loading.source import EXPORTED_TEMPLATE_MARK
from ...tasks.task import Task
from ...tasks.tools.tool import declared_tools
from ..stored import WordedTask

_QUESTION = "Zq7question"
# A dialect describes this tool in words of its own whenever it describes any.
_ANY_TOOL = declared_tools([{"name": "Zq7tool", "parameters": {"$defs": {"Name": {"type": "object"}}}}])


@dataclass(frozen=True)
class _Member:
    task: Task
    tools: Tools
    is_program: bool


@dataclass(frozen=True)
class TrainedFormat:
    """How a run prompted its model."""

    dialect: Dialect
    codec: Codec
    members: Mapping[str, _Member]
    knows_tools: bool
    """An earlier release stored only the names of the tools."""

    @classmethod
    def of(cls, config: Mapping[str, Any], tokenizer: Any, eos_ids: frozenset[int]) -> Self:
        stored, members = json.loads(config.get("tool_definitions", "{}")), {}
        for name, wording in config["wording"].get("tasks", {"": config["wording"]}).items():
            notes = stored.get(name, {"tools": [], "is_program": False})
            members[name] = _Member(
                WordedTask(wording, ()), declared_tools(notes["tools"]), notes["is_program"]
            )
        names = {field.alias or name for name, field in DialectSettings.model_fields.items()}
        settings = DialectSettings.model_validate({key: config[key] for key in names & config.keys()})
        first = next(iter(members.values())).task
        dialect = select_dialect(settings, first, tokenizer, eos_ids, config["max_new_tokens"])
        return cls(dialect, Codec(tokenizer, dialect.markers), members, bool(stored) or not config["tools"])

    @property
    def lists_tools(self) -> bool:
        """Whether the base model's template describes the tools, and writes the calls."""
        return (
            isinstance(self.dialect, Chat) and bool(self.dialect.native) and self.dialect.template.lists_tools
        )

    def template(self, picture_text: str = "") -> str:
        """`picture_text` stands for a picture in a dialect that does not use the base model's template."""
        dialect, constants = self.dialect, {name: self._constants(m) for name, m in self.members.items()}
        text = EXPORTED_TEMPLATE_MARK + _assigned("trained_tasks", constants)
        text += _defaulted("task_name", next(iter(constants))) + _assigned("lists_tools", self.lists_tools)
        text += _assigned("picture_text", picture_text) + _part("prompt")
        if not isinstance(dialect, Chat):
            return text + _part("line" if isinstance(dialect, Line) else "request_call")
        base = dialect.template
        text += "".join(
            _defaulted(name, value) for name, value in base.options.items() if name in base.source
        )
        text += _assigned("has_native_calls", bool(dialect.native)) + _assigned("has_system", base.has_system)
        return text + _part("chat") + base.dated_source(self.lists_tools)

    def is_reproduced_by(self, template: str) -> bool:
        """Whether the template gives each task's opening the tokens that it had in training."""
        tokenizer: Any = self.codec.tokenizer
        options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
        for name, member in self.members.items():
            trained = self.dialect.for_task(member.task).opening(
                self.codec, member.task, member.tools, _QUESTION
            )
            schemas = [schema_of(tool) for tool in member.tools.values()] or None
            messages = [{"role": "user", "content": _QUESTION}]
            if (
                tokenizer.apply_chat_template(messages, schemas, task_name=name, **options)
                != trained.token_ids
            ):
                return False
        return self.knows_tools or self.lists_tools

    def _constants(self, member: _Member) -> dict[str, Any]:
        """The prompt is `without_tools`, or the tools' entries between `before_tools` and `after_tools`."""
        task, tools = member.task, member.tools
        whole, end = self._prompt(task, tools)
        before, has_entries, after = self._prompt(task, _ANY_TOOL)[0].partition(manual(_ANY_TOOL["Zq7tool"]))
        described = {name: tool for name, tool in tools.items() if has_entries and manual(tool) in whole}
        return {
            "without_tools": self._prompt(task, {})[0] if has_entries else whole,
            "before_tools": before if has_entries else "",
            "after_tools": after,
            "entries": {name: [tool.description, manual(tool)] for name, tool in described.items()},
            "usual_entries": []
            if member.is_program or self.lists_tools
            else list(map(manual, described.values())),
            "one_parameter": [name for name, tool in tools.items() if len(tool.parameters) == 1],
            # The dialect adds these texts, so they are dropped if a client sends them too.
            "own_texts": [system_text(task, "chat", ""), (task.instructions or "").strip()],
            "end": end,
        }

    def _prompt(self, task: Task, tools: Tools) -> tuple[str, str]:
        """Return a chat dialect's system message, or another dialect's texts around the question."""
        if isinstance(self.dialect, Chat):
            return self.codec.without_bos(self.dialect.system_and_schemas(task, tools)[0]), ""
        opening = self.dialect.for_task(task).opening(self.codec, task, tools, _QUESTION)
        tokenizer: Any = self.codec.tokenizer
        adds_bos = opening.token_ids[0] == tokenizer.bos_token_id and not opening.text.startswith(
            tokenizer.bos_token
        )
        before, _, after = opening.text.partition(_QUESTION)
        return (tokenizer.bos_token if adds_bos else "") + before, after


def _part(name: str) -> str:
    return (Path(__file__).parent / "jinja" / f"{name}.jinja").read_text("utf-8").rstrip()


def _assigned(name: str, value: Any) -> str:
    literal = "none" if value is None else json.dumps(value, ensure_ascii=False, indent=1)
    return f"{{%- set {name} = {literal} -%}}\n"


def _defaulted(name: str, value: Any) -> str:
    return f"{{%- if {name} is not defined -%}}{_assigned(name, value)}{{%- endif -%}}\n"
