"""Trains a model with each method for the same CPU time, and scores it on the validation split."""

import argparse
import json
import random
import time
from pathlib import Path

from text_env.config.settings import TrainSettings
from text_env.config.yaml_file import read_yaml
from text_env.evaluation.held_out import HELD_OUT_KEY, held_out_problems
from text_env.tasks.defaults import resolve
from text_env.training.setup import build_trainer

from .methods import METHODS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", type=Path)
parser.add_argument("model")
parser.add_argument("--seconds", type=float, default=60)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--methods", nargs="+", default=list(METHODS))
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--settings", type=json.loads, default={})
flags = parser.parse_args()
recipe = {key: value for key, value in read_yaml(flags.config).items() if not key.startswith("warm_start")}

for seed in flags.seeds:
    for name in flags.methods:
        algorithm = {"algorithm": "ppo"} if name == "ppo" else {"algorithm": "grpo", "num_generations": 8}
        given = {"model_name_or_path": flags.model, "seed": seed, "num_threads": 1} | flags.settings
        constant = {"lr_scheduler_type": "constant", "max_steps": 10**6}
        without_groups = {key: value for key, value in recipe.items() if key != "num_generations"}
        trainer, _ = build_trainer(*resolve(TrainSettings, without_groups, algorithm, constant, given))
        steps, started, taken = METHODS[name](trainer, random.Random(seed)), time.process_time(), 0
        # A step is taken if at least half of an average one still fits.
        while (used := time.process_time() - started) * (1 + 0.5 / max(taken, 1)) < flags.seconds:
            next(steps)
            taken, trainer.rollouts.engine_has_weights = taken + 1, False
        problems = held_out_problems(trainer.task, "validation", flags.episodes, 0)
        scores = [episode.score for episode in trainer.play(problems, HELD_OUT_KEY)]
        print(
            json.dumps({"method": name, "seed": seed, "steps": taken, "seconds": used, "scores": scores}),
            flush=True,
        )
