"""Kills runs at random moments, and resumes each. Forked from one process, to spare each the imports."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from tests import resumable
from text_env import train


def run(folder):
    more = {"warm_start": "peeking", "warm_start_episodes": 8, "save_steps": 2, "save_total_limit": 2}
    train(
        resumable.task,
        model_name_or_path=sys.argv[1],
        output_dir=folder,
        resume_from_checkpoint="auto",
        **more,
    )
    return resumable.contents(folder)


def start(folder):
    if not (pid := os.fork()):
        try:
            run(folder)
        finally:
            os._exit(0)
    return pid


def wait_for(folder, pattern, count=1):
    deadline = time.monotonic() + 60
    while len(list(Path(folder).glob(pattern))) < count:
        assert time.monotonic() < deadline
        if Path(folder, "summary.json").exists():
            return


if __name__ == "__main__":
    whole, draw, results = run("whole"), random.Random(0), []
    files = len(list(Path("whole").glob("episodes/*")))
    for number in range(20):
        pid = start(folder := f"run{number}")
        wait_for(folder, "config.yaml")
        wait_for(folder, "episodes/*", draw.randrange(files))
        if number % 2:
            wait_for(folder, draw.choice(["checkpoints/.*.partial"] * 3 + [".final.partial"]))
        time.sleep(draw.uniform(0, 0.002 if number % 2 else 0.05))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        saving = any(Path(folder).rglob(".*.partial"))
        unfinished = not Path(folder, "summary.json").exists()
        results.append({"saving": saving, "unfinished": unfinished, "same": run(folder) == whole})
    Path("results.json").write_text(json.dumps(results))
