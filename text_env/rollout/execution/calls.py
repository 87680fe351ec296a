"""Executing the tool calls of one turn, followed by the simulation's `after_turn`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ...dialects.tools.arguments import named
from ...masking import without_keys
from ...records.episode import Call
from ...records.picture import holding_pictures, joined_parts, parts_of
from ...tasks.legal_calls import rejected
from ...tasks.simulation import Outcome
from ...tasks.tools.tool import BadArguments, Tool
from ..state import EpisodeState

_MAX_ARGUMENT_CHARACTERS, _MAX_ARGUMENT_DEPTH = 1_000_000, 32
ToolLookup = Callable[[str], Tool | None]


def execute_calls(
    state: EpisodeState, calls: Sequence[Call], find_tool: ToolLookup, max_characters: int
) -> Outcome | None:
    """Run the calls in order, and record them in the episode's last turn.

    Returns:
        The last outcome, which says whether the context is reset. It is None if the turn got no response:
        it had no call, and `after_turn` returned nothing.
    """
    turn, outcome = state.episode.turns[-1], None

    def context_has_ended() -> bool:
        return state.history.completed or (outcome is not None and outcome.new_context is not None)

    def shown(text: str) -> str:
        short = _shorten(whole := without_keys(text), max_characters)
        turn.cut += short != whole
        return short

    for call in map(_refuse_if_oversized, calls):
        if context_has_ended():
            turn.calls.append(replace(call, result="Not run.", error="not_run"))
            continue
        outcome, call = _execute(state, call, find_tool)
        turn.calls.append(replace(call, result=shown(outcome.text)))
    if not context_has_ended() and (response := state.after_turn(turn)) is not None:
        outcome, turn.note = response, shown(response.text)
        if turn.calls and turn.note:
            turn.calls[-1].result = holding_pictures(f"{turn.calls[-1].result}\n{turn.note}")
    return outcome


def _execute(state: EpisodeState, call: Call, find_tool: ToolLookup) -> tuple[Outcome, Call]:
    """Return the outcome of one call, and the call as it should be recorded."""
    if call.error is not None:
        return Outcome(call.result), call
    if (tool := find_tool(call.name)) is None:
        return Outcome(f"Unknown tool {call.name}."), replace(call, error="unknown_tool")
    try:
        arguments = named(tool, call.arguments)
        _check_size(arguments)  # This repeats the check, because text may now have been parsed as JSON.
        function = tool.bind(deepcopy(arguments))  # The copy keeps the tool from editing the recorded call.
    except BadArguments as error:
        return Outcome(f"Tool error: {error}"), replace(call, error="bad_arguments")
    outcome, error_kind = state.call_tool(call.name, function)
    is_first = not state.episode.turns[-1].calls  # A list holds only until a call has changed the state.
    if error_kind == "bad_arguments" and is_first and Call(call.name, arguments) in _plain(state.legal_calls):
        raise rejected("legal_calls", Call(call.name, arguments), outcome.text.removeprefix("Tool error: "))
    # A task's calls are recorded with named arguments, so that the record is the same in every dialect.
    by_name = state.task is not None and error_kind != "bad_arguments"
    return outcome, replace(call, arguments=arguments if by_name else call.arguments, error=error_kind)


def _plain(calls: Sequence[Call] | None) -> list[Call]:
    return [Call(call.name, call.arguments) for call in calls or ()]


def _refuse_if_oversized(call: Call) -> Call:
    """Turn an oversized call into a malformed one. Its arguments are then kept only in the turn's text."""
    try:
        _check_size(call.arguments)
    except BadArguments as error:
        return Call(call.name, "", f"Malformed call: {error}.", "malformed")
    return call


def _check_size(arguments: Any) -> None:
    level, size = [arguments], 0
    for _ in range(_MAX_ARGUMENT_DEPTH + 1):
        size += sum(len(value) if isinstance(value, str) else 1 for value in level)
        if size > _MAX_ARGUMENT_CHARACTERS:
            raise BadArguments(f"the arguments are longer than {_MAX_ARGUMENT_CHARACTERS} characters")
        containers = (value for value in level if isinstance(value, dict | list))
        children = ([*value, *value.values()] if isinstance(value, dict) else value for value in containers)
        if not (level := [child for items in children for child in items]):
            return
    raise BadArguments(f"the arguments are nested more than {_MAX_ARGUMENT_DEPTH} deep")


def _shorten(text: str, limit: int) -> str:
    """Pictures do not count towards the limit, and all of them are kept."""
    kept = []
    for part in parts_of(text):
        if isinstance(part, str):
            part = part if len(part) <= limit else (part[: max(limit - 3, 0)] + "...")[:limit]
            limit -= len(part)
        kept.append(part)
    return joined_parts(kept)
