"""Ollama's Modelfile, which repeats the generation config and the chat template, as Ollama reads neither.

The Go template is cut from the dialect's own texts, written around placeholders.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ...dialects.dialect import ParsedTurn
from ...dialects.request_call import RequestCall
from ...records.episode import Call
from ...tasks.data.chats.conversations import Conversation
from .chat_template import TrainedFormat
from .generation_config import sampling_of

_MARK, _NAME = "Zq7mark", "Zq7tool"
_MAX_CONTEXT = 32_768  # Ollama reserves the memory for the whole of it.
_CONTENT = "{{ .Content }}"


def modelfile(
    config: Mapping[str, Any], trained: TrainedFormat, end_ids: Collection[int], window: int | None
) -> str:
    context = min(filter(None, [config["max_length"], window, _MAX_CONTEXT]))
    numbers = {"repeat_penalty": 1.0, "num_ctx": context, "num_predict": config["max_new_tokens"]}
    stops = [*(trained.codec.decode([token]) for token in sorted(end_ids)), *trained.dialect.stop_strings]
    lines = [
        "FROM ./model.gguf",
        *(f"PARAMETER {name} {n}" for name, n in (sampling_of(config) | numbers).items()),
    ]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join([*lines, f'TEMPLATE """{_template(trained)}"""', ""])


def _template(trained: TrainedFormat) -> str:
    """The template has the first task's prompt, and describes the run's tools whichever a request offers."""
    member, codec = next(iter(trained.members.values())), trained.codec
    dialect = trained.dialect.for_task(member.task)

    def opening(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _MARK} for role in roles]
        return _literals(dialect.opening(codec, member.task, member.tools, Conversation(messages)).text)

    def reply(results: int, note: str = "") -> list[str]:
        return _literals(dialect.reply(codec, "", [Call("tool", {}, _MARK)] * results, note).text)

    (before, after), (*with_system, _) = opening("user"), opening("system", "user")
    first_result, *between, after_results = reply(2 if dialect.several_calls else 1)
    # Ollama removes the marker that it stopped at.
    call, submit = (
        _literals(_MARK.join(dialect.stop_strings)) if isinstance(dialect, RequestCall) else ("", "")
    )
    return (
        '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        '{{ if and (eq $last "tool") (ne .Role "tool") }}' + after_results + "{{ end }}"
        '{{ if eq $last "" }}{{ if $.System }}' + "{{ $.System }}".join(with_system)
        + "{{ else }}" + before + "{{ end }}" + _CONTENT + after
        + '{{ else if eq .Role "assistant" }}' + _CONTENT + _native_calls(trained)
        + '{{ else if eq .Role "tool" }}{{ if eq $last "tool" }}' + "".join(between)
        + "{{ else }}" + call + first_result + "{{ end }}" + _CONTENT
        + "{{ else }}" + submit + _CONTENT.join(reply(0, _MARK)) + "{{ end }}"
        "{{ $last = .Role }}{{ end }}{{ end }}"
        '{{ if eq $last "tool" }}' + after_results + "{{ end }}"
    )  # fmt: skip


def _native_calls(trained: TrainedFormat) -> str:
    """Ollama parses calls whose arguments are JSON. It finds their tag in the template's plain text."""
    arguments = {"key": _MARK}
    text = trained.dialect.write(ParsedTurn([Call(_NAME, arguments)]), {})
    head, has_json, tail = text.removesuffix(trained.dialect.ending_of(text)).partition(json.dumps(arguments))
    if not (trained.lists_tools and has_json):
        return ""
    call = head.replace(_NAME, "{{ .Function.Name }}") + "{{ .Function.Arguments }}" + tail
    return "{{ if $.Tools }}{{ end }}{{ if .ToolCalls }}{{ range .ToolCalls }}" + call + "{{ end }}{{ end }}"


def _literals(text: str) -> list[str]:
    """Return the parts between the placeholders as Go's strings, in which no text can act as code."""
    return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" if part else "" for part in text.split(_MARK)]
