from itertools import islice

import pytest

from tests import tiny
from text_env import Call, Simulation, Task, TextEnvError, tool, train
from text_env.config.settings import PlaySettings
from text_env.rollout.players.scripted import ScriptedPlayer, task_script
from text_env.rollout.runner import Runner
from text_env.tasks.defaults import resolve
from text_env.training.sft.look_ups import find_look_ups, with_look_ups
from text_env_tools.hospital.task import task as hospital


def player_of(task):
    task, settings = resolve(PlaySettings, {"task": task, "dialect": "request_call"})
    problems = list(islice(task.problems("train"), 4))
    return lambda script: list(
        Runner.from_settings(task, settings, ScriptedPlayer(script)).play(task, problems, 0)
    )


def test_the_hospitals_look_ups_are_found_and_none_of_its_actions():
    task = hospital(size="small", rounds=2)
    found = find_look_ups(task_script(task, "naive"), player_of(task))
    assert sorted((call.name, *call.arguments.values()) for call in found) == [
        ("query_erp", "expiry"),
        ("query_erp", "inventory"),
        ("query_erp", "pipeline_orders"),
        ("query_supplier", "MEDLINE"),
        ("query_ward_history", "ward_er"),
        ("query_ward_history", "ward_general"),
        ("read_inbox",),
    ]


def test_each_context_begins_with_some_look_ups_and_the_teacher_plays_as_before():
    task = hospital(size="small")
    play, naive = player_of(task), task_script(task, "naive")
    plain, looking = play(naive), play(with_look_ups(naive, [Call("read_inbox", {})], chance=0.5))
    assert [episode.score for episode in looking] == [episode.score for episode in plain]
    turns = [turn for episode in looking for turn in episode.turns if turn.calls[0].name == "read_inbox"]
    assert 0 < len(turns) < 16
    assert {turn.segment for turn in turns} == {1}
    assert len({turn.context for turn in turns}) > 1


class Shop(Simulation):
    def start(self, seed):
        self.coins = 0
        return "Buy."

    @tool
    def buy(self, item: str) -> str:
        """Buy an item."""
        self.coins += 1
        return "Bought."

    @tool
    def price(self, item: str) -> str:
        """Look up a price."""
        return str({"tea": 3}[item])

    def finish(self, episode):
        return self.coins


def test_a_call_that_raises_or_changes_the_reward_is_no_look_up():
    def teacher(_opening):
        yield Call("buy", {"item": "tea"})
        yield Call("buy", {"item": "hat"})

    task = Task(simulation=Shop, policies={"teacher": teacher})
    assert find_look_ups(task_script(task, "teacher"), player_of(task)) == [Call("price", {"item": "tea"})]


@pytest.mark.parametrize(
    ("source", "message"), [("honest", "found no call"), ("runs/old", "scripted policies")]
)
def test_a_warm_start_says_why_it_cannot_add_look_ups(in_tmp, toy_model, source, message):
    def honest(_opening):
        return (yield Call("peek"))

    task = tiny.toy_task()
    task.policies = {"honest": honest}
    with pytest.raises(TextEnvError, match=message):
        train(task, model_name_or_path=toy_model, warm_start=source, warm_start_look_ups=1, eval_episodes=0)
