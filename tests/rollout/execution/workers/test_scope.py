"""A call that is stopped takes with it all that it has started, and nothing else."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

from tests.processes import has_ended
from text_env import TextEnvError
from text_env.rollout.execution.workers import event_loop
from text_env.rollout.execution.workers.thread import ThreadWorker
from text_env.rollout.execution.workers.worker import OutOfTime

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the calls use a POSIX shell")


def stop(function, when):
    """Stop a call once `when()` is true. Return its scope."""
    worker = ThreadWorker(threaded=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run, function, 600)
        until(when)
        worker.abandon()
        assert isinstance(running.exception(), OutOfTime)
    return worker.abandoned[0]


def until(condition):
    assert any(condition() or time.sleep(0.01) for _ in range(3000))


async def in_async_shell(command):
    await (await asyncio.create_subprocess_shell(command)).wait()


def in_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join()


def in_child(command):
    (child := multiprocessing.get_context("fork").Process(target=os.system, args=(command,))).start()
    child.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "start",
    [
        lambda command: subprocess.run(command, shell=True, env={}, start_new_session=True),
        lambda command: os.system(f"({command}) &") or time.sleep(600),
        lambda command: ThreadPoolExecutor().submit(os.system, command).result(),
        lambda command: in_thread(os.system, command),
        lambda command: asyncio.to_thread(os.system, command),
        in_async_shell,
        in_child,
    ],
    ids=["session", "background", "pool", "thread", "to_thread", "async", "multiprocessing"],
)
def test_its_processes_are_killed(start, in_tmp):
    found = []

    def has_started():
        found.extend(psutil.Process(int(file.stem)) for file in in_tmp.glob("*.pid"))
        return found

    stop(lambda: start("sleep 600 & touch $!.pid; wait; touch acted"), has_started)
    assert has_ended(found[0])
    assert not (in_tmp / "acted").exists()


def test_the_process_of_an_earlier_call_is_not():
    worker = ThreadWorker(threaded=True)
    server = worker.run(lambda: subprocess.Popen(["cat"], stdin=subprocess.PIPE), 600)
    with server, pytest.raises(OutOfTime):
        worker.run(lambda: os.system("sleep 600"), 0.1)
    assert server.returncode == 0


def test_os_system_still_returns_a_wait_status():
    commands = "exit 3", "kill -9 $$"
    in_call = ThreadWorker(threaded=True).run(lambda: [os.system(command) for command in commands], 600)
    assert in_call == [os.system(command) for command in commands]


@pytest.mark.parametrize(
    "start", [lambda spin: spin(), in_thread, lambda spin: ThreadPoolExecutor().submit(spin).result()]
)
def test_code_that_swallows_the_interruption_is_stopped_and_releases_its_lock(start):
    lock, rounds = threading.Lock(), []

    def retry():
        while True:
            try:
                with lock:
                    try:
                        rounds.append(1)
                        time.sleep(0.05)
                    except BaseException:
                        pass
            except BaseException:
                pass

    scope = stop(lambda: start(retry), lambda: rounds)
    until(lambda: not scope.is_running)
    assert not lock.locked()


def test_a_shared_pool_goes_on_working():
    def spin():
        while True:
            time.sleep(0.001)

    worker = ThreadWorker(threaded=True)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(OutOfTime):
            worker.run(lambda: pool.submit(spin).result(), 0.1)
        assert worker.run(lambda: pool.submit(abs, -1).result(), 600) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_so_does_a_shared_pool_of_processes_whose_workers_the_call_has_started():
    work = []
    with ProcessPoolExecutor(1) as pool:
        stop(lambda: work.append(pool.submit(time.sleep, 0.5)) or work[0].result(), lambda: work)
        assert ThreadWorker(threaded=True).run(lambda: pool.submit(abs, -1).result(), 600) == 1


LEAVING_WORK = """
import sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from text_env.rollout.execution.workers import background
from text_env.rollout.execution.workers.thread import ThreadWorker
from text_env.rollout.execution.workers.worker import OutOfTime

def save(name):
    is_exiting.wait()
    time.sleep(0.2)
    Path(name).touch()

def hang(start):
    with suppress(OutOfTime):
        ThreadWorker(threaded=True).run(lambda: [start(), time.sleep(600)], 0.2)

is_exiting, background._EXIT_SECONDS = threading.Event(), 3
threading._register_atexit(is_exiting.set)
used, hung, processes = ThreadPoolExecutor(1), ThreadPoolExecutor(1), ProcessPoolExecutor(1)
used.submit(abs, 1).result()
if sys.version_info < (3, 13):
    hung.submit(abs, 1).result()
hang(lambda: processes.submit(time.sleep, 600))
hang(lambda: hung.submit(time.sleep, 600))
hang(lambda: threading.Thread(target=time.sleep, args=[600], daemon=False).start())
for start in (
    lambda: used.submit(save, "pool"),
    lambda: threading.Thread(target=save, args=["explicit"], daemon=False).start(),
    lambda: threading.Thread(target=save, args=["default"]).start(),
    lambda: threading.Thread(target=time.sleep, args=[600]).start(),
):
    ThreadWorker(threaded=True).run(start, 600)
"""


def test_the_exit_waits_for_background_work_but_not_for_ever(in_tmp):
    done = subprocess.run([sys.executable, "-c", LEAVING_WORK], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert "began in the background was stopped" in done.stderr
    assert {"pool", "explicit", "default"} <= {file.name for file in in_tmp.iterdir()}


def test_the_async_tasks_of_a_call_are_cancelled():
    tasks = []

    async def work():
        await asyncio.Event().wait()

    async def start():
        tasks.append(asyncio.create_task(work()))
        await work()

    stop(start, lambda: tasks)
    until(tasks[0].cancelled)


def test_a_call_is_not_charged_while_another_blocks_the_event_loop():
    is_waiting = threading.Event()

    async def innocent():
        is_waiting.set()
        await asyncio.sleep(0.2)
        return 1

    async def blocking():
        while True:
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ThreadWorker(threaded=True).run, innocent, 0.8)
        is_waiting.wait()
        with pytest.raises(OutOfTime):
            ThreadWorker(threaded=True).run(blocking, 1)
    assert waiting.result() == 1


def test_an_event_loop_that_stays_blocked_stops_the_run_and_is_replaced(monkeypatch):
    monkeypatch.setattr(event_loop, "_GRACE_SECONDS", 0)
    release, worker = threading.Event(), ThreadWorker(threaded=True)

    async def wait():
        return release.wait()

    with pytest.raises(OutOfTime):
        worker.run(wait, 0.1)
    with pytest.raises(TextEnvError, match="blocks the event loop"):
        worker.run(wait, 0.1)
    assert worker.run(lambda: asyncio.sleep(0, 1), 600) == 1
    release.set()
