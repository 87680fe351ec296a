"""Times whole PPO steps, rollout included, of text-env and of trl 0.11.4 at equal settings.

Each side runs in a process of its own, one after the other, on the same prompt and problems. Rounds
alternate between them, so that a machine whose speed drifts favours neither.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import islice
from statistics import fmean
from typing import Any

import psutil

from text_env.models.machine import usable_cores
from text_env_tools.calculator.task import task

SETTINGS = {
    "model_name_or_path": "openai-community/gpt2",
    "use_peft": False,
    "batch_size": 16,
    "mini_batch_size": 8,
    "ppo_epochs": 4,
    "learning_rate": 1.41e-5,
    "lam": 0.95,
    "kl_coef": 0.2,
    "kl_target": 6.0,
    "max_grad_norm": None,
    "max_turns": 4,
    "max_new_tokens": 32,
    "max_tool_response": 100,
}


def measure(python: str, module: str, job: dict[str, Any]) -> tuple[list[dict[str, float]], float]:
    """A side's steps, and its peak resident memory in GB, sampled ten times a second."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [python, "-m", module, json.dumps(job)]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        watched = psutil.Process(process.pid)
        while True:
            try:
                output, _ = process.communicate(timeout=0.1)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, watched.memory_info().rss)
    if process.returncode:
        sys.exit(f"{module} failed with exit status {process.returncode}.")
    return json.loads(output.splitlines()[-1]), peak / 1e9


def job_for(seed: int, steps: int, threads: int) -> dict[str, Any]:
    calculator = task()
    problems = islice(calculator.problems("train", seed), steps * int(str(SETTINGS["batch_size"])))
    return {
        "settings": SETTINGS | {"seed": seed, "max_steps": steps, "num_threads": threads},
        "prompt": calculator.prompt,
        "questions": [calculator.new_simulation(problem).start(problem.seed) for problem in problems],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="A Python with requirements-trl.txt installed.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="In each round, from the pretrained weights.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()

    sides = {
        "text-env": (sys.executable, "benchmarks.ours"),
        "trl": (arguments.trl_python, "benchmarks.trl_0_11"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    print("side      round  step  rollout s  update s  model tokens  reward  peak GB", flush=True)
    for seed in range(arguments.rounds):
        for name, (python, module) in sides.items():
            steps, peak = measure(python, module, job_for(seed, arguments.steps, arguments.threads))
            for number, step in enumerate(steps, 1):
                seconds[name].append(step["rollout"] + step["update"])
                figures = "{rollout:9.1f}  {update:8.1f}  {tokens:12.1f}  {reward:6.2f}".format(**step)
                print(f"{name:8}  {seed + 1:5}  {number:4}  {figures}  {peak:7.1f}", flush=True)
    ours, theirs = map(fmean, seconds.values())
    print(f"\nMean step on {arguments.threads} threads: text-env {ours:.1f} s, trl {theirs:.1f} s.")
    print(f"text-env is {theirs / ours:.1f} times as fast.")


if __name__ == "__main__":
    main()
