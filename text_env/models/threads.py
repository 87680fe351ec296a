"""How many CPU threads a process gets, and how they wait. It must not import torch."""

import os
import sys

import psutil

_SAMPLE_SECONDS = 0.1
_WAIT_VARIABLES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"


def usable_cores() -> int:
    """Return the number of physical cores, or fewer if the process is pinned, as by a cluster's scheduler."""
    cores: int = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def cores_per_process() -> int:
    """Return this process's share of the usable cores."""
    return max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def choose_wait_policy() -> None:
    """On a busy machine, make OpenMP's threads sleep when they wait. torch reads this on import.

    They spin otherwise. That is the fastest way on a quiet machine, but on a busy one it takes the core
    from the very thread that they wait for.
    """
    # The other processes of a launch would look like other programs.
    is_alone = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1
    if "torch" in sys.modules or not is_alone or any(name in os.environ for name in _WAIT_VARIABLES):
        return
    percents = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(percents))
    idle = sum(1 - percent / 100 for core, percent in enumerate(percents) if core in cores)
    if idle < usable_cores() - 0.5:
        os.environ["OMP_WAIT_POLICY"] = "passive"
