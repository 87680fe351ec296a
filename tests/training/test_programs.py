"""The commands, with a task that is an agent program."""

from pathlib import Path

import pytest

from tests import chat, programs, tiny
from tests.resumable import contents
from text_env import Run, Task, TaskMix, check, evaluate, train
from text_env.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_the_model_behind_a_program_learns(toy_model, algorithm):
    settings = {"max_steps": 12, "batch_size": 32, "learning_rate": 5e-3, "eval_episodes": 64}
    settings |= {"num_generations": 8} if algorithm == "grpo" else {}
    run = train(programs.task, model=toy_model, algorithm=algorithm, **settings)
    assert run.summary["after"]["mean"] > run.summary["before"]["mean"] + 0.2
    assert max(line["replay_gap"] or 0 for line in run.metrics) < 1e-3


def test_branched_contexts_of_a_chat_model_are_trained_exactly():
    def program(row, llm):
        reply = programs.ask(llm, "Hi.").choices[0].message
        later = [programs.ask(llm, [programs.user("Hi."), reply, programs.user(text)]) for text in "AB"]
        return sum(len(response.choices[0].message.content) for response in later)

    model = tiny.save("model", "qwen3", chat.tokenizer("qwen3"))
    settings = {"max_steps": 1, "batch_size": 4, "max_new_tokens": 5, "eval_episodes": 0}
    (line,) = train(Task(rollout=program, data=programs.ROWS), model=model, **settings).metrics
    assert (line["program/requests"], line["program/new_contexts"], line["tokens/model"]) == (3, 0.5, 15)
    assert line["replay_gap"] < 1e-3


@pytest.mark.long
def test_a_run_resumes_to_the_same_bits_and_can_be_viewed_and_replayed(toy_model, capsys):
    settings = {"model": toy_model, "eval_episodes": 8, "kl_coef": 0.1}
    whole = train(programs.__file__, max_steps=3, **settings)
    train(programs.__file__, max_steps=1, output_dir="run", **settings)
    assert contents(train(resume_from_checkpoint="run", max_steps=3).path) == contents(whole.path)
    assert Run.open("run").config["tools"] == ["peek"]
    assert evaluate("run")["mean"] == whole.summary["after"]["mean"]
    for command in "replay run", "view run --step 3 --color_by advantage", "view run --html report.html":
        assert main(command.split()) == 0
    assert "Guess." in capsys.readouterr().out


def test_a_program_can_be_part_of_a_mix(toy_model):
    mix = TaskMix({"program": programs.task, "simulation": tiny.task})
    assert {"tasks/program", "tasks/simulation"} <= train(mix, model=toy_model).metrics[0].keys()


TASK_FILE = """
import os
from tests.programs import DOUBLE, ROWS, converse
from text_env import Call, Task

def program(row, llm):
    answer, calls = converse(llm, f"Double {row['number']}.", DOUBLE, lambda number: 2 * number)
    return float(calls > 0 and answer == str(2 * row["number"]))

def expert(question):
    return (yield Call("double", {"number": int(question[7:-1])}))

task = Task(rollout=program, data=ROWS, policies={"expert": expert})
"""


@pytest.mark.usefixtures("_few_training_problems")
@pytest.mark.long
def test_check_finds_what_is_wrong_with_a_program(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("naive.py").write_text(TASK_FILE)
    assert evaluate(task="naive.py", policy="expert", episodes=4)["mean"] == 1
    (result,) = check("naive.py", episodes=4)
    assert (result.status, "'stall to the limit' (TypeError" in result.text) == ("warning", True)
    Path("varying.py").write_text(TASK_FILE.replace("2 * number", "os.getpid()"))
    assert check("varying.py", episodes=4)[0].check == "process"


def test_a_warm_start_repeats_every_reply_of_a_stored_episode(toy_model):
    def program(row, llm):
        replies = [programs.ask(llm, text).choices[0].message.content for text in ("?", "Guess.")]
        return float(replies == ["red", "blue"])

    task = Task(rollout=program, data=programs.ROWS, prompt="", defaults=programs.task.defaults)
    first = train(task, model=toy_model, max_steps=1, batch_size=200, output_dir="first")
    solved = sum(episode.score for episode in first.episodes("step-000001"))
    run = train(task, model=toy_model, max_steps=0, warm_start="first", warm_start_min_score=1)
    assert run.summary["warm_start"]["episodes"] == solved > 0
