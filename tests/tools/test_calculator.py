import re
from fractions import Fraction
from itertools import islice

import pytest
from hypothesis import given, strategies as st

from tests.scripts import evaluate_policy, play
from text_env.records.episode import Problem
from text_env.tasks.data.identity import canonical, digest
from text_env.tasks.problems.splits import hashed_split
from text_env_tools import SimpleCalculatorTool
from text_env_tools.calculator.task import PROMPTS, task

calculate = SimpleCalculatorTool()
LEVELS = pytest.mark.parametrize("level", ["single", "chained"])


def questions(task, split, count, seed=0):
    return [task.new_simulation(p).start(p.seed) for p in islice(task.problems(split, seed), count)]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("13-3", "10.0"),
        (" 2 + 3\n* 4 ", "14.0"),
        ("-(1+2)**2", "-9.0"),
        ("0.1+0.2", "0.3"),
        ("2/3", "0.666666666666667"),
        ("07*3", "21.0"),
        ("7//2 + 7%2", "4.0"),
        ("2**-2", "0.25"),
        ("9**0.5", "3.0"),
        ("1e3-.5", "999.5"),
        ("2**64+1", "18446744073709551617.0"),
        ("(-1)**(10**99)", "1.0"),
    ],
)
def test_arithmetic(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("9**9**9", "100 digits"),
        ("0.5**(10**50)", "100 digits"),
        ("1e999999999", "100 digits"),
        ("10**99*10", "100 digits"),
        ("(" * 240 + "1" + ")" * 240, "nested"),
        ("(" * 60 + "1" + ")" * 60, "nested"),
        ("-" * 400 + "1", "nested"),
        ("(" * 100_000, "500 characters"),
        ("1/0", "division by zero"),
        ("0**-1", "division by zero"),
        ("0**-0.5", "division by zero"),
        ("(-8)**0.5", "no real root"),
        ("__import__('os')", "only numbers"),
        ("e", "only numbers"),
        ("2 3", "operator"),
        ("2(3)", "operator"),
        ("1.2.3", "not a number"),
        ("1+", "not a whole expression"),
        ("", "only numbers"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_their_cause(expression, cause):
    with pytest.raises(ValueError, match=cause):
        calculate(expression)


@given(st.text("0123456789+-*/%().e ", max_size=30) | st.text())
def test_any_text_gives_a_number_or_a_value_error(text):
    try:
        result = calculate(text)
    except ValueError:
        return
    assert abs(Fraction(result)) < 10**100


@LEVELS
def test_the_expert_solves_every_problem_with_one_call_per_operation(level):
    episodes = evaluate_policy(task(level), "expert")
    assert {(episode.score, len(episode.calls)) for episode in episodes} == {(1, 1 + (level == "chained"))}


def test_the_chained_level_cannot_be_done_in_one_call():
    episode = play(task("chained"), "<request><SimpleCalculatorTool>(1+2)*3<call>")
    assert episode.calls[0].result == "Tool error: one operation a call"
    assert SimpleCalculatorTool(one_operation=True)("-4*-3") == "12.0"


def test_problems_cover_the_published_range_with_the_right_answers():
    calculator, seen = task(), set()
    for seed in range(2000):
        row = calculator.new_simulation(Problem("train", seed)).row
        a, sign, b = re.fullmatch(r"What is (\d+) (.) (\d+)\?", row["question"]).groups()
        assert (
            float(row["answer"]) == {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[sign]
        )
        seen |= {int(a), int(b), sign}
    assert seen == {*range(50), "+", "-", "*"}


@pytest.mark.long
@LEVELS
def test_held_out_problems_are_distinct_and_in_neither_training_nor_the_prompt(level):
    held_out = questions(task(level), "test", 200)
    assert len(set(held_out)) == 200
    assert set(held_out).isdisjoint(questions(task(level), "train", 8000, seed=1))
    shown = re.findall("What is .*", PROMPTS[level])
    assert [hashed_split(digest(canonical(example))) for example in shown] == ["train", "train"]


@pytest.mark.parametrize(
    ("turn", "score"),
    [
        ("\n\nResult={}<submit>", 1),
        ("Result = {}.0 <submit>", 1),
        ("Result={}", 0),
        ("{}<submit>", 0),
        ("Result={}1<submit>", 0),
        ("Result={} Result=9999<submit>", 0),
    ],
)
def test_the_reward_requires_one_submitted_result(turn, score):
    answer = task().new_simulation(Problem("train", 0)).row["answer"].removesuffix(".0")
    assert play(task(), turn.format(answer)).score == score
