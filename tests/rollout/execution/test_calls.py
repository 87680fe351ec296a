import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from tests.scripts import call, play_problems, saying, with_tools
from text_env import Simulation, Task, TextEnvError, tool
from text_env.records.episode import Problem
from text_env.rollout.players.player import Stop
from text_env.tasks.tools.tool import wrap

SPINNING = """
import threading
from concurrent.futures import ThreadPoolExecutor

from text_env import Call, Task

def spin() -> str:
    ThreadPoolExecutor().submit(lambda: threading.Event().wait()).result()

def policy(question):
    yield Call("spin")

task = Task(tools=[spin], data=[{"question": q, "answer": 1} for q in "ab"], policies={"it": policy})
"""


def play(task, *turns, count=8, **settings):
    return play_problems(task, saying(*turns), [Problem("train", 0)] * count, **settings)


def test_sync_and_async_calls_of_different_episodes_overlap():
    threads, tasks = threading.Barrier(8), asyncio.Barrier(8)

    def meet():
        return threads.wait(30) >= 0

    async def gather():
        return await tasks.wait() >= 0

    episodes = play(with_tools(meet, gather), call("meet"), call("gather"))
    assert [made.result for episode in episodes for made in episode.calls] == ["True"] * 16


def test_with_a_concurrency_of_1_they_do_not():
    busy = threading.Lock()

    def alone():
        free = busy.acquire(blocking=False)
        threading.Event().wait(0.01)
        busy.release()
        return free

    assert {e.calls[0].result for e in play(with_tools(alone), call("alone"), tool_concurrency=1)} == {"True"}


class Counter(Simulation):
    closed = None

    def start(self, seed):
        self.count, self.thread = 0, threading.current_thread()
        return "Count."

    @tool
    def add(self):
        assert threading.current_thread() is self.thread
        self.count += 1
        return self.count

    @tool
    def spin(self):
        try:
            while True:
                pass
        finally:
            self.stopped.set()

    @tool
    def fail(self):
        raise TextEnvError("The world is broken.")

    def close(self):
        self.closed.append(self)


def counting():
    return type("Counter", (Counter,), {"closed": [], "stopped": threading.Event()})


def test_a_simulations_own_calls_stay_in_order_on_its_own_thread():
    episodes = play(Task(simulation=counting()), *[call("add")] * 3)
    assert [[made.result for made in episode.calls] for episode in episodes] == [["1", "2", "3"]] * 8


def test_a_stateful_call_that_runs_out_of_time_is_interrupted_and_ends_its_episode():
    kind = counting()
    (episode,) = play(Task(simulation=kind), call("spin"), call("add"), count=1, tool_timeout=0.3)
    assert (episode.end, len(episode.calls), len(kind.closed)) == ("timeout", 1, 1)
    assert kind.stopped.wait(30)


def test_every_simulation_is_closed_when_one_fails():
    kind = counting()
    with pytest.raises(TextEnvError, match="The world is broken"):
        play(Task(simulation=kind), call("fail"))
    assert len(kind.closed) == 8


@pytest.mark.parametrize(
    ("turns", "cause"), [(["hang"], "in a row"), (["hang", "quick"], "abandoned and still run")]
)
def test_too_many_abandoned_calls_stop_the_run(turns, cause):
    release = threading.Event()

    def hang():
        release.wait()

    def quick():
        return 1

    try:
        with pytest.raises(TextEnvError, match=f"5 calls.*{cause}"):
            play(with_tools(hang, quick), *map(call, turns * 4), count=3, tool_timeout=0.2, max_failures=5)
    finally:
        release.set()


def test_a_reward_that_hangs_is_an_error():
    release = threading.Event()
    with pytest.raises(TextEnvError, match=r"reward function took over 0\.5 seconds"):
        play(with_tools(reward=lambda episode, row: release.wait()), count=1, tool_timeout=0.05)
    release.set()


def test_a_call_that_cannot_be_stopped_does_not_block_exit(tmp_path):
    (tmp_path / "spin.py").write_text(SPINNING)
    flags = "-m text_env eval --task spin.py --policy it --episodes 1 --tool_timeout 0.5"
    done = subprocess.run(
        [sys.executable, *flags.split()], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0
    assert "1 timeout" in done.stdout


def test_a_simulation_that_fails_after_a_time_out_costs_only_its_episode(caplog):
    class Ledger(Counter):
        stopped = threading.Event()

        def finish(self, episode):
            assert not self.stopped.wait(30)

        def close(self):
            self.finish(None)

    (episode,) = play(Task(simulation=Ledger), call("spin"), count=1, tool_timeout=0.2)
    assert (episode.end, episode.unscored) == ("timeout", None)
    assert "After a call had run out of time, Ledger.finish raised" in episode.notes["cutoff"]
    assert "Ledger.close raised" in caplog.text


def test_an_async_call_that_never_awaits_does_not_hold_the_loop_for_good():
    async def spin():
        while True:
            pass

    async def quick():
        return 1

    (episode,) = play(with_tools(spin, quick), call("spin"), call("quick"), count=1, tool_timeout=0.5)
    assert [made.error for made in episode.calls] == ["timeout", None]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pthread_kill")
def test_ctrl_c_closes_every_simulation_without_waiting_for_its_call():
    release, all_in, closed = threading.Event(), threading.Barrier(3), []

    class Slow(Counter):
        @tool
        def hang(self):
            if all_in.wait(30) == 0:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait()

        def close(self):
            closed.append(release.is_set())

    with pytest.raises(KeyboardInterrupt):
        play(Task(simulation=Slow), call("hang"), count=3, tool_timeout=20)
    release.set()
    assert closed == [False] * 3


def test_a_tool_cannot_change_its_stored_call_and_gets_nothing_past_the_limits():
    def take(order: dict):
        return order["items"].pop()

    deep, long = '{"items": ' + "[" * 40 + "]" * 40 + "}", '{"items": ["' + "x" * 10**6 + '"]}'
    turns = [
        f'TOOL_CALL: {{"tool_name": "take", "arguments": {{"order": {order}}}}}\n'
        for order in ('{"items": [1]}', deep, long)
    ]
    (episode,) = play(with_tools(take), *turns, count=1, dialect="line")
    assert episode.calls[0].arguments == {"order": {"items": [1]}}
    assert "nested more than 32 deep" in episode.calls[1].result
    assert "longer than 1000000" in episode.calls[2].result


def test_a_shared_tools_time_out_does_not_hide_a_broken_reward():
    release = threading.Event()
    task = with_tools(reward=lambda episode, row: 1 / 0)
    task.shared_tools = {"hang": wrap(lambda: release.wait(), "hang")}
    with pytest.raises(TextEnvError, match="reward function raised ZeroDivisionError"):
        play(task, call("hang"), count=1, tool_timeout=0.1)
    release.set()


def compute():
    started = time.thread_time()
    while time.thread_time() - started < 0.05:
        pass
    return "done"


async def compute_without_awaiting():
    return compute()


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="a thread's CPU time cannot be read")
@pytest.mark.parametrize("function", [compute, compute_without_awaiting])
def test_a_call_is_not_charged_for_the_time_in_which_others_computed(function):
    episodes = play(with_tools(function), call(function.__name__), count=32, tool_timeout=1)
    assert [episode.calls[0].result for episode in episodes] == ["done"] * 32


def test_code_that_needs_the_main_thread_is_pointed_to_the_process_mode():
    task = with_tools(
        reward=lambda episode, row: signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    )
    with pytest.raises(TextEnvError, match="--tool_mode process, or --tool_timeout none"):
        play(task, count=1)


@pytest.mark.long
def test_a_call_that_freezes_python_ends_the_command_with_its_cause(tmp_path):
    (tmp_path / "frozen.py").write_text(SPINNING.replace("threading.Event().wait()", "sum(range(10**15))"))
    flags = "-m text_env eval --task frozen.py --policy it --episodes 1 --tool_timeout 0.1"
    done = subprocess.run([sys.executable, *flags.split()], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode != 0
    assert b"has blocked Python for longer than its time limit" in done.stderr


def test_finish_is_not_called_when_the_player_has_failed():
    task = with_tools(reward=lambda episode, row: episode.turns[0])
    (episode,) = play(task, Stop(unscored="The server is down."), count=1)
    assert (episode.unscored, episode.rewards) == ("The server is down.", [])


def test_an_abandoned_call_that_goes_on_computing_delays_no_later_time_out():
    release, connection = threading.Event(), sqlite3.connect(":memory:", check_same_thread=False)

    def query():
        connection.execute(
            "with recursive n(i) as (select 1 union all select i from n) select count(*) from n"
        )

    def wait():
        release.wait(5)

    (episode,) = play(with_tools(query, wait), call("query"), call("wait"), count=1, tool_timeout=0.2)
    connection.interrupt()
    release.set()
    assert [made.error for made in episode.calls] == ["timeout", "timeout"]
