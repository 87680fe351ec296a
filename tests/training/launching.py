"""Starts real processes, over gloo on loopback, and compares their runs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}


def start(command, **options):
    """Start a process that may use every core. On the one core of its test, two would wait for each other."""
    process = subprocess.Popen([sys.executable, *map(str, command)], **options)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process.pid, os.sched_getaffinity(os.getppid()))
    return process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def launch(folder, *commands):
    """Each command's exit status and output."""
    options = {
        "cwd": folder,
        "env": ENVIRONMENT,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    started = [start(["-m", *command], **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in started]
    finally:
        for process in started:
            process.terminate()
    return [(process.returncode, output) for process, output in zip(started, outputs, strict=True)]


def as_two_machines(folder, *script):
    """No launcher then stops the one process when the other dies. Each must write its results."""
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    commands = (
        ["torch.distributed.run", "--nnodes", 2, "--node_rank", rank, *address, "-m", *script]
        for rank in (0, 1)
    )
    for rank, (status, output) in enumerate(launch(folder, *commands)):
        assert (folder / f"results-{rank}.json").exists(), output[-5000:]
        (folder / f"output-{rank}").write_text(f"{status} {output}")
    return folder


def results(folder, rank=0):
    return json.loads((folder / f"results-{rank}.json").read_text())


def assert_same_weights(first, second, tolerance):
    files = [file.name for file in first.glob("*.safetensors")]
    assert len(files) == 2
    for name in files:
        torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=tolerance, rtol=0)


def assert_same_run(first, second):
    assert first.names == second.names
    for name in first.names:
        tokens = (
            [(e.problem, e.histories[0].token_ids) for e in run.episodes(name)] for run in (first, second)
        )
        assert next(tokens) == next(tokens)
    norms = ([line.get("grad_norm", 0) for line in run.metrics] for run in (first, second))
    assert next(norms) == pytest.approx(next(norms), rel=1e-3, abs=1e-6)
    assert_same_weights(first.final, second.final, 1e-4)  # a step of Adam moves a weight by 2e-3
