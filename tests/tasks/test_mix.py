from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

from tests import tiny
from tests.trainers import scored_by
from text_env import Run, Task, TaskMix, TextEnvError, check, evaluate, load_agent, train
from text_env.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp")


def mix(**options):
    return TaskMix({"ones": scored_by(lambda *_: 1), "threes": scored_by(lambda *_: 3)}, **options)


def test_every_batch_has_the_weighted_shares_and_evaluation_has_equal_ones():
    task = mix(weights={"ones": 3})
    problems = task.problems("train")
    assert [Counter(p.task for p in islice(problems, 8)) for _ in range(3)] == [{"ones": 6, "threes": 2}] * 3
    assert Counter(p.task for p in islice(task.problems("test"), 8)) == {"ones": 4, "threes": 4}


def test_each_task_is_reported_separately(toy_model, capsys):
    task = mix(weights={"ones": 3})
    run = train(task, model=toy_model, eval_episodes=8, eval_steps=1, validation_episodes=4)
    line = run.metrics[0]
    assert (line["reward/mean"], line["tasks/ones"], line["tasks/threes"]) == (1.5, 1, 3)
    assert (line["validation/tasks/ones"], line["validation/tasks/threes"]) == (1, 3)
    for summary in run.summary["after"], evaluate(run, task=task):
        assert {name: part["mean"] for name, part in summary["tasks"].items()} == {"ones": 1, "threes": 3}
    assert run.summary["difference"]["tasks"]["ones"]["pairs"] == 4
    assert "threes" in capsys.readouterr().out
    assert {entry.problem.task for entry in run.entries("after")} == {"ones", "threes"}
    assert load_agent(run, task_name="ones").play(tiny.Guess()).turns
    with pytest.raises(TextEnvError, match="task_name: ones, threes"):
        load_agent(run)


TASK_FILE = """
from text_env import Call, Task, TaskMix

def shout(text: str) -> str:
    "Write in capitals."
    return text.upper()

def expert(question):
    return "Result=" + (yield Call("shout", question))

rows = [{"question": f"word {n}", "answer": f"WORD {n}"} for n in range(60)]
shouting = Task(tools=[shout], data=rows, policies={"expert": expert})
task = TaskMix({"sums": "calculator", "shouting": shouting})
"""


@pytest.mark.long
@pytest.mark.usefixtures("_few_training_problems")
@pytest.mark.parametrize("tool_mode", ["thread", "process"])
def test_each_task_keeps_its_prompt_tools_and_policy(tool_mode):
    Path("both.py").write_text(TASK_FILE)
    flags = f"eval --task both.py --policy expert --episodes 6 --output_dir run --tool_mode {tool_mode}"
    assert main(flags.split()) == 0
    assert main(["replay", "run"]) == 0
    for episode in Run.open("run").episodes("eval"):
        is_shouting = episode.problem.task == "shouting"
        assert (episode.score, "shout" in episode.histories[0].segments[0].text) == (1, is_shouting)
    assert not [result for result in check("both.py") if result.status == "error"]


def test_each_task_has_its_own_reward_functions(text_model):
    def task_of(column):
        rows = [{"prompt": f"{column} {n}", column: len(column)} for n in range(9)]
        return Task(data=rows, reward_funcs=lambda **batch: batch[column])

    task = TaskMix({"a": task_of("a"), "bb": task_of("bb")})
    run = train(task, model=text_model, max_steps=1, batch_size=4, max_new_tokens=2, eval_episodes=0)
    assert (run.metrics[0]["tasks/a"], run.metrics[0]["tasks/bb"]) == (1, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TaskMix([tiny.task]), "by name"),
        (lambda: TaskMix({"a": tiny.Guess}), "must be a Task"),
        (lambda: TaskMix({"a": mix()}), "is a mix"),
        (lambda: mix(weights={"one": 1}), "ones"),
        (lambda: mix(weights={"ones": -1}), "negative"),
        (lambda: mix(weights={"ones": 0, "threes": 0}), "above 0"),
    ],
)
def test_a_wrong_mix_is_refused(build, message):
    with pytest.raises(TextEnvError, match=message):
        build()
