"""Trains random models of up to 8B parameters on a GPU, checks the runs, and times them against trl.

Without a GPU, it runs the same checks on a tiny model. The exit status is 1 if any check fails.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from .plan import CHECKS
from .results import Result
from .worker import Worker, WorkerError

_MODULE = "benchmarks.gpu_check.checks"
NAMES = ["families", "learning", *CHECKS]
# Training needs these. The other dependencies serve commands and dialects that no check uses.
_NEEDED = ("torch", "transformers", "accelerate", "peft", "pydantic", "docstring_parser", "rich", "psutil")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=NAMES, default=NAMES, help="Run only these.")
    parser.add_argument("--tiny", action="store_true", help="Use the tiny model even on a GPU.")
    parser.add_argument("--timeout", type=float, default=300, help="The time limit of a check, in seconds.")
    arguments = parser.parse_args(argv)
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        print(f"{sys.executable} lacks {', '.join(missing)}. Install the dependencies with")
        print('pip install ".[bitsandbytes]", or choose another Python with make gpu-check PYTHON=...')
        return 1

    began, statuses = time.monotonic(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder, closing(Worker(arguments.timeout)) as worker:
        try:
            device, machine = worker.call(f"{_MODULE}:describe_machine")
        except WorkerError as error:
            print(
                f"{error}\nNo check could start. {sys.executable} needs the dependencies in pyproject.toml."
            )
            return 1
        print(machine)
        if is_tiny := arguments.tiny or device != "cuda":
            reason = "" if device == "cuda" else "torch finds no GPU. "
            print(f"{reason}Every check uses a tiny model, so its speed and memory mean little.")
        for name in arguments.checks:
            started = time.monotonic()
            print(f"\n{name}{' (tiny)' if is_tiny else ''}: ", end="", flush=True)
            try:
                if name in CHECKS:
                    check = CHECKS[name].at_tiny_size() if is_tiny else CHECKS[name]
                    result = worker.call(f"{_MODULE}:run_check", check, device, Path(folder))
                else:
                    result = worker.call(f"benchmarks.gpu_check.{name}:run_check", device)
            except WorkerError as error:
                result = Result(failures=[str(error)])
            if result.has_raised:
                worker.close()
            statuses[result.status] += 1
            print(f"{result.status} ({time.monotonic() - started:.0f} s)\n{result.describe()}", flush=True)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    print(f"\n{counts}, in {time.monotonic() - began:.0f} s on {'a GPU' if device == 'cuda' else 'a CPU'}.")
    return int("FAILED" in statuses)


if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    sys.exit(main())
