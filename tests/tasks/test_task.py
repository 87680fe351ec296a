from itertools import combinations, islice

import pytest

from tests.scripts import play
from tests.tiny import Guess
from text_env import Task, TextEnvError, tool

SPLITS = ("train", "validation", "test")


def rows(count):
    return [{"question": f"Q{number}", "answer": number} for number in range(count)]


def asked(task, split, count=400, seed=0):
    return [task.new_simulation(p).start(p.seed) for p in islice(task.problems(split, seed), count)]


@pytest.mark.long
@pytest.mark.parametrize(
    "data", [rows(100) * 2, lambda seed: rows(100)[seed % 100]], ids=["list", "function"]
)
def test_no_question_is_in_two_splits_and_none_is_lost(data):
    splits = [set(asked(Task(data=data), split)) for split in SPLITS]
    assert all(one.isdisjoint(other) for one, other in combinations(splits, 2))
    assert sum(map(len, splits)) == 100


def test_a_simulations_splits_share_no_seed():
    task = Task(simulation=Guess)
    splits = [{problem.seed for problem in islice(task.problems(split, 3), 2000)} for split in SPLITS]
    assert len(set.union(*splits)) == 6000
    assert max(set.union(*splits)) < 2**31


def test_the_seed_orders_training_and_leaves_held_out_problems_alone():
    task = Task(data=rows(100))
    assert asked(task, "train", seed=1) == asked(task, "train", seed=1) != asked(task, "train", seed=2)
    assert asked(task, "test", seed=1) == asked(task, "test", seed=2)


def test_adding_rows_moves_no_question_out_of_its_split():
    assert set(asked(Task(data=rows(100)), "test")) < set(asked(Task(data=rows(300)[::-1]), "test"))


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_handful_of_rows_still_has_both_splits(count):
    task = Task(data=rows(count))
    assert set(asked(task, "train")).isdisjoint(asked(task, "test"))


@pytest.mark.parametrize(
    ("turn", "score"),
    [
        ("So Result= 007 <submit>", 1),
        ("Result=7<submit>", 0),
        ("007<submit>", 0),
        ("Result=007", 0),
        ("Result=007 Result=8<submit>", 0),
    ],
)
def test_the_default_reward_wants_the_exact_answer_submitted(turn, score):
    assert play(Task(data=[{"question": "Who?", "answer": "007"}, *rows(1)]), turn).score == score


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either `simulation` or `data`"),
        ({"simulation": Guess, "prompt": ["Hi"]}, "must be text"),
        ({"simulation": Guess()}, "not an instance"),
        ({"simulation": Guess, "reward": len}, "`finish`"),
        ({"data": [*rows(2), {"question": "Q", "anwser": 1}]}, r"data\[2\] has no 'answer'.*anwser"),
        ({"data": ["What?", "Why?"]}, r"data\[0\] must be a dict"),
        ({"data": rows(1) * 2}, "two different questions"),
        ({"data": rows(2), "tools": {"pi": 3.14}}, "'pi' must be callable"),
    ],
)
def test_a_wrong_task_names_its_fault(arguments, cause):
    with pytest.raises(TextEnvError, match=cause):
        Task(**arguments)


def test_a_data_function_that_ignores_its_seed_is_refused():
    fresh = iter(rows(999))
    with pytest.raises(TextEnvError, match="depend on its seed alone"):
        asked(Task(data=lambda seed: next(fresh)), "test")


def test_a_tool_cannot_take_the_name_of_a_method_that_the_loop_calls():
    with pytest.raises(TextEnvError, match="cannot be named 'close'"):

        @tool
        def close(self): ...
