from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import sympy
from PIL import Image

from tests.scripts import call, play, with_tools
from text_env import BadArguments, Outcome, Simulation, Task, TextEnvError, Unscored, tool
from text_env.rollout.execution.results import as_text
from text_env.tasks.programs import Raised

PICTURE = Image.new("RGB", (2, 2))
KEY = "sk-madeup0123456789abcdefghij"


@dataclass
class Record:
    shown: object
    hidden: object = field(default_factory=object, repr=False)


class Named:
    def __str__(self):
        return "a name"


@pytest.mark.parametrize(
    "value",
    [
        *([["You see:", PICTURE]], {"frame": (PICTURE,)}, Record(PICTURE)),
        *(
            np.zeros((3, 64, 64), np.uint8),
            {"bytes": None, "path": "a.png"},
            [Unscored("No.")],
            {"result": Outcome("Hi.")},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_misplaced_picture_or_outcome_stops_the_run(value):
    with pytest.raises(TextEnvError, match="The tool look returned"):
        play(with_tools(_looking(value)), call("look"))


@pytest.mark.parametrize(
    "value",
    [
        b"\x89PNG\r\n",
        [bytes(999)],
        np.zeros((64, 64)),
        object(),
        [Named()],
        iter([1]),
        (n for n in [1]),
        play,
    ],
    ids=lambda value: type(value).__name__,
)
def test_another_value_whose_text_is_useless_fails_only_its_call(value):
    (made,) = play(with_tools(_looking(value)), call("look")).calls
    assert made.error == "exception"
    assert made.result.startswith("Tool error: The tool look returned")
    assert "0x" not in made.result


def _looking(value):
    def look():
        return value

    return look


def test_other_values_are_converted_with_str():
    cycle = [1]
    cycle.append(cycle)
    quoted = "<object object at 0x7f00>"
    values = None, 1.5, quoted, {"out": quoted}, Record(quoted), Named(), [date(2020, 1, 2), Path("a")], b"ok"
    for value in *values, cycle, np.eye(3), [(1, b"\x89PN\0")], sympy.sympify("x + 1"), [sympy.eye(2)]:
        assert as_text("It", value) == str(value)


@pytest.mark.parametrize("turn", [call("ask"), call("wrapped"), "Hello.<submit>"])
def test_unscored_ends_the_episode_and_is_never_shown(turn):
    class Chat(Simulation):
        def start(self, seed):
            return "Hi."

        @tool
        def ask(self):
            return Unscored(f"{KEY} has expired.")

        @tool
        def wrapped(self):
            return Outcome(reward=self.ask())

        def after_turn(self, turn):
            return self.ask()

        def finish(self, episode):
            return 1

    episode = play(Task(simulation=Chat), turn, turn)
    assert (episode.unscored, episode.end, len(episode.turns)) == ("[hidden] has expired.", "stopped", 1)
    assert "expired" not in episode.histories[0].text


@pytest.mark.parametrize("kind", [RuntimeError, BadArguments])
def test_a_key_in_an_exception_is_masked(kind):
    error = kind(f"404 for https://weather.invalid/?api_key={KEY}")

    def raising():
        raise error

    def returning():
        return error

    episode = play(with_tools(raising, returning), call("raising"), call("returning"))
    for text in *(made.result for made in episode.calls), *vars(Raised.of(error)).values():
        assert text.endswith("api_key=[hidden]")
