"""The browser's first screen, and the report's size, for a run of 100,000 episodes.

The run is made by repeating a real run's steps, as links. It needs a POSIX
terminal, on which the real command is timed from its start until its first curve has been drawn.
"""

import argparse
import json
import os
import pty
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from text_env import Run
from text_env.runs.entries import step_name, summarise

EPISODES = 100_000
VIEW = [sys.executable, "-m", "text_env", "view"]


def enlarge(source: Run, folder: Path) -> None:
    shutil.copytree(source.path, folder, ignore=shutil.ignore_patterns("step-*", "final", "metrics.jsonl"))
    metrics = source.metrics
    steps = range(1, -int(-EPISODES // metrics[0]["episodes"]) + 1)
    with (folder / "metrics.jsonl").open("w") as file:
        for step, line in zip(steps, cycle(metrics)):
            file.write(json.dumps(line | {"step": step}) + "\n")
            original = source.path.resolve() / "episodes" / f"{step_name(line['step'])}.jsonl"
            (folder / "episodes" / f"{step_name(step)}.jsonl").symlink_to(original)
    size = sum(file.stat().st_size for file in (folder / "episodes").iterdir())
    print(f"{len(steps)} steps, {size / 1e9:.1f} GB of episodes")


def compare_parsing(source: Run) -> None:
    """Measure what the listing saves by not parsing each record's tokens."""
    lines = source.file(step_name(1)).read_bytes().splitlines(keepends=True)
    parsers: dict[str, Callable[[bytes], Any]] = {"summaries": summarise, "whole records": json.loads}
    for name, parse in parsers.items():
        started = time.perf_counter()
        for line in islice(cycle(lines), EPISODES // 10):
            parse(line)
        print(f"Parsing {EPISODES:,} {name}: {10 * (time.perf_counter() - started):.0f} s")


def browse(folder: Path) -> None:
    ours, theirs = pty.openpty()
    started = time.perf_counter()
    browser = psutil.Popen([*VIEW, str(folder)], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def wait_for(text: str, what: str) -> None:
        shown = b""
        while text.encode() not in shown:
            shown = shown[-100:] + os.read(ours, 65536)
        print(f"{what}: {time.perf_counter() - started:.2f} s, {browser.memory_info().rss / 1e6:.0f} MB")

    wait_for("┤", "First screen")
    os.write(ours, b"2")
    wait_for("as played", "A step's episodes")
    for key in (b"\x1b", b"\x1b[H"):  # back to the steps, and up to all of them
        time.sleep(0.5)
        os.write(ours, key)
    started = time.perf_counter()
    wait_for(
        f"{sum(int(line['episodes']) for line in Run(folder).metrics):,} episodes", "Listing every episode"
    )
    browser.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A real run to repeat.")
    source = Run.open(parser.parse_args().run)
    compare_parsing(source)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        enlarge(source, folder)
        browse(folder)
        started = time.perf_counter()
        subprocess.run([*VIEW, folder, "--html", Path(scratch, "report.html")], check=True)
        print(f"The report took {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
