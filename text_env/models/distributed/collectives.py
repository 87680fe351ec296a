"""Collective operations that a signal can interrupt.

torch waits for a collective in C++, where Python's signal handlers do not run. A process would then ignore
SIGTERM for as long as another one stalls. So collectives are started asynchronously, and awaited briefly
again and again.
"""

import atexit
import ctypes
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ...errors import TextEnvError, explained

if TYPE_CHECKING:
    from torch import Tensor

PROCESS_TIMEOUT = timedelta(days=1)
"""This is long because rollout times vary widely. A dead process is noticed at once, by its closed socket."""
STOPPED = "Another process of this run has stopped."
WHILE_WAITING: list[Callable[[float, bool], None]] = []
"""The main thread calls these now and then while it waits, with the seconds so far and whether this is the
main process. They end the wait by raising."""

_TICK_SECONDS = 0.1
_GLOO_GROUPS: dict[str, Any] = {}
_UNFINISHED: dict[Any, Any] = {}
"""For each group, the collective that is being awaited, or whose wait was interrupted."""
_IS_EXITING = threading.Event()


def gloo_group(channel: str = "main") -> Any:
    """Return the process group for Python objects. It uses gloo, whichever backend carries the gradients."""
    from torch import distributed

    if channel not in _GLOO_GROUPS:
        if not _GLOO_GROUPS:
            atexit.register(_close_groups)
        _GLOO_GROUPS[channel] = distributed.new_group(backend="gloo", timeout=PROCESS_TIMEOUT)
    return _GLOO_GROUPS[channel]


def run(collective: Callable[..., Any], *arguments: Any, group: Any = None) -> None:
    """Run a function of `torch.distributed` to its end. Its first argument is a tensor or a list of them."""
    from torch import distributed

    group = group or distributed.group.WORLD
    if group in _UNFINISHED:  # The processes are no longer at the same collective.
        raise TextEnvError("The run was interrupted while it waited for another process. Launch it again.")
    try:
        if getattr(arguments[0], "is_cuda", False):  # NCCL waits on the device, and not on the host.
            collective(*arguments, group=group)
            return
        _UNFINISHED[group] = work = collective(*arguments, group=group, async_op=True)
        _wait_for(work, distributed.get_rank() == 0)
        del _UNFINISHED[group]
        work.wait()
    except RuntimeError as error:
        raise explained(error) or TextEnvError(STOPPED) from error


def gather_objects(own: Any, group: Any) -> list[Any]:
    """Return the object of each process, in rank order."""
    import torch
    from torch import distributed

    def gathered(tensor: "Tensor") -> list["Tensor"]:
        parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
        run(distributed.all_gather, parts, tensor, group=group)
        return parts

    data = bytearray(pickle.dumps(own))
    sizes = list(map(int, gathered(torch.tensor([len(data)], device="cpu"))))
    parts = gathered(torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8))
    return [pickle.loads(part[:size].numpy().data) for part, size in zip(parts, sizes, strict=True)]


def _wait_for(work: Any, is_main: bool) -> None:
    started = time.monotonic()
    while not work.is_completed():
        if _IS_EXITING.is_set():
            raise SystemExit
        with suppress(RuntimeError):  # This is the time-out. The caller's wait raises a real error again.
            work.wait(timedelta(seconds=_TICK_SECONDS))
        if threading.current_thread() is threading.main_thread() and not work.is_completed():
            for check in WHILE_WAITING:
                check(time.monotonic() - started, is_main)


def _close_groups() -> None:
    """End gloo's threads. One that frees a tensor while Python shuts down would abort the process."""
    from torch import distributed

    _IS_EXITING.set()
    if unfinished := dict(_UNFINISHED):
        # Destroying a group waits for its collectives, so these groups and their tensors are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(unfinished))
        time.sleep(2 * _TICK_SECONDS)  # Other threads leave their waits.
    while _GLOO_GROUPS:
        _, group = _GLOO_GROUPS.popitem()
        if distributed.is_initialized() and group not in unfinished:
            distributed.destroy_process_group(group)
