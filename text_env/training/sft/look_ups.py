"""Adds look-ups to a teacher's demonstrations, so that RL can learn to use what the teacher ignores.

A look-up is a call that succeeds and leaves the teacher's rewards as they were.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

from ...records.episode import Call, Episode
from ...rollout.execution.broken_tools import NeverWorked
from ...rollout.players.scripted import Script, ScriptFactory
from ...rollout.state import EpisodeState
from ...tasks.tools.tool import Tool

_MAX_CALLS_PER_TOOL = 16


def find_look_ups(teacher: ScriptFactory, play: Callable[[ScriptFactory], list[Episode]]) -> list[Call]:
    """Try the calls that the teacher never makes, one at a time. `play` always plays the same problems.

    A required argument takes the values that its schema lists, or else the strings in the teacher's calls.
    """
    tools: dict[str, Tool] = {}

    def noting_tools(state: EpisodeState) -> Script:
        tools.update(state.tools)
        return teacher(state)

    taught = play(noting_tools)
    made = [Call(call.name, call.arguments) for episode in taught for call in episode.calls]
    words = list(dict.fromkeys(word for call in made for word in _strings(call.arguments)))

    def is_look_up(call: Call) -> bool:
        try:
            tried = play(with_look_ups(teacher, [call], chance=1))
        except NeverWorked:  # The tool raises on these arguments.
            return False
        return list(map(_outcome, tried)) == list(map(_outcome, taught)) and _calls(tried) > len(made)

    candidates = (call for tool in tools.values() for call in _candidates(tool, words))
    return [call for call in candidates if call not in made and is_look_up(call)]


def with_look_ups(teacher: ScriptFactory, look_ups: Sequence[Call], chance: float) -> ScriptFactory:
    """Make each look-up with this chance at the start of a context. The teacher never sees the results."""

    def script(state: EpisodeState) -> Script:
        moves, draw = teacher(state), random.Random(repr(state.episode.problem))
        reply, resets = None, None
        while True:
            try:
                move = moves.send(reply)
            except StopIteration as finished:
                return finished.value
            if resets != state.resets and state.legal_calls is None:
                for call in look_ups:
                    if draw.random() < chance:
                        yield replace(call)
            resets = state.resets
            reply = yield move

    return script


def _candidates(tool: Tool, words: Sequence[str]) -> Iterator[Call]:
    def values(parameter: str) -> Iterator[Any]:
        for kind in tool.kinds(parameter):
            yield from kind.get("enum") or (words if kind.get("type") == "string" else ())

    for chosen in islice(product(*map(values, tool.required)), _MAX_CALLS_PER_TOOL):
        yield Call(tool.name, dict(zip(tool.required, chosen, strict=True)))


def _strings(value: Any, is_nested: bool = False) -> Iterator[str]:
    """Yield the strings in a call's arguments. A key counts, unless it is the name of a parameter."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from value if is_nested else ()
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_nested=True)


def _outcome(episode: Episode) -> tuple[Any, ...]:
    rewards = [(reward.name, reward.value) for reward in episode.rewards]
    return episode.end, rewards, sum(call.error is not None for call in episode.calls)


def _calls(episodes: Iterable[Episode]) -> int:
    return sum(len(episode.calls) for episode in episodes)
