"""A run that uses every kind of state, and the comparison of two runs. It is also a task file."""

import random

from tests import tiny
from text_env import Run, Task

SETTINGS = {
    "max_steps": 8,
    "batch_size": 12,
    "mini_batch_size": 5,
    "ppo_epochs": 2,
    "kl_coef": 0.1,
    "kl_target": 0.01,
    "kl_horizon": 50,
    "lr_scheduler_type": "linear",
    "curriculum": ["easy:-1", "hard"],
    "curriculum_window": 30,
    "curriculum_min_episodes": 40,
    "eval_steps": 3,
    "validation_episodes": 6,
    "eval_episodes": 6,
    "tool_timeout": None,
    "num_threads": 1,
}
_UNBROKEN = {}


class Graded(tiny.Guess):
    def start(self, seed, level):
        self.luck = random.Random(seed).random() + (level == "hard")
        return super().start(seed)

    def finish(self, episode):
        return super().finish(episode) + self.luck + len(episode.calls) / 2


def peeking(question):
    yield "<request><peek><call>"
    yield "red<submit>"


task = Task(
    simulation=Graded,
    prompt="",
    levels=["easy", "hard"],
    policies={"peeking": peeking},
    defaults=tiny.task.defaults | SETTINGS,
)


def contents(path):
    """All that a run has produced, but for its timings."""
    run = Run.open(path)
    files = [*run.final.glob("*.safetensors"), *run.path.glob("episodes/*")]
    metrics = [
        {key: value for key, value in line.items() if not key.startswith("time/")} for line in run.metrics
    ]
    summary = {key: value for key, value in run.summary.items() if key not in ("seconds", "warm_start")}
    return {"metrics": metrics, "summary": summary} | {file.name: file.read_bytes() for file in files}


def unbroken(key, train):
    """Return the contents of the run that `train` makes. The tests with the same `key` share one run."""
    if (key := repr(key)) not in _UNBROKEN:
        _UNBROKEN[key] = contents(train().path)
    return _UNBROKEN[key]
