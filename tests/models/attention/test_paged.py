"""The Triton kernel, in Triton's interpreter, against attention under a mask.

Triton chooses its interpreter when torch first imports it, so the comparisons run in a new process.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch

from text_env.models.attention.backends.masked_cache import MaskedCacheAttention
from text_env.models.attention.interface import Layer

LAYERS = [{}, {"scale": 0.1, "window": 70}, {"cap": 0.5}, {"sinks_H": torch.tensor([-9.0, 0, 1, 2, 4, 9])}]


def largest_errors():
    from text_env.models.attention.backends.paged import paged_attention

    torch.manual_seed(0)
    for options, (key_width, value_width) in product(LAYERS, [(16, 16), (24, 8)]):
        layer = Layer(None, None, None, None)._replace(**options)
        states = (
            torch.randn(6, 3, key_width),
            torch.randn(2, 700, key_width),
            torch.randn(2, 700, value_width),
        )
        paths = torch.stack([torch.randperm(700)[:650] for _ in range(3)]), torch.tensor([0, 64, 640])
        expected = MaskedCacheAttention(*paths)(layer, *states)
        yield (paged_attention(layer, *states, *paths) - expected).abs().max().item()


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed.")
def test_each_row_attends_to_its_own_slots():
    command = [
        sys.executable,
        "-c",
        f"import runpy; print(*runpy.run_path({__file__!r})['largest_errors']())",
    ]
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[3]
    errors = subprocess.check_output(command, env=environment, cwd=root, text=True).split()
    assert [float(error) < 1e-5 for error in errors] == [True] * 8
