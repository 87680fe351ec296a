"""text-env's side of `speed`."""

import json
import random
import sys
import time
from statistics import fmean
from typing import Any

import torch

from text_env import Problem, Task
from text_env.config.settings import TrainSettings
from text_env.models.kernels import onednn
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer
from text_env_tools import SimpleCalculatorTool
from text_env_tools.calculator.task import right_number


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the signs + - * /.
    """
    return str(SimpleCalculatorTool()(expression))


def arbitrary() -> float:
    """A reward that varies within every group, even of equal episodes, so that no side can skip an update."""
    return random.random()


def run(settings: dict[str, Any], prompt: str, questions: list[str], update: bool) -> list[dict[str, float]]:
    rows = [{"question": text, "answer": calculate(text[len("What is ") : -1])} for text in questions]
    task = Task(tools=[SimpleCalculatorTool()], data=rows, reward=right_number, prompt=prompt)
    if settings.get("algorithm") == "grpo":
        task = Task(tools=[calculate], data=rows, reward=lambda _episode, _row: arbitrary(), prompt=prompt)
    trainer, _ = build_trainer(*resolve(TrainSettings, settings | {"task": task}))
    _ = trainer.kl_penalty.reference  # copied before the clock starts, as the peer's is
    size, group = len(rows) // settings["max_steps"], settings.get("num_generations", 1)
    operations, product, steps = [0], onednn.product, []

    def counted(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        operations[0] += 2 * x.numel() * weight.shape[0]
        return product(x, weight, bias)

    onednn.product = counted  # all but the smallest layers go through it, forwards and backwards
    for first in range(0, len(rows), size):
        problems = [Problem("train", row) for row in range(first, first + size) for _ in range(group)]
        operations[0], started = 0, time.perf_counter()
        episodes = list(trainer.play(problems, key=first))
        played, rollout_operations = time.perf_counter(), operations[0]
        if update:
            trainer.learn(episodes)
        steps.append(
            {
                "rollout": played - started,
                "update": time.perf_counter() - played,
                "tokens": fmean(sum(episode.histories[0].mask) for episode in episodes),
                "calls": fmean(len(episode.calls) for episode in episodes),
                "rollout_operations": rollout_operations,
                "update_operations": operations[0] - rollout_operations,
            }
        )
    return steps


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
