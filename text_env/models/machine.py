"""Sets up the device, the threads and the processes that a run uses."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import patch_environment

from ..errors import TextEnvError
from .distributed.collectives import PROCESS_TIMEOUT
from .distributed.network import choose_gloo_interface
from .distributed.processes import is_set, launched
from .threads import cores_per_process

_SHARDING_MODES = "FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"


def set_up(device: str, num_threads: int | None) -> Accelerator:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device == "auto":
        device = "cuda" if available["cuda"] and not is_set("ACCELERATE_USE_CPU") else "cpu"
    if not available[device]:
        raise TextEnvError(f"--device is {device}, but torch finds no such device here.")
    # text-env applies FSDP2 itself, because accelerate's plugin silently does not shard on a CPU.
    with patch_environment(ACCELERATE_USE_FSDP="false"):
        instance = accelerator(cpu=device == "cpu")
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)  # With it, only one process would read weights.
    # The thread count is always set, because `accelerate launch` exports OMP_NUM_THREADS=1.
    torch.set_num_threads(num_threads or cores_per_process())
    return instance


def accelerator(**options: Any) -> Accelerator:
    """Create an `Accelerator` for data parallelism. Modes that shard the model are rejected."""
    for name in _SHARDING_MODES:
        is_passed = options.get(f"{name.lower()}_plugin") or options.get(name.lower())
        if is_passed or is_set(f"ACCELERATE_USE_{name}"):
            raise TextEnvError(
                f"This trainer cannot run under {name.lower()}. Launch it with "
                "configs/accelerate-one-machine.yaml. To fit a larger model, use text-env train with --fsdp "
                "or --load_in_4bit."
            )
    if launched() > 1:
        choose_gloo_interface()
        options.setdefault("cpu", not torch.cuda.is_available())
        options.setdefault("kwargs_handlers", [InitProcessGroupKwargs(backend=None, timeout=PROCESS_TIMEOUT)])
    instance = Accelerator(**options)
    if instance.num_processes != launched():
        raise TextEnvError(
            f"{launched()} processes were launched, but they cannot share work on {instance.device}."
        )
    return instance


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector from walking the libraries' million objects again and again."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def peak_memory() -> int:
    """Return the peak resident memory of this process, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
