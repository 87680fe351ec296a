import json
import subprocess
from pathlib import Path

import pytest

from tests.scripts import call, evaluate_policy, play
from text_env import Call, TextEnvError, WorstCase, train
from text_env_tools import openenv_task

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def url():
    if not (python := next((ROOT / ".venv-openenv").glob("*/python"), None)):
        pytest.skip("OpenEnv's server is not installed. Run: make .venv-openenv/installed")
    with subprocess.Popen([python, "-P", ROOT / "tests/openenv_server.py"], stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


def expert(question):
    tank = json.loads(question)
    yield Call("act", {"litres": 1})
    yield Call("act", {"litres": tank["target"] - tank["level"] - 1})


def test_each_episode_has_its_own_session_seed_and_rewards(url):
    task = openenv_task(f"{url}/tank", policies={"expert": expert}, target=12)
    episodes = evaluate_policy(task, "expert", eval_episodes=12, rollout_batch_size=4)
    for episode in episodes:
        assert json.loads(episode.openings[0]) == {"level": episode.problem.seed % 7, "target": 12}
        assert ([reward.value for reward in episode.rewards], episode.end) == ([-0.25, 1], "done")
    assert len({episode.openings[0] for episode in episodes}) == 7


def test_the_legal_calls_are_the_observations_legal_actions(url):
    (episode,) = evaluate_policy(openenv_task(f"{url}/shelf"), "random", eval_episodes=1)
    assert (sorted(call.arguments["number"] for call in episode.calls), episode.end) == ([3, 5, 8], "done")
    assert not openenv_task(f"{url}/tank").policies


def test_the_model_is_told_of_its_mistakes(url):
    episode = play(openenv_task(f"{url}/tank"), call("act", "lots"), call("act", "-1"))
    assert [c.error for c in episode.calls] == ["bad_arguments", "exception"]
    assert "litres" in episode.calls[0].result
    assert episode.calls[1].result == "Tool error: Water cannot be taken out."


def test_quitting_is_charged_by_the_given_worst_case(url):
    task = openenv_task(f"{url}/tank", worst_case=WorstCase(turn=-0.25))
    assert play(task, max_turns=8).components == {"unfinished": -2}


def test_an_action_of_its_own_may_have_a_tool_name(url):
    assert play(openenv_task(f"{url}/calendar"), call("act", "room")).score == 4


def test_a_call_that_an_mcp_environment_rejects_is_a_mistake(url):
    episode = play(openenv_task(f"{url}/shouting"), call("shout", "quietly"))
    assert (episode.calls[0].error, "Too quiet" in episode.calls[0].result) == ("bad_arguments", True)


@pytest.mark.parametrize("path", ["shouting", "bare"])
def test_an_mcp_environment_gives_the_model_its_tools(url, path):
    episode = play(openenv_task(f"{url}/{path}"), call("shout", "hi"))
    assert (episode.openings, episode.calls[0].result) == (["Shout."], "HI")
    assert "Write in capitals." in episode.histories[0].text


def test_a_full_server_and_a_wrong_address_are_explained(url):
    task = openenv_task(f"{url}/tank", policies={"expert": expert})
    with pytest.raises(TextEnvError, match=r"allows only 4 sessions at once\. Lower --rollout_batch_size"):
        evaluate_policy(task, "expert", eval_episodes=5, tool_concurrency=1)
    with pytest.raises(TextEnvError, match="did not answer as an OpenEnv server"):
        openenv_task(f"{url}/nothing")


def test_a_model_trains_on_it(url, text_model, in_tmp):
    settings = {"max_steps": 1, "batch_size": 2, "max_new_tokens": 16, "max_turns": 2, "eval_episodes": 0}
    assert train(openenv_task(f"{url}/tank"), model=text_model, **settings).metrics[0]["replay_gap"] < 1e-3
