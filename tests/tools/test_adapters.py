import base64
import json
import re
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from tests.pictures import picture
from tests.scripts import call, evaluate_policy, play
from text_env import Call, Task, TextEnvError, check
from text_env.records.picture import parts_of
from text_env.tasks.pictures import read_picture
from text_env_tools import gymnasium_task, mcp_tools
from text_env_tools.adapters import gym

MOVES = ["left", "down", "right", "up"]
SERVER = '''
import os
from typing import Annotated

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult
from pydantic import Field

server = MCPServer("test")

@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
def refuse(why: str) -> str:
    """Fail."""
    raise ToolError(why)

@server.tool()
async def hang() -> str:
    """Never answer."""
    await anyio.sleep_forever()

@server.tool()
def die() -> str:
    """Stop the server."""
    os._exit(1)

Word = Annotated[str, Field(pattern=r"^\\p{L}+$")]

@server.tool(name="words.split")
def split(word: Word) -> list[Word]:
    return [word[:1], word[1:]]

@server.tool()
def replay(result: dict) -> CallToolResult:
    return CallToolResult.model_validate(result)

server.run()
'''
ROWS = [{"question": "2 + 3?", "answer": 5}, {"question": "Other?", "answer": 0}]


def test_frozen_lake_rewards_reaching_the_goal():
    task = gymnasium_task("FrozenLake-v1", actions=MOVES, is_slippery=False, render_mode="ansi")
    route = ["down", "down", "jump", "right", "right", "down", "right"]
    episode = play(task, *(call("act", move) for move in route), max_turns=task.defaults["max_turns"])
    assert (episode.score, episode.end, episode.calls[2].error) == (1, "done", "bad_arguments")
    assert episode.calls[-1].result.endswith("'G' at line 5, character 4\nObservation: 15\nReward: 1")
    assert (
        "SFFF\nFHFH\nFFFH\nHFFG\nred background: 'S' at line 1, character 1\nObs"
        in episode.histories[0].segments[0].text
    )
    assert "left|down|right|up" in episode.histories[0].segments[0].text


def test_a_slippery_lake_matches_gymnasium_with_the_same_seed():
    lake, states = gymnasium.make("FrozenLake-v1"), []
    lake.reset(seed=0)
    while not states or not states[-1][2]:
        states.append(lake.step(1))
    episode = play(gymnasium_task("FrozenLake-v1"), *[call("act", "1")] * 99, max_turns=99)
    assert [record.result.split()[1] for record in episode.calls] == [str(state[0]) for state in states]


def test_a_box_of_actions_is_a_list_within_its_bounds():
    task = gymnasium_task("Pendulum-v1", max_episode_steps=2)
    episode = play(task, *(call("act", query) for query in ("[0.5]", "[3]", "[1, 1]", "[-2]")))
    assert [record.error for record in episode.calls] == [None, "bad_arguments", "bad_arguments", None]
    assert episode.end == "done"
    assert episode.score < 0


def task_with(space):
    class Echo(gymnasium.Env):
        action_space = observation_space = space

        def reset(self, seed=None):
            return 0, {}

        def step(self, action):
            assert space.contains(action)
            return action, 0, False, False, {}

    return gymnasium_task(Echo)


@pytest.mark.parametrize(
    ("low", "high", "shape", "dtype"),
    [
        (-np.pi, np.pi, (1,), np.float32),
        (-2 / 3, 2 / 3, (2, 2), np.float64),
        (1e-6, 3e-5, (1,), np.float32),
        (-np.pi, np.pi, (), np.float32),
        (0, 255, (2,), np.uint8),
    ],
)
def test_the_bounds_that_are_shown_are_accepted_and_larger_numbers_are_not(low, high, shape, dtype):
    task = task_with(gymnasium.spaces.Box(low, high, shape, dtype))
    shown = re.search(r"from (\[.*\]) to (\[.*\])", play(task).histories[0].text).groups()
    lows, highs = map(json.loads, shown)
    assert (lows[0], highs[0]) == pytest.approx((low, high), rel=0.01)
    beyond = [json.dumps([factor * number for number in highs]) for factor in (2, 10**60)]
    episode = play(task, *(call("act", query) for query in (*shown, *beyond)))
    assert [record.error for record in episode.calls] == [None, None, "bad_arguments", "bad_arguments"]


def test_the_range_of_actions_is_stated_once():
    line = "act(action: array): Take one step. The action is a list, from [-2.0] to [2.0].\nCall one"
    assert line in play(gymnasium_task("Pendulum-v1")).histories[0].text


@pytest.mark.parametrize(
    ("name", "actions"), [("FrozenLake-v1", MOVES), ("CartPole-v1", None), ("Pendulum-v1", None)]
)
def test_the_random_policy_makes_valid_calls(name, actions):
    task = gymnasium_task(name, actions=actions)
    episodes = evaluate_policy(task, "random", eval_episodes=8)
    assert {record.error for episode in episodes for record in episode.calls} == {None}
    assert len({str(record.arguments) for episode in episodes for record in episode.calls}) > 1


@pytest.mark.parametrize(
    ("name", "actions", "cause"),
    [("Lake-v1", None, "cannot create Lake-v1"), ("FrozenLake-v1", MOVES[:3], "4 different")],
)
def test_an_invalid_environment_gives_a_clear_error(name, actions, cause):
    with pytest.raises(TextEnvError, match=cause):
        gymnasium_task(name, actions=actions)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    file = tmp_path_factory.mktemp("mcp") / "server.py"
    file.write_text(SERVER)
    return [sys.executable, file]


def test_an_mcp_servers_tools_are_called_checked_and_timed_out(command):
    task = Task(tools=mcp_tools(command, only=["add", "refuse", "hang"]), data=ROWS)
    calls = [call("hang"), call("add", '{"a": 2, "b": "3"}'), call("add", "4"), call("add", '{"a": "x"}')]
    episode = play(task, *calls, call("refuse", "Not today"), "Result=5<submit>", timeout=2, max_turns=9)
    assert [record.error or record.result for record in episode.calls] == [
        "timeout",
        "5",
        "5",
        "bad_arguments",
        "exception",
    ]
    assert "Not today" in episode.calls[-1].result
    assert "add: Add two numbers." in episode.histories[0].text
    assert episode.score == 1


@pytest.mark.long
def test_mcp_tools_pass_the_check_and_a_server_that_dies_stops_the_run(command):
    def adding(question):
        yield Call("add", {"a": 2, "b": 3})

    tools = mcp_tools(command)
    assert check(Task(tools={"add": tools["add"]}, data=ROWS, policies={"adding": adding})) == []
    with pytest.raises(TextEnvError, match="MCP server has stopped"):
        play(Task(tools=tools, data=ROWS), call("die"), timeout=60)


@pytest.fixture(scope="module")
def served_tools(command):
    return Task(tools=mcp_tools(command, only=["words.split", "replay"]), data=ROWS)


def test_mcp_schemas_may_have_unicode_classes_in_their_patterns(served_tools):
    episode = play(served_tools, call("words.split", "Åse"), call("words.split", "R2"))
    assert [record.error or record.result for record in episode.calls] == ["Å\nse", "bad_arguments"]
    assert r"word is string (pattern: ^\p{L}+$)" in episode.histories[0].text


LINK = {"type": "resource_link", "uri": "file:///a.txt", "name": "a.txt", "description": "Notes."}
AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}


@pytest.mark.parametrize(
    ("content", "structured", "text"),
    [
        ([LINK], None, "a.txt <file:///a.txt>: Notes."),
        ([{"type": "resource", "resource": {"uri": "file:///a.txt", "text": "Hello."}}], None, "Hello."),
        ([], {}, "{}"),
        ([AUDIO], {"town": "Tromsø"}, '(audio not shown)\n{"town": "Tromsø"}'),
        ([{"type": "text", "text": "Found 1."}], {"ids": [7]}, 'Found 1.\n{"ids": [7]}'),
        ([{"type": "text", "text": '{"b":2,"a":1}'}], {"a": 1, "b": 2}, '{"b":2,"a":1}'),
    ],
)
def test_every_part_of_an_mcp_result_is_shown_once(served_tools, content, structured, text):
    result = {"content": content, "structuredContent": structured}
    assert play(served_tools, call("replay", json.dumps(result))).calls[0].result == text


def test_an_mcp_image_is_a_picture_unless_it_is_damaged(served_tools):
    def result_of(data):
        image = {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": "image/png"}
        content = [{"type": "text", "text": "Here."}, image]
        return play(served_tools, call("replay", json.dumps({"content": content}))).calls[0]

    shown = read_picture(picture(0, (4, 2)))
    text, sent = parts_of(result_of(shown.data).result)
    assert (text, sent.data) == ("Here.", shown.data)
    assert result_of(b"\x89PNG\r\n").error == "exception"


@pytest.mark.parametrize("argv", [["no-such-program"], [sys.executable, "-c", "pass"]])
def test_a_server_that_does_not_start_gives_a_clear_error(argv):
    with pytest.raises(TextEnvError, match="did not start"):
        mcp_tools(argv)


@pytest.mark.parametrize(
    ("name", "worst"), [("Taxi-v4", -10), ("CliffWalking-v1", -100), ("MountainCar-v0", -1)]
)
@pytest.mark.parametrize("turns", [[], ["Lovely weather."], [call("act", "99")] * 20, [call("nap")] * 20])
def test_quitting_or_stalling_costs_the_worst_step_for_each_step_not_taken(name, worst, turns):
    episode = play(gymnasium_task(name), *turns, max_turns=20)
    assert episode.components == {"unfinished": 20 * worst}


class Squares(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.taken = set()
        return 0, {}

    def step(self, action):
        if action in self.taken:
            raise ValueError("That square is taken.")
        self.taken.add(action)
        return 0, -2, len(self.taken) == 3, False, {}


def test_the_worst_step_is_found_although_illegal_moves_raise():
    assert play(gymnasium_task(Squares), max_turns=3).components == {"unfinished": 3 * -2 + 2 * -2}


def test_a_slow_environment_is_sampled_for_a_limited_time(monkeypatch):
    steps = []

    class Slow(Squares):
        def step(self, action):
            steps.append(action)
            return 0, -1, False, False, {}

    monkeypatch.setattr(gym, "time", SimpleNamespace(monotonic=lambda: 5 * len(steps)))
    assert play(gymnasium_task(Slow), max_turns=3).components == {"unfinished": -3}
    assert len(steps) == 5


def test_stepping_until_the_limit_of_turns_is_no_failure():
    episode = play(gymnasium_task("MountainCar-v0"), *[call("act", "1")] * 20, max_turns=20)
    assert episode.components == {"reward": -20}


def test_quitting_costs_nothing_more_where_no_step_costs():
    assert play(gymnasium_task("CartPole-v1"), call("act", "1")).components == {"reward": 1}
