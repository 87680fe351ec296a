"""Records a decoding pass as a CUDA graph, because Python launches kernels slower than a GPU runs them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..forward.passes import Model
from ..shards import is_sharded

Pass = Callable[[], Tensor]
"""A forward pass that reads its inputs from tensors at fixed addresses. Repeating it must do no harm."""


@dataclass
class _Recorder:
    stream: torch.cuda.Stream
    last_graph: torch.cuda.CUDAGraph | None = None
    """Each graph takes over the memory pool of the one before it, and a pool lasts as long as its graphs."""


_recorders = WeakKeyDictionary[Model, _Recorder | None]()


def recorded(model: Model, forward: Pass) -> Pass:
    """Return a function that replays `forward`, or `forward` itself if the model cannot be recorded.

    A replay overwrites the output of the replay before it.
    """
    if model not in _recorders:
        _recorders[model] = _recorder(model, forward)
    if (recorder := _recorders[model]) is None:
        return forward
    graph = torch.cuda.CUDAGraph()
    # Autocast frees its cached weights when it ends, and the graph would still read them.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    # `torch.cuda.graph` would also empty the allocator's cache, which costs more than recording does.
    recorder.stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(recorder.stream), uncached:
        forward()  # A new shape may need a new kernel, which cannot be compiled during a recording.
        recorder.stream.synchronize()
        pool = recorder.last_graph.pool() if recorder.last_graph else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = forward()
        finally:
            graph.capture_end()
    recorder.last_graph = graph

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _recorder(model: Model, forward: Pass) -> _Recorder | None:
    devices = {weight.device for weight in model.parameters()}
    if model.device.type != "cuda" or len(devices) > 1 or is_sharded(model):
        return None
    stream = torch.cuda.Stream(model.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()  # Libraries set themselves up at their first call on a stream, which a graph cannot hold.
        waits = _waits_for_gpu(forward)
    torch.cuda.current_stream().wait_stream(stream)
    return None if waits else _Recorder(stream)


def _waits_for_gpu(forward: Pass) -> bool:
    """Return whether the pass reads a number from the GPU, as dynamic RoPE and some expert layers do.

    A graph cannot hold that, and a recording that fails leaves torch's CUDA state damaged.
    """
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
