"""Small changes to the calls of a scripted policy. Each is a rule, so it can be tried on any problem.

The policy still decides from the results that it gets. If it loses a result that it needs, it fails. So
leaving out a look-up does not let a changed policy know the answer for free.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, zip_longest
from typing import Any, Literal

from ...dialects.dialect import Dialect, ParsedTurn
from ...dialects.tools import arguments
from ...records.episode import Call, Episode
from ...rollout.players.player import Stop
from ...rollout.players.scripted import Script, ScriptFactory
from ...rollout.state import EpisodeState
from ...tasks.tools.tool import Tool

Arguments = dict[str, Any]
_NUMBER_EDITS: dict[str, Callable[[Any], Any]] = {
    "negate": lambda number: -number,
    "double": lambda number: 2 * number,
    "halve": lambda number: number // 2 if isinstance(number, int) else number / 2,
    "zero": lambda number: 0 * number,
    "multiply by 10": lambda number: 10 * number,
    "add 1 to": lambda number: number + 1,
    "subtract 1 from": lambda number: number - 1,
}
_MAX_VALUES, _MAX_WORDS = 8, 24


@dataclass(frozen=True)
class Mutation:
    kind: Literal["drop", "repeat", "delay", "edit", "stop"]
    tool: str
    only: int | None = None
    """Which call of the tool is changed, from 1. None changes every call."""
    edit: Callable[[Arguments], Arguments] = dict
    edit_text: str = ""

    def __str__(self) -> str:
        calls = f"every call of {self.tool}" if self.only is None else f"call {self.only} of {self.tool}"
        return {
            "drop": f"leave out {calls}",
            "repeat": f"make {calls} twice",
            "delay": f"make {calls} after the call that follows it",
            "stop": f"give up in place of call {self.only or 1} of {self.tool}",
            "edit": f"in {calls}, {self.edit_text}",
        }[self.kind]

    def applied_to(self, policy: ScriptFactory, dialect: Dialect, max_turns: int) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            honest, reply, seen, delayed = policy(state), None, 0, list[Call]()
            # A move that is left out takes no turn, so the episode's limit would never end such a policy.
            moves_left_out = 0
            while moves_left_out <= max_turns:
                try:
                    move = honest.send(reply)
                except Exception as ended:  # A policy that fails on an unexpected result gives up.
                    if delayed:
                        yield delayed
                    return ended.value if isinstance(ended, StopIteration) else None
                if not (calls := calls_in(move, state, dialect)):
                    if not isinstance(move, str | ParsedTurn | Stop):  # It has no valid move left.
                        return None
                    reply = yield move
                    continue
                sent, places = list[Call](), list[int | None]()
                for call in calls:
                    seen += call.name == self.tool
                    is_target = call.name == self.tool and self.only in (None, seen)
                    kind = self.kind if is_target else None
                    if kind == "stop":
                        if sent:
                            yield sent
                        return None
                    if kind == "drop" or (kind == "delay" and not delayed):
                        delayed += [call] * (kind == "delay")
                        places.append(None)
                        continue
                    if kind == "edit":
                        call = Call(call.name, self.edit(arguments.to_write(call, state.tools)))
                    places.append(len(sent))
                    sent, delayed = [*sent, call, *[replace(call)] * (kind == "repeat"), *delayed], []
                resets = state.resets
                results = (yield sent) if sent else []
                moves_left_out = 0 if sent else moves_left_out + 1
                replies = [
                    "" if place is None or place >= len(results) else results[place] for place in places
                ]
                if state.resets > resets:
                    replies[-1] = state.opening
                reply = replies if isinstance(move, list) else replies[-1]
            return None

        return script


def mutations_of(episodes: Sequence[Episode], tools: Mapping[str, Tool]) -> list[Mutation]:
    """Return changes to every call of a tool. The tools take turns, so a short search reaches each."""
    calls = [call for episode in episodes for call in episode.calls if isinstance(call.arguments, dict)]
    words = re.findall(r"\w[\w-]*", " ".join(episodes[0].openings[:1]))
    by_tool = []
    for name in dict.fromkeys(call.name for call in calls if call.name in tools):
        examples: list[Any] = [call.arguments for call in calls if call.name == name]
        edits = chain(_edits(examples, tools[name].schema), _guesses(examples, calls, words))
        by_tool.append(
            [
                Mutation("repeat", name),
                Mutation("drop", name),
                Mutation("delay", name),
                Mutation("stop", name),
            ]
            + [Mutation("edit", name, None, edit, text) for text, edit in dict(edits).items()]
        )
    return [mutation for row in zip_longest(*by_tool) for mutation in row if mutation]


def _edits(examples: list[Arguments], schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    fields = fields_of(examples)
    for name, values in fields.items():
        if isinstance(values[0], int | float) and not isinstance(values[0], bool):
            for verb, change in _NUMBER_EDITS.items():
                yield f"{verb} {name}", changing(name, change, (int, float))
        options = (
            [True, False]
            if isinstance(values[0], bool)
            else schema["properties"].get(name, {}).get("enum", [])
        )
        for value in [*options, *(value for value, _ in Counter(values).most_common())][:_MAX_VALUES]:
            if set(values) != {value}:
                yield _setting(name, value)
    for first, second in combinations(examples[0], 2):
        if type(examples[0][first]) is type(examples[0][second]):
            yield f"swap {first} and {second}", _renaming({first: second, second: first})


def _guesses(examples: list[Arguments], calls: list[Call], words: list[str]) -> Iterator[tuple[str, Any]]:
    """The policy may never name a wrong place. Other arguments and the problem's text may."""
    others = [value for values in fields_of([call.arguments for call in calls]).values() for value in values]
    texts = list(dict.fromkeys(text for text in (*others, *words) if isinstance(text, str)))
    for name, values in fields_of(examples).items():
        if isinstance(values[0], str) and " " not in values[0]:
            # Names of one kind tend to look alike.
            alike = sorted(texts, key=lambda text: (_shape(text) != _shape(values[0]), len(text) < 4))
            yield from (_setting(name, text) for text in [t for t in alike if t not in values][:_MAX_WORDS])


def _shape(text: str) -> tuple[bool, ...]:
    return text[:1].isupper(), text.isalpha(), text.isdigit()


def fields_of(value: Any, name: str = "", found: dict[str, list[Any]] | None = None) -> dict[str, list[Any]]:
    """Return the plain values under each name, also those inside lists and dicts."""
    found = {} if found is None else found
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            fields_of(item, key, found)
    elif isinstance(value, str | int | float):
        found.setdefault(name, []).append(value)
    return found


def changing(target: str, change: Callable[[Any], Any], types: tuple[type, ...]) -> Callable[..., Any]:
    def edit(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: edit(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [edit(item, name) for item in value]
        return change(value) if name == target and isinstance(value, types) else value

    return edit


def _setting(name: str, value: Any) -> tuple[str, Any]:
    return f"set {name} to {value!r}", changing(name, lambda _: value, (object,))


def _renaming(names: Mapping[str, str]) -> Callable[[Arguments], Arguments]:
    return lambda given: {names.get(name, name): value for name, value in given.items()}


def calls_in(move: Any, state: EpisodeState, dialect: Dialect) -> list[Call]:
    if isinstance(move, str):
        move = dialect.read(move, state.tools)
    calls = move.calls if isinstance(move, ParsedTurn) else move if isinstance(move, list) else [move]
    return calls if all(isinstance(call, Call) and not call.error for call in calls) else []
