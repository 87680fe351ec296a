"""Selects the dialect from the settings, the task and the tokenizer."""

from typing import Any

from ..config.groups import DialectSettings
from ..errors import TextEnvError
from ..tasks.task import Task
from .chat import Chat
from .dialect import Dialect
from .line import Line
from .request_call import RequestCall
from .thinking import Thinking


def thinking_for(settings: DialectSettings) -> Thinking:
    forced_end = settings.thinking_forced_end or f"\n{settings.thinking_end}\n\n"
    return Thinking(
        settings.thinking_start, settings.thinking_end, settings.thinking_token_budget, forced_end
    )


def select_dialect(
    settings: DialectSettings, task: Task, tokenizer: Any, eos_ids: frozenset[int], max_new_tokens: int
) -> Dialect:
    """Build the dialect that the settings name, and check that its thinking budget leaves room to answer.

    Without a tokenizer there is no chat template, so a scripted policy then plays `chat` as `line`.
    """
    thinking = thinking_for(settings)
    dialect: Dialect
    if settings.name != "request_call" and getattr(tokenizer, "chat_template", None):
        options, has_first_wording = settings.chat_template_kwargs, task.wording_version == 1
        dialect = Chat(tokenizer, thinking, options, settings.name, eos_ids, has_first_wording)
        thinking = dialect.thinking or thinking
    elif tokenizer is not None and settings.name == "chat":
        raise TextEnvError(
            "The chat dialect needs a chat template, and this model's tokenizer has none. "
            "Pass --dialect line or --dialect request_call."
        )
    elif tokenizer is not None and settings.chat_template_kwargs:
        raise TextEnvError(
            "chat_template_kwargs are set, but this dialect and model use no chat template. Remove them."
        )
    elif settings.name == "request_call":
        dialect = RequestCall(thinking=thinking)
    else:
        eos = getattr(tokenizer, "eos_token", None) or ""
        dialect = Line(task.answer_keyword, thinking, eos, several_calls=settings.name == "chat")
    if tokenizer is not None and thinking.budget is not None:
        markers = thinking.forced_end, "" if dialect.opens_thinking else thinking.start
        needed = thinking.budget + sum(len(tokenizer.encode(m, add_special_tokens=False)) for m in markers)
        if needed >= max_new_tokens:
            raise TextEnvError(
                f"A thinking_token_budget of {thinking.budget} takes {needed} tokens with its markers. That "
                f"leaves no room for an answer, because max_new_tokens is {max_new_tokens}. Lower the "
                "budget, or raise max_new_tokens."
            )
    return dialect
