"""Checks that a small random model learns, with the device's own precision and kernels."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from text_env import Episode, Simulation, Task, train

from .plan import Shape
from .results import Result
from .workload import saved_model

_SHAPE = Shape(
    "learner", layers=2, width=128, mlp_width=256, heads=4, key_value_heads=2, head_size=32, vocabulary=16
)
_WORDS = 4
_MAX_ERRORS = 0.2  # A model that ignores the problem gets at least three in four wrong.


class Echo(Simulation):
    """The reward is the share of the turn that repeats the problem's word."""

    def start(self, seed: int) -> str:
        self._word = 1 + seed % _WORDS
        return f"w{self._word} "

    def finish(self, episode: Episode) -> float:
        ids = episode.model_segments[0].token_ids
        return ids.count(self._word) / len(ids)


def run_check(device: str, learning_rate: float = 3e-3) -> Result:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        run = train(
            Task(simulation=Echo, prompt="w0 "),
            model_name_or_path=saved_model(_SHAPE, device, Path(folder)),
            output_dir=Path(folder, "run"),
            device=device,
            algorithm="grpo",
            max_steps=40,
            batch_size=64,
            mini_batch_size=64,
            max_turns=1,
            max_new_tokens=4,
            learning_rate=learning_rate,
            torch_compile=True,
            eval_episodes=0,
        )
        first, *_, last = (line["reward/mean"] for line in run.metrics)
    result = Result([f"reward: {first:.2f} at the first step, and {last:.2f} at the last"])
    result.require_at_most("share of wrong tokens", 1 - last, _MAX_ERRORS)
    return result
