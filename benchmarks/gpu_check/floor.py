"""The least time that a step could take, from the device's measured bandwidth and matrix rate."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from text_env import Episode
from text_env.models.attention.prefix_tree import PrefixTree

from .plan import Shape, Work
from .results import Speed

_BYTES = 2  # These are for bfloat16.
_OPERATIONS_PER_WEIGHT = 4  # With LoRA, each token multiplies and adds forwards, and again backwards.


@cache
def rates(device: str) -> tuple[float, float]:
    """Return the bytes that the device moves in a second, and its operations in a second."""
    size = 8192 if device == "cuda" else 256
    matrix = torch.randn((size, size), dtype=torch.bfloat16, device=device)
    source = matrix.repeat(8, 1)
    target = torch.empty_like(source)
    copying, multiplying = _seconds(lambda: target.copy_(source)), _seconds(lambda: matrix @ matrix)
    return 2 * source.nbytes / copying, 2 * size**3 / multiplying


def compared_with_floor(
    speed: Speed, shape: Shape, work: Work, episodes: Sequence[Episode], device: str
) -> list[str]:
    """A decoding pass must read the weights, and each distinct key and value, once."""
    bandwidth, matrix_rate = rates(device)
    attention = 2 * (shape.heads + shape.key_value_heads) * shape.head_size
    layers, head = (
        shape.layers * shape.width * (attention + 3 * shape.mlp_width),
        shape.vocabulary * shape.width,
    )
    tree = PrefixTree()
    tree.insert_all([episode.histories[0].token_ids for episode in episodes])
    cached = (len(tree) - speed.tokens / 2) * shape.layers * 2 * shape.key_value_heads * shape.head_size
    floor = _BYTES * (layers + head + cached) / bandwidth
    taken = speed.rollout_seconds / (work.turns * work.turn_length)
    rate = _OPERATIONS_PER_WEIGHT * (layers * len(tree) + head * speed.tokens) / speed.update_seconds
    return [
        f"decoding pass: {1e3 * taken:.2f} ms, prefill included, {taken / floor:.1f} times the floor "
        f"at {bandwidth / 1e12:.2g} TB/s",
        f"update: {rate / matrix_rate:.0%} of {matrix_rate / 1e12:.3g} TFLOP/s",
    ]


def _seconds(work: Callable[[], torch.Tensor], repeats: int = 10) -> float:
    work()[0, 0].item()  # Reading a number waits for the device.
    started = time.perf_counter()
    for _ in range(repeats):
        result = work()
    result[0, 0].item()
    return (time.perf_counter() - started) / repeats
