"""The device and the threads to run on."""

import os

import psutil
import torch
from accelerate import Accelerator

from ..errors import TextEnvError


def refuse_several_processes() -> None:
    if (processes := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise TextEnvError(
            f"text-env runs in one process, but {processes} were launched. "
            "Pass --num_processes 1 to accelerate launch."
        )


def set_up(device: str, num_threads: int | None) -> Accelerator:
    refuse_several_processes()
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device == "auto":
        device = "cuda" if available["cuda"] else "cpu"
    if not available[device]:
        raise TextEnvError(f"--device is {device}, but torch finds no such device here.")
    # Always set, because `accelerate launch` exports OMP_NUM_THREADS=1.
    torch.set_num_threads(num_threads or usable_cores())
    return Accelerator(cpu=device == "cpu")


def usable_cores() -> int:
    """Physical cores, or fewer where the process is pinned, as under a cluster's scheduler."""
    cores: int = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
