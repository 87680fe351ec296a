"""`--tool_mode process`, with real worker processes."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.processes import has_ended
from tests.scripts import call, play_problems, saying, with_tools
from text_env import Outcome, Problem, Simulation, Task, TextEnvError, tool, train
from text_env.cli.main import main
from text_env.runs.serialization import to_record

pytestmark = [pytest.mark.skipif(os.name != "posix", reason="the tools use POSIX signals"), pytest.mark.long]

DATABASE = """
import os, sqlite3, subprocess, time
from text_env import Call, Task

connection = sqlite3.connect(":memory:")

def ask(sql: str):
    subprocess.run(["echo", "noise"])
    if sql == "hang":
        os.system("sleep 600 & touch $!.pid")
        sum(range(10**15)) if os.environ["MODE"] == "process" else time.sleep(600)
    return connection.execute(sql).fetchone()[0]

def task(sql: str = "select 6 * 7"):
    def policy(question):
        return "Result=" + (yield Call("ask", sql))

    return Task(tools=[ask], data=[{"question": q, "answer": 42} for q in "ab"], policies={"it": policy})
"""


class Account(Simulation):
    def start(self, seed):
        self.balance, self.seed = 0, seed
        return f"Account {seed}."

    @tool
    def deposit(self, amount: int):
        self.balance += amount
        return Outcome(self.balance, reward=0.5)

    @tool
    async def close_day(self):
        return Outcome("Closed.", new_context=f"Balance {self.balance}.")

    @tool
    def fail(self, how: str):
        if self.seed == 0:
            misbehave(how)
        return "Fine."

    def after_turn(self, turn):
        if turn.said == "crash":
            misbehave("exit")

    def finish(self, episode):
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))  # Only the main thread may do this.
        if episode.answer == "crash in finish":
            misbehave("exit")
        episode.metrics["balance"], episode.notes["turns"] = self.balance, len(episode.turns)
        return {"saved": self.balance / (episode.answer != "bug")}


def misbehave(how: str):
    if how == "compute":
        return 9**9**9
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    if how == "raise":
        raise type("Odd", (Exception,), {"__reduce__": None})("It cannot be pickled.")
    return os.getpid()


ACCOUNTS, QUESTIONS = Task(simulation=Account), with_tools(misbehave)


def play(task, *turns, count=1, **settings):
    problems = [Problem("train", seed) for seed in range(count)]
    return play_problems(task, saying(*turns), problems, **{"tool_mode": "process"} | settings)


def test_episodes_are_the_same_as_without_processes():
    turns = call("deposit", "3"), call("deposit", "x"), call("close_day"), call("fail", "raise"), "ok<submit>"
    in_processes = play(ACCOUNTS, *turns, count=2)
    assert [c.error for c in in_processes[0].calls] == [None, "bad_arguments", None, "exception"]
    here = play(ACCOUNTS, *turns, count=2, tool_mode="thread", tool_timeout=None)
    assert list(map(to_record, in_processes)) == list(map(to_record, here))


@pytest.mark.parametrize(("how", "end"), [("compute", "timeout"), ("segfault", "crash"), ("exit", "crash")])
def test_a_lost_process_ends_one_episode_which_is_scored_on_its_state_before_the_call(how, end):
    turns = call("deposit", "3"), call("fail", how), call("deposit", "4"), "ok<submit>"
    lost, other = play(ACCOUNTS, *turns, count=2, tool_timeout=1)
    assert (lost.end, lost.calls[-1].error, lost.score) == (end, end, 3.5)
    assert (other.end, other.score) == ("answer", 8)


def test_an_episode_goes_on_after_a_shared_tool_has_lost_its_process():
    turns = [call("misbehave", how) for how in ("no", "exit", "no")]
    (episode,) = play(QUESTIONS, *turns, "Result=1<submit>")
    first, crash, last = (c.result for c in episode.calls)
    assert crash == "Tool error: its process died, with EXIT(3)."
    assert (len({first, last, str(os.getpid())}), episode.score) == (3, 1)


@pytest.mark.parametrize(("answer", "hook"), [("crash", "after_turn"), ("crash in finish", "finish")])
def test_a_crash_in_a_hook_leaves_its_episode_in_the_mean(answer, hook):
    (episode,) = play(ACCOUNTS, f"{answer}<submit>")
    assert (episode.end, episode.unscored) == ("crash", None)
    assert episode.notes["cutoff"].startswith(f"Account.{hook} crashed")


def test_a_simulation_that_cannot_be_rebuilt_stays_in_the_mean():
    fickle = Task(simulation=type("Fickle", (Account,), {"deposit": tool(lambda self: os.getpid())}))
    (episode,) = play(fickle, call("deposit"), call("fail", "exit"))
    assert (episode.end, episode.unscored) == ("crash", None)
    assert "did not repeat its earlier results" in episode.notes["cutoff"]


def test_a_simulation_that_always_crashes_in_start_stops_the_run_with_that_cause():
    doomed = Task(simulation=type("Doomed", (Simulation,), {"start": lambda self, seed: os._exit(3)}))
    with pytest.raises(
        TextEnvError, match=r"failed to start twice, because its process died, with EXIT\(3\)"
    ):
        play(doomed)


def test_a_reward_that_crashes_in_every_episode_stops_the_run():
    with pytest.raises(TextEnvError, match="crashed its process in every episode"):
        play(ACCOUNTS, "crash in finish<submit>", count=3)


def test_a_fault_in_a_hook_stops_the_run_with_its_place():
    with pytest.raises(
        TextEnvError, match=r"Account\.finish raised ZeroDivisionError.*test_process\.py, line"
    ):
        play(ACCOUNTS, "bug<submit>")


def test_a_task_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(TextEnvError, match=r"Pass the task as a \.py file"):
        play(with_tools(reward=lambda episode, row: lock.locked()))


def test_each_process_imports_a_task_file_and_its_output_stays_out_of_the_json(in_tmp, capfd):
    Path("database.py").write_text(DATABASE)
    flags = "--task database.py --policy it --episodes 1 --tool_mode process --output_dir run --json"
    assert main(["eval", *flags.split()]) == 0
    assert json.loads(capfd.readouterr().out)["mean"] == 1
    assert main(["replay", "run"]) == 0


def test_a_star_import_loads_no_torch_in_a_worker(in_tmp, capfd):
    source = DATABASE.replace("import Call, Task", "import *\nimport sys")
    Path("database.py").write_text(source.replace("[0]", "[0] * ('torch' not in sys.modules)"))
    flags = "--task database.py --policy it --episodes 1 --tool_mode process --json"
    assert main(["eval", *flags.split()]) == 0
    assert json.loads(capfd.readouterr().out)["mean"] == 1


@pytest.mark.parametrize(
    ("number", "mode"), [(signal.SIGINT, "process"), (signal.SIGKILL, "process"), (signal.SIGKILL, "thread")]
)
def test_no_process_outlives_the_command(in_tmp, monkeypatch, number, mode):
    monkeypatch.setenv("MODE", mode)
    Path("database.py").write_text(DATABASE)
    flags = "-m text_env eval --task database.py --task_args sql=hang --policy it --episodes 1"
    flags += f" --tool_mode {mode}"
    with subprocess.Popen(
        [sys.executable, *flags.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while not (files := list(in_tmp.glob("*.pid"))):
            with pytest.raises(subprocess.TimeoutExpired):
                command.wait(0.1)
        job = psutil.Process(int(files[0].stem))
        command.send_signal(number)
        command.communicate(timeout=60)  # The pipe stays open for as long as a worker or the job has it.
    assert has_ended(job)


def test_training_plays_the_same_episodes_in_both_modes(toy_model, in_tmp):
    task = Task(simulation=Account, prompt="Guess.", defaults={"max_new_tokens": 1, "max_turns": 2})
    settings = {"max_steps": 2, "batch_size": 4, "rollout_batch_size": 2, "eval_episodes": 0, "kl_coef": 0.1}
    runs = [
        train(task, model_name_or_path=toy_model, tool_mode=mode, tool_timeout=None, **settings)
        for mode in ("thread", "process")
    ]
    first, second = (run.file("step-000002").read_text() for run in runs)
    assert first == second
