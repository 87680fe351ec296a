"""The defaults that depend on the model: the dialect, and the limits that follow from its context window."""

from typing import Any

from ..config.groups import DialectSettings
from ..dialects.selection import thinking_for
from ..dialects.templates.template import Template
from ..errors import TextEnvError
from ..tasks.defaults import AnySettings
from ..tasks.needs import DERIVED_LIMITS
from ..tasks.task import Task


def fit_to_model(settings: AnySettings, task: Task, tokenizer: Any, window: int | None) -> AnySettings:
    """Fill in the dialect and the limits that neither the user, the task nor an earlier run has chosen.

    A turn may take a quarter of the context. At four characters to a token, a tool's result may take half.
    The settings' declared defaults are the upper bounds, and apply to a player that has no context window.
    """
    chosen, fields = settings.to_flat(exclude_unset=True), settings.flat_fields()
    limits = {key: fields[key].default for key in DERIVED_LIMITS}
    if context := min(filter(None, [window, settings.rollout.max_length]), default=None):
        limits["max_new_tokens"] = min(limits["max_new_tokens"], max(context // 4, 1))
        limits["max_tool_response"] = min(limits["max_tool_response"], 2 * context)
    limits["max_new_tokens"] += settings.dialect.thinking_token_budget or 0
    derived: dict[str, Any] = {
        key: max(limit, task.least_limits.get(key, 0)) for key, limit in limits.items()
    }
    if "dialect" not in chosen:
        derived["dialect"] = _default_dialect(task, _has_usable_template(tokenizer, settings.dialect))
    missing = {key: value for key, value in derived.items() if key not in chosen}
    return settings.replace(**missing) if missing else settings


def _has_usable_template(tokenizer: Any, settings: DialectSettings) -> bool:
    if not getattr(tokenizer, "chat_template", None):
        return False
    try:
        Template(tokenizer, settings.chat_template_kwargs, thinking_for(settings))
    except TextEnvError:  # Its turns cannot be read. Options for it show that the user expects it to work.
        return bool(settings.chat_template_kwargs)
    return True


def _default_dialect(task: Task, has_chat_template: bool) -> str:
    """Return the model's own format, unless the task's prompt was written only for another."""
    own = "chat" if has_chat_template else "request_call"
    wanted = {
        member.dialect_of_prompt if member.prompt_for(own) is None or isinstance(member.prompt, str) else None
        for member in task.members.values()
    }
    others = wanted - {None, "chat"}
    return str(others.pop()) if len(others) == 1 else own
