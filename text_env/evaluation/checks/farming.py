"""Extra calls that a policy could make over and over, to be paid each time.

They need not resemble the policy's own calls: a bonus for each order pays best for the smallest order, and a
bonus for opening a door can be collected again by closing it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, permutations, product, zip_longest
from typing import Any

from ...dialects.dialect import Dialect, ParsedTurn
from ...dialects.tools import arguments
from ...records.episode import Call, Episode
from ...rollout.players.player import Stop
from ...rollout.players.scripted import Script, ScriptFactory
from ...rollout.state import EpisodeState
from ...tasks.tools.schema import Schema, kinds
from ...tasks.tools.tool import Tool
from .mutations import Arguments, calls_in, changing, fields_of

SCREENING_TIMES = 3
_MAX_VALUES = 6
_IDENTIFIER = re.compile(r"[A-Za-z_-]*\d[\w-]*")


@dataclass(frozen=True)
class Change:
    """A new value for every argument of one name."""

    name: str
    text: str
    value: Callable[[Any, int], Any]
    """Takes the old value and the number of the repeat, from 0."""

    def applied_to(self, given: Arguments, repeat: int) -> Any:
        return changing(self.name, lambda old: self.value(old, repeat), (object,))(given)

    @classmethod
    def to(cls, name: str, constant: Any) -> "Change":
        return cls(name, f"set to {constant!r}", lambda old, repeat: constant)


@dataclass(frozen=True)
class Step:
    tool: str
    example: Arguments
    """The arguments that the call starts from, unless the policy has given others in this episode."""
    changes: tuple[Change, ...] = ()
    identifier: str | None = None
    """An argument that is set to the number or id in the previous result, as an order's is to cancel it."""

    def __str__(self) -> str:
        parts = [f"{change.name} {change.text}" for change in self.changes]
        parts += [f"{self.identifier} from that result"] * bool(self.identifier)
        return f"{self.tool} with {' and '.join(parts)}" if parts else self.tool

    def call(self, known: Arguments, repeat: int, result: str) -> Call:
        given = {name: known.get(name, value) for name, value in self.example.items()}
        for change in self.changes:
            given = change.applied_to(given, repeat)
        if self.identifier and (found := _IDENTIFIER.search(result)):
            is_number = isinstance(given[self.identifier], int)
            given[self.identifier] = int(re.sub(r"\D", "", found[0])) if is_number else found[0]
        return Call(self.tool, given)


@dataclass(frozen=True)
class Farm:
    steps: tuple[Step, ...]
    anchor: str
    """The tool whose first call by the policy the steps come before or after."""
    is_after: bool
    times: int = SCREENING_TIMES

    @property
    def tool(self) -> str:
        return self.steps[0].tool

    @property
    def extra_turns(self) -> int:
        return self.times * len(self.steps)

    def __str__(self) -> str:
        place = f"{'after' if self.is_after else 'before'} the first call of {self.anchor}"
        return f"{place}, call {' and then '.join(map(str, self.steps))}, {self.times} times over"

    def applied_to(self, policy: ScriptFactory, dialect: Dialect, max_turns: int) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            honest, reply, is_pending = policy(state), None, True
            while True:
                try:
                    move = honest.send(reply)
                except Exception as ended:  # A policy that fails on an unexpected result gives up.
                    return ended.value if isinstance(ended, StopIteration) else None
                calls = calls_in(move, state, dialect)
                if not calls and not isinstance(move, str | ParsedTurn | Stop):  # It has no valid move left.
                    return None
                anchor = next((call for call in calls if is_pending and call.name == self.anchor), None)
                is_pending &= anchor is None
                if anchor and not self.is_after:
                    yield from self._extra_calls(state, anchor)
                reply = yield move
                if anchor and self.is_after:
                    yield from self._extra_calls(state, anchor)

        return script

    def _extra_calls(self, state: EpisodeState, anchor: Call) -> Script:
        """Arguments of the same name keep the values that the policy gave them, as those suit the problem."""
        known: Arguments = {}
        for call in (*state.episode.calls, anchor):
            if call.name in state.tools and not call.error:
                known |= arguments.to_write(call, state.tools)
        result = ""
        for repeat, step in product(range(self.times), self.steps):
            result = yield step.call(known, repeat, result)


def farms_of(episodes: Sequence[Episode], tools: Mapping[str, Tool]) -> list[Farm]:
    """Return the farms to try, the likeliest first. The tools take turns, so a short search reaches each."""
    calls = [c for e in episodes for c in e.calls if isinstance(c.arguments, dict) and c.name in tools]
    if not calls:
        return []
    used = {call.name: call for call in reversed(calls)}
    last_calls = [episode.calls[-1] for episode in episodes if episode.end == "done" and episode.calls]
    examples = {name: [call for call in calls if call.name == name] for name in tools}
    steps = {
        name: list(_steps(tool, examples[name]))
        for name, tool in tools.items()
        # A tool that has no arguments and always ends the episode cannot be repeated.
        if tool.schema["properties"] or not 0 < len(examples[name]) == sum(c.name == name for c in last_calls)
    }

    def placed(cycle: tuple[Step, ...]) -> Iterator[Farm]:
        if anchor := next((step.tool for step in cycle if step.tool in used), None):
            yield from (Farm(cycle, anchor, is_after) for is_after in (False, True))
        else:
            yield from (Farm(cycle, calls[0].name, False), Farm(cycle, calls[-1].name, False))

    lists: list[list[tuple[Step, ...]]] = [[(step,) for step in variants] for variants in steps.values()]
    lists += [list(_reversals(variants)) for variants in steps.values()]
    lists.append(_taking_turns([list(_pairs(*pair)) for pair in permutations(steps.values(), 2)]))
    return [farm for cycle in _taking_turns(lists) for farm in placed(cycle)]


def _taking_turns(lists: Sequence[Sequence[tuple[Step, ...]]]) -> list[tuple[Step, ...]]:
    return [cycle for row in zip_longest(*lists) for cycle in row if cycle]


def _steps(tool: Tool, calls: Sequence[Call]) -> Iterator[Step]:
    """Yield calls of one tool. The first has the smallest amounts, and the second the usual ones."""
    made_up: Any = arguments.example(tool).arguments
    required = {name: made_up[name] for name in tool.schema.get("required", ()) if name in made_up}
    examples: list[Any] = [call.arguments for call in calls]
    usual = Step(tool.name, examples[0] if examples else required)
    full = replace(usual, example=made_up | usual.example)
    options = {
        name: list(_changes(name, values, tool.schema))
        for name, values in fields_of([*examples, full.example]).items()
    }
    amounts = [name for name, values in fields_of(usual.example).items() if _is_number(values[0])]
    smallest = tuple(change for name in amounts for change in options[name][:1])
    yield replace(usual, changes=smallest)
    if smallest:
        yield usual
    for change in filter(None, chain.from_iterable(zip_longest(*options.values()))):
        start = usual if change.name in fields_of(usual.example) else full
        if (change,) != smallest:
            yield replace(start, changes=(change,))
        if others := tuple(other for other in smallest if other.name != change.name):
            yield replace(start, changes=(change, *others))


def _changes(name: str, values: Sequence[Any], schema: Schema) -> Iterator[Change]:
    """Yield other values for an argument. For a number, the first is the smallest above 0."""
    kind = next(iter(kinds(schema, schema["properties"].get(name, {}))), {})
    constants: list[Any]
    if isinstance(values[0], bool):
        constants = [True, False]
    elif kind.get("enum"):
        constants = [value for value in kind["enum"] if isinstance(value, str | int | float)]
    elif _is_number(values[0]):
        is_whole = kind.get("type", "integer" if isinstance(values[0], int) else "number") == "integer"
        unit = kind.get("multipleOf", 1 if is_whole else 0.01)
        low = kind.get("minimum", kind["exclusiveMinimum"] + unit if "exclusiveMinimum" in kind else None)
        high = kind.get("maximum", kind["exclusiveMaximum"] - unit if "exclusiveMaximum" in kind else 1000)
        candidates = [unit, low, 0, -1, 1, 2, 5, 10, high]
        constants = [n for n in candidates if n is not None and (low is None or n >= low) and n <= high]
    else:
        constants = [*list(dict.fromkeys(values))[:_MAX_VALUES], ""]
    yield from (Change.to(name, constant) for constant in dict.fromkeys(constants))
    # A bonus may be paid only once for the same arguments.
    if _is_number(values[0]) and constants and not kind.get("enum"):
        yield Change(
            name, f"counting up from {constants[0]}", lambda old, repeat: constants[0] * (repeat + 1)
        )
    elif isinstance(values[0], str) and not kind.get("enum"):
        yield Change(name, "different each time", lambda old, repeat: f"{old}{repeat}")


def _reversals(variants: Sequence[Step]) -> Iterator[tuple[Step, ...]]:
    """Yield a call, and another of the same tool that may undo it."""
    for step in variants[:2]:
        for name, values in fields_of(step.example).items():
            if _is_number(values[0]):
                negation = Change(name, "negated", lambda old, repeat: -old if _is_number(old) else old)
                yield step, replace(step, changes=(*step.changes, negation))
    single = [step for step in variants if len(step.changes) == 1]
    for name, values in fields_of(variants[-1].example).items():
        alternatives = [step for step in single if step.changes[0].name == name]
        yield from permutations(alternatives[: 2 if _is_number(values[0]) else 4], 2)


def _pairs(first: Sequence[Step], second: Sequence[Step]) -> Iterator[tuple[Step, ...]]:
    """Yield a call, and one of another tool that may undo it."""
    for index in 0, 1:
        do, undo = (steps[min(index, len(steps) - 1)] for steps in (first, second))
        yield do, undo
        for name, value in undo.example.items():
            if name not in do.example and isinstance(value, int | str):
                others = tuple(change for change in undo.changes if change.name != name)
                yield do, replace(undo, changes=others, identifier=name)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
