import os
import re
import sqlite3
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.scripts import call, play_problems, scripted, with_tools
from text_env import Problem, Simulation, Task, TextEnvError, tool

DATABASE = sqlite3.connect(":memory:")
CLIENT = None
UNAUTHORIZED = "401 Client Error: Unauthorized for url: https://weather.invalid/?q="


def play(function, count, task=None, form="x{}"):
    """Play episodes that each call the tool once, with a different argument."""
    numbers = iter(range(count))

    def use(query: str):
        return function(query)

    def policy(_question):
        yield call("use", form.format(next(numbers)))

    return play_problems(task or with_tools(use), scripted(policy), [Problem("train", 0)] * count)


def throw(error):
    raise error


def query_and_catch(_query):
    try:
        return DATABASE.execute("select 1")
    except sqlite3.Error as error:
        return f"Error: {error}"


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [
        (lambda query: DATABASE.execute("select 1"), 1, "cannot work on another thread"),
        (query_and_catch, 1, "cannot work on another thread"),
        (lambda query: misspelt, 1, "name 'misspelt' is not defined"),  # noqa: F821
        (lambda query: __import__("not_installed"), 1, "No module named"),
        (lambda query: os.environ["NEVER_SET"], 3, "has never worked"),
        (lambda query: sqlite3.connect(":memory:").execute("select * from stock"), 3, "no such table"),
        (lambda query: throw(ConnectionRefusedError(f"/search?q={query}")), 3, "has never worked"),
        (lambda query: throw(OSError(UNAUTHORIZED + query)), 3, "401 Client Error"),
        (lambda query: throw(ValueError("WEATHER_KEY is not set")), 3, "WEATHER_KEY"),
        (lambda query: CLIENT.get(query), 3, "no attribute 'get'"),
        (lambda query: Path("missing.csv").read_text(), 3, "missing.csv"),
        (lambda query: len(query, 1), 32, "exactly one argument"),
        (lambda query: object(), 32, "only its address"),
    ],
)
def test_a_tool_that_can_never_work_stops_the_run(function, count, message):
    with pytest.raises(TextEnvError, match=message):
        play(function, count)


@pytest.mark.parametrize(
    "function",
    [
        lambda query: {"Oslo": 1}[query],
        lambda query: query.split("+")[1],
        lambda query: re.match(r"\d+", query).group(),
        lambda query: query == "x3" or throw(RuntimeError("The service is busy.")),
        lambda query: sqlite3.connect(":memory:").execute("select 1 where ? = ''", [query]).fetchone()[0],
        lambda query: next(city for city in ["Oslo"] if city == query),
        lambda query: throw(Exception("Order not found")),
        lambda query: throw(RuntimeError("That flight is full.")),
        lambda query: Path(query).read_text(),
        *(int, eval, __import__),
    ],
)
def test_the_models_own_mistakes_do_not(function):
    assert play(function, 40)[0].calls[0].error == "exception"


@pytest.mark.parametrize(
    ("function", "form", "count"),
    [
        (lambda query: sqlite3.connect(":memory:").execute(query), "select {} from customer", 40),
        (lambda query: sqlite3.connect(":memory:").execute(query), "select {} +", 8),
        (lambda query: throw(OSError(UNAUTHORIZED)), "https://site{}.invalid", 40),
    ],
)
def test_neither_does_one_mistake_in_all_of_the_first_calls(function, form, count):
    assert {episode.calls[0].error for episode in play(function, count, form=form)} == {"exception"}


def test_a_pool_that_stays_broken_stops_the_run():
    with ThreadPoolExecutor(initializer=lambda: 1 / 0) as pool:
        with suppress(BrokenExecutor):
            pool.submit(abs, 1).result()
        with pytest.raises(TextEnvError, match="can no longer work"):
            play(lambda query: query == "x0" or pool.submit(len, query), 8)


def test_neither_does_a_rule_of_a_simulation():
    class Door(Simulation):
        def start(self, seed):
            return "Open it."

        @tool
        def use(self, key: str):
            raise RuntimeError("It is locked.")

    assert {e.calls[0].result for e in play(None, 4, Task(simulation=Door))} == {"Tool error: It is locked."}
