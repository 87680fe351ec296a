from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.scripts import play
from text_env import Episode, Problem, Task, TextEnvError, check
from text_env.cli.main import main
from text_env.tasks.rewards import equivalence

pytestmark = pytest.mark.usefixtures("in_tmp")
SUMMED = """
from text_env import Task

def right(question):
    yield from ()
    return "a"

task = Task(
    data=[{"question": str(n), "answer": "a"} for n in range(20)],
    reward=lambda episode, row: dict.fromkeys(NAMES, float(episode.answer == "a")),
    policies={"right": right},
    statistics=lambda episodes: {"score": 0.123},
)
"""


def task_of(*answers, **options):
    return Task(data=[{"question": f"Q{n}", "answer": a} for n, a in enumerate([*answers, 1])], **options)


def score(task, answer):
    return task.reward(Episode([], answer=answer), task.questions.row(Problem("train", 0)))


@pytest.mark.parametrize("reward", ["exact", "numeric", "aliases"])
def test_a_worked_solution_is_scored_by_its_marked_answer(reward):
    task = task_of("|2| * 540 = <<2*540=1080>>1080\n#### 1,080\n", reward=reward)
    assert [score(task, f"Result={text}") for text in ("1080", "1,080", "2", "1.08")] == [1, 1, 0, 0]


def test_check_warns_of_solutions_that_mark_no_answer():
    rows = [{"question": f"Double {n}.", "answer": f"Add it to itself.\nSo {2 * n}."} for n in range(20)]
    assert any("whole text" in result.text for result in check(Task(data=rows), episodes=2))


@pytest.mark.parametrize("evidence", ["3,400,000", "$1,234.50"])
def test_one_answer_can_show_that_commas_separate_thousands(evidence):
    task = task_of("2,500", evidence, reward="numeric")
    assert [score(task, f"Result={text}") for text in ("2500", "2.5")] == [1, 0]
    with pytest.raises(TextEnvError, match=r"data\[0\].*thousands or decimals"):
        task_of("2,500", evidence, "0,125", reward="numeric")


def test_the_math_reward_compares_the_last_box_from_any_thread():
    pytest.importorskip("math_verify")
    task = task_of(r"Halve it: $\boxed{\frac{1}{2}}$.", reward="math")
    right = [r"So $\boxed{0.5}$.", r"\boxed{3}, no, \boxed{\dfrac{2}{4}}", r"\boxed{\frac{1}{2}}"]
    wrong = [
        "0.5",
        r"\boxed{0.5} or \boxed{3}",
        r"\boxed{0.5",
        r"\boxed{}",
        r"\boxed{0.5, 3}",
        r"\boxed{\frac{}}",
    ]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: score(task, text), right + wrong)) == [1] * 3 + [0] * 6
    episode = play(task, r"\boxed{2^{-1}}<submit>", timeout=60)
    assert episode.score == 1
    assert r"\boxed{answer}" in episode.histories[0].segments[0].text
    small = task_of(1e-7, reward="math", answer_keyword="Final:")
    assert [score(small, f"Final: {text}") for text in ("$10^{-7}$", "0.0000002")] == [1, 0]


def test_an_answer_that_takes_for_ever_to_compare_scores_0_and_harms_no_other(monkeypatch):
    pytest.importorskip("math_verify")
    task = task_of("2", reward="math")
    with monkeypatch.context() as patch:
        patch.setattr(equivalence, "_SECONDS", 0.2)
        assert score(task, r"\boxed{9^{9^{9^{9}}}}") == 0
    assert score(task, r"\boxed{1+1}") == 1


def test_a_users_module_with_a_standard_name_does_not_break_the_comparison(in_tmp):
    pytest.importorskip("math_verify")
    (in_tmp / "random.py").write_text("raise SystemExit(1)")
    equivalence._helper.cache_clear()
    assert score(task_of("2", reward="math"), r"\boxed{1+1}") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": [len, len]}, "one function"),
        ({"reward": {"a": len}}, "one function"),
        ({"reward": []}, "one function"),
        ({"policies": [len]}, "map names"),
        ({"statistics": [len]}, "one function"),
        ({"columns": ["prompt"]}, "must be a dict"),
    ],
)
def test_a_list_in_place_of_a_function_or_a_dict_is_refused(options, cause):
    with pytest.raises(TextEnvError, match=cause):
        task_of(1, **options)


def test_eval_and_train_say_once_that_rewards_are_added(text_model, capsys):
    Path("mine.py").write_text(SUMMED.replace("NAMES", '["right", "acc"]'))
    assert main(["eval", "--task", "mine.py", "--policy", "right", "--episodes", "2"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("sum of 2 rewards: right + acc") == 1
    assert "score  2.000" in shown
    assert "score (statistic)  0.123" in shown
    flags = "--task mine.py --max_steps 2 --batch_size 2 --max_new_tokens 2 --eval_episodes 0"
    assert main(["train", *flags.split(), "--model_name_or_path", text_model]) == 0
    assert "".join(capsys.readouterr()).count("sum of 2 rewards: right + acc") == 1
