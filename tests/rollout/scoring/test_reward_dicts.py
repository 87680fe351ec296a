import pytest

from tests.scripts import call, play, with_tools
from text_env import Outcome, TextEnvError
from text_env.rollout.scoring.reward_dicts import read_reward


@pytest.mark.parametrize(
    ("reward", "parts"),
    [
        ({"right": 1, "format": 0.5}, {"right": 1, "format": 0.5}),
        ({"score": 0, "length": 200}, {"score": 0}),
        ({"acc": True, "Total Reward": 2, "pred": "42"}, {"Total Reward": 2}),
        ({"total": 1.5, "right": 1, "format": 0.5}, {"total": 1.5}),
        ({"total": 3}, {"total": 3}),
    ],
)
def test_a_total_is_not_added_to_the_other_values(reward, parts):
    assert read_reward(reward, "it").parts == parts


@pytest.mark.parametrize(
    "reward", [{"passed": 3, "total": 10}, {"reward": 1, "bonus": 0.1}, {"score": 1, "final_score": 2}]
)
def test_a_key_that_may_be_a_total_or_a_part_is_refused(reward):
    with pytest.raises(TextEnvError, match="Name the total 'score'"):
        read_reward(reward, "it")


def test_the_other_values_of_a_tool_and_of_the_final_reward_are_logged():
    def step():
        return Outcome("Ok.", reward={"score": 0.25, "cost": 7})

    task = with_tools(step, reward=lambda episode, row: {"score": 1, "length": 200, "pred": "42"})
    episode = play(task, call("step"), call("step"))
    assert (episode.score, episode.metrics, episode.notes) == (
        1.5,
        {"cost": 14, "length": 200},
        {"pred": "42"},
    )


def test_a_run_of_an_earlier_release_keeps_its_sum():
    task = with_tools(reward=lambda episode, row: {"score": 1, "length": 200})
    task.rules_version = 1
    assert play(task).score == 201
