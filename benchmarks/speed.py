"""Times text-env and its peers on the same jobs, one process after another, on the CPU.

Prints each side's seconds a step and peak memory, our ratio, and the share that our linear layers reach of
the machine's best float32 matrix-product rate.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from text_env.models.kernels import onednn
from text_env.models.threads import usable_cores

from .workloads import SMOL, WORKLOADS, job_for


def measure(python: str, module: str, job: dict[str, Any]) -> dict[str, float]:
    """Return the mean of a side's steps, and its peak resident memory in GB, sampled ten times a second."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command, peak = [python, "-m", f"benchmarks.{module}", json.dumps(job)], 0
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
    steps = json.loads(output.splitlines()[-1])
    return {key: fmean(step[key] for step in steps) for key in steps[0]} | {"memory": peak / 1e9}


def product_rate(threads: int) -> float:
    """Return the operations per second of the fastest large product, by either of torch's libraries."""
    torch.set_num_threads(threads)
    matrix, seconds = torch.randn(2048, 2048), []
    products: list[Any] = [torch.mm, onednn.product] if onednn.is_available() else [torch.mm]
    for product in products * 8:
        started = time.perf_counter()
        product(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


def with_qwen_template(folder: str) -> str:
    from trl import chat_template_utils

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="A Python with requirements-trl.txt installed.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1, help="For each side, from the pretrained weights.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--alone", action="store_true", help="Leave out trl, which takes most of the time.")
    arguments = parser.parse_args()

    rate = product_rate(arguments.threads)
    print(f"{arguments.threads} threads reach {rate / 1e9:.0f} GFLOP/s on a large product.", flush=True)
    for name in arguments.workloads:
        (peer, target), job = WORKLOADS[name], job_for(name, arguments.steps, arguments.threads)
        with tempfile.TemporaryDirectory() as scratch:
            if name == "grpo":
                job["settings"]["model_name_or_path"] = with_qwen_template(str(Path(scratch, "model")))
            sides = {"text-env": measure(sys.executable, "ours", job)}
            if not arguments.alone:
                sides[peer] = measure(
                    arguments.trl_python if peer == "trl_0_11" else sys.executable, peer, job
                )
        print(f"\n{name:12} rollout s  update s  model tokens  calls  peak GB")
        for side, figures in sides.items():
            print(
                "{:12} {rollout:9.1f} {update:9.1f} {tokens:13.1f} {calls:6.1f} {memory:8.1f}".format(
                    side, **figures
                )
            )
        ours, theirs = sides["text-env"], sides.get(peer)
        seconds = ours["rollout"] + ours["update"]
        for phase in ("rollout", "update") if job["update"] else ("rollout",):
            share = ours[f"{phase}_operations"] / ours[phase] / rate
            print(f"In the {phase}, our linear layers ran at {share:.0%} of that rate.")
        if theirs:
            ratio, memory = (
                (theirs["rollout"] + theirs["update"]) / seconds,
                ours["memory"] / theirs["memory"],
            )
            print(
                f"{ratio:.1f} times as fast as trl (the target is {target}), in {memory:.0%} of the memory.",
                flush=True,
            )


if __name__ == "__main__":
    main()
