"""Measures what text-env itself costs for each turn, in training steps of a model from scratch.

The simulation does no work, and runs on threads with a time limit, as a user's does by default.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import LlamaForCausalLM

import text_env
from text_env import Call, Outcome, Simulation, Task, tool
from text_env.config.settings import PlaySettings
from text_env.training.scratch.model import make_model

TURNS = 50


class Corridor(Simulation):
    def start(self, seed: int) -> str:
        self.place, self.turns = seed % 10, 0
        return f"place {self.place}"

    @tool
    def move(self, side: Literal["left", "right"]) -> Outcome:
        """Take one step."""
        self.place, self.turns = (self.place + (1 if side == "right" else -1)) % 10, self.turns + 1
        return Outcome("", self.turns == TURNS, float(self.place == 0), f"place {self.place}")


def walk(_: str) -> Generator[Call, str, None]:
    for turn in range(TURNS):
        yield Call("move", {"side": "left" if turn % 3 else "right"})


class Stopwatch(text_env.Callback):
    """Adds up the time of the RL steps, and that of the model's passes and optimiser steps in them."""

    def __init__(self) -> None:
        self.turns, self.model_seconds = 0, 0.0

    def on_train_begin(self, trainer: Any) -> None:
        for owner, name in (
            (LlamaForCausalLM, "forward"),
            (torch.Tensor, "backward"),
            (torch.optim.AdamW, "step"),
        ):
            setattr(owner, name, self._timed(getattr(owner, name)))
        self.started = time.perf_counter()

    def on_step_end(self, trainer: Any, metrics: dict[str, Any], episodes: list[text_env.Episode]) -> None:
        self.turns += sum(len(episode.turns) for episode in episodes)
        self.seconds = time.perf_counter() - self.started

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            self.model_seconds += time.perf_counter() - started
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    task = Task(simulation=Corridor, instructions="Stay near place 0.", policies={"walk": walk})
    with tempfile.TemporaryDirectory() as folder:
        make_model(task, PlaySettings.from_flat({"max_turns": TURNS}), Path(folder, "model"), 64, 2, 1024)
        settings: dict[str, Any] = {
            "warm_start": "walk",
            "warm_start_episodes": 64,
            "warm_start_epochs": 8,
            "warm_start_learning_rate": 5e-3,
        }
        text_env.train(
            task,
            model_name_or_path=f"{folder}/model",
            output_dir=f"{folder}/run",
            use_peft=False,
            max_turns=TURNS,
            max_steps=parser.parse_args().steps,
            batch_size=32,
            eval_episodes=0,
            callbacks=[watch := Stopwatch()],
            **settings,
        )
    own, model = (
        1e6 * seconds / watch.turns for seconds in (watch.seconds - watch.model_seconds, watch.model_seconds)
    )
    print(f"{watch.turns:,} turns. Each took {own:.0f} µs in text-env, and {model:.0f} µs in the model.")


if __name__ == "__main__":
    main()
