"""The chat template of an export. It reproduces the training prompt, or refuses to render any other."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from ..config.groups import DialectSettings
from ..dialects.chat import Chat, system_text
from ..dialects.codec import Codec
from ..dialects.selection import select_dialect
from ..dialects.templates.native import schema_of
from ..errors import TextEnvError
from ..models.loading.source import EXPORTED_TEMPLATE_MARK
from ..tasks.data.chats.conversations import Conversation
from ..tasks.task import Task
from ..tasks.tools.tool import declared_tools
from .stored import WordedTask

_REFUSAL = (
    "This model was trained on prompts that a chat template cannot reproduce, and does badly on others. "
    "Use `text-env serve` or `text_env.load_agent`, as its README.md shows."
)
_RAISE = f"{{{{ raise_exception({json.dumps(_REFUSAL)}) }}}}"
REFUSING_TEMPLATE = EXPORTED_TEMPLATE_MARK + _RAISE
# `instructions` begin the system message, or the first message if the template has no system role.
_ADD_INSTRUCTIONS = """
{%- if messages[0]['role'] != first_role -%}
    {%- set messages = [{'role': first_role, 'content': instructions}] + messages -%}
{%- elif instructions not in messages[0]['content'] -%}
    {%- set messages = [{'role': first_role, 'content': instructions + '\\n\\n' + messages[0]['content']}]
        + messages[1:] -%}
{%- endif -%}
"""
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": "look_up", "description": "Look it up.", "parameters": _PARAMETERS}


def training_template(tokenizer: Any, config: Mapping[str, Any]) -> str | None:
    """Return a template that renders a conversation's opening as the run did, or None if there is none."""
    wordings = config["wording"].get("tasks", {None: config["wording"]}).values()
    tasks = [WordedTask(wording, ()) for wording in wordings]
    names = {field.alias or name for name, field in DialectSettings.model_fields.items()}
    settings = DialectSettings.model_validate({key: config[key] for key in names & config.keys()})
    try:
        dialect = select_dialect(settings, tasks[0], tokenizer, frozenset(), config["max_new_tokens"])
    except TextEnvError:
        return None
    if not isinstance(dialect, Chat):
        return None
    takes_tools = bool(dialect.native) and dialect.template.lists_tools
    if config["tools"] and not takes_tools:
        return None
    template, instructions = dialect.template, system_text(tasks[0], settings.name, "")
    variables = {name: value for name, value in template.options.items() if name in template.source}
    text = EXPORTED_TEMPLATE_MARK + "".join(
        f"{{%- if {name} is not defined -%}}{_assignment(name, value)}{{%- endif -%}}\n"
        for name, value in variables.items()
    )
    # text-env describes these tools in words of its own. A program may have tools that the run did not list.
    if not (takes_tools and template.shows_definitions):
        condition = "tools and '$defs' in tools | tojson" if takes_tools else "tools"
        text += f"{{%- if {condition} -%}}{_RAISE}{{%- endif -%}}\n"
    if instructions:
        text += _assignment("instructions", instructions)
        text += _assignment("first_role", "system" if template.has_system else "user") + _ADD_INSTRUCTIONS
    text += template.dated_source(takes_tools)
    cases = product(tasks, {bool(config["tools"]), takes_tools})
    is_faithful = all(_reproduces(text, tokenizer, dialect, *case) for case in cases)
    return text if is_faithful else None


def _assignment(name: str, value: Any) -> str:
    literal = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return f"{{%- set {name} = {literal} -%}}\n"


def _reproduces(template: str, tokenizer: Any, dialect: Chat, task: Task, with_tools: bool) -> bool:
    tools = declared_tools([_TOOL] * with_tools)
    messages = [{"role": "user", "content": "A question?"}]
    trained = dialect.opening(Codec(tokenizer), task, tools, Conversation(messages)).text
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    try:
        schemas = [schema_of(tool) for tool in tools.values()] or None
        return bool(tokenizer.apply_chat_template(messages, schemas, **options) == trained)
    except Exception:  # A template can raise anything.
        return False
