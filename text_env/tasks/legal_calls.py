"""Checking the list that a simulation's `legal_calls` returns, and the policy that draws from it."""

import random
from collections.abc import Callable, Generator, Mapping
from copy import copy
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ..errors import TextEnvError
from ..records.episode import Call
from .tools.tool import BadArguments, Tool

MAX_LEGAL_CALLS = 10_000


class LegalCalls:
    """Checks the lists of one episode. `named` reads a call's arguments as a turn's would be read."""

    def __init__(
        self, source: str, tools: Mapping[str, Tool], named: Callable[[Tool, Any], dict[str, Any]]
    ) -> None:
        self._source, self._tools, self._named = source, tools, named
        self._known: dict[str, Call] = {}

    def __call__(self, listed: Any) -> list[Call] | None:
        """Return the calls with their arguments by name, as JSON would hold them."""
        if listed is None:
            return None
        if not isinstance(listed, list | tuple) or not all(isinstance(call, Call) for call in listed):
            raise TextEnvError(
                f"{self._source} must return a list of text_env.Call, or None, but returned {listed!r:.80}."
            )
        if not listed:
            raise TextEnvError(
                f"{self._source} returned an empty list, so the model has no move. End the episode with "
                "Outcome(done=True) before that, or list a call that passes."
            )
        if len(listed) > MAX_LEGAL_CALLS:
            raise TextEnvError(
                f"{self._source} returned {len(listed):,} calls, and the limit is {MAX_LEGAL_CALLS:,}. Split "
                "the choice over several turns, or return None and use --constrain required."
            )
        keys = (f"{type(call)}{call.name}{call.arguments!r}" for call in listed)
        pairs = zip(keys, listed, strict=True)
        return [
            self._known.get(key) or self._known.setdefault(key, self._checked(call)) for key, call in pairs
        ]

    def _checked(self, listed: Call) -> Call:
        call = copy(listed)
        if (tool := self._tools.get(call.name)) is None:
            raise rejected(self._source, call, f"there is no such tool. There are: {', '.join(self._tools)}")
        try:
            call.arguments = self._named(tool, to_jsonable_python(call.arguments, fallback=_from_array))
            tool.bind(call.arguments)
        except (BadArguments, PydanticSerializationError, AttributeError) as error:
            raise rejected(self._source, listed, error) from None
        return call


def rejected(source: str, call: Call, reason: object) -> TextEnvError:
    return TextEnvError(
        f"{source} listed {call.name}({call.arguments!r:.200}), which is rejected: "
        f"{str(reason).rstrip('.')}. List only calls that the tool accepts."
    )


def _from_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise BadArguments(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


def random_policy(
    text: str, *, legal_calls: Callable[[], list[Call] | None], seed: int
) -> Generator[Call, Any, None]:
    """Make one of the legal calls at each turn, for as long as there is a list."""
    draw = random.Random(f"random policy {seed}")
    while calls := legal_calls():
        yield draw.choice(calls)
