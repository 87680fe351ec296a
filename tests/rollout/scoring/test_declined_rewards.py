import pytest

from tests.scripts import play_problems, scripted
from text_env import Problem, Task


def scores(functions, answers, targets=None, **settings):
    """Give each row its answer. A row's target is its index, unless `targets` says otherwise."""
    rows = [{"prompt": str(n), "target": (targets or {}).get(n, str(n))} for n in range(len(answers))]

    def policy(text):
        yield answers[int(text)]

    problems = [Problem("train", n) for n in range(len(rows))]
    episodes = play_problems(Task(data=rows, reward_funcs=functions), scripted(policy), problems, **settings)
    return [episode.score for episode in episodes]


def parsed(completions, target):
    pairs = zip(completions, target, strict=True)
    return [float(text == gold) if text.isdigit() and gold.isdigit() else None for text, gold in pairs]


def only_if_right(completions, target):
    return [1.0 if text == gold else None for text, gold in zip(completions, target, strict=True)]


def distance(completions):
    return [-float(text) if text.isdigit() else None for text in completions]


@pytest.mark.parametrize("at_once", [1, 32])
@pytest.mark.parametrize("function", [parsed, only_if_right])
def test_an_answer_that_a_function_declines_stays_in_the_mean(function, at_once):
    assert scores(function, ["no idea", "1", "2"], rollout_batch_size=at_once) == [0, 1, 1]


def test_a_wrong_answer_is_told_from_a_bad_row_although_it_is_right_for_another():
    assert scores(only_if_right, ["yes", "no", "yes"], {0: "yes", 1: "no", 2: "no"}) == [1, 1, 0]


def test_a_row_that_no_function_applies_to_is_still_unscored():
    assert scores(parsed, ["0", "1", "2"], {1: "unreadable"}) == [1, None, 1]


def test_a_declined_answer_gets_the_lowest_of_a_functions_negative_rewards():
    assert scores([distance, lambda completions: [1.0] * len(completions)], ["3", "?", "5"]) == [-2, -4, -4]


def test_a_function_that_fails_by_chance_does_not_blame_the_model():
    is_down = iter([False, True])
    assert scores(lambda target: [None if next(is_down, False) else 1 for _ in target], ["0", "1"]) == [
        1,
        None,
    ]
