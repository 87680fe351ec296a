"""Trains on Gymnasium's Taxi and CartPole with default settings, beside Stable-Baselines3's PPO.

Both sides report the number of steps until their last 100 training episodes reach the target on average.
The baseline stops there. text-env trains for its default length, which may end before that.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium

import text_env

_WINDOW, _MAX_BASELINE_STEPS = 100, 1_000_000


@dataclass(frozen=True)
class Case:
    environment: str
    target: float


CASES = {"taxi": Case("Taxi-v4", 7.0), "cartpole": Case("CartPole-v1", 195.0)}


def steps_to_target(episodes: Iterable[tuple[float, int]], target: float) -> int | None:
    """Take each episode's return and length, in order."""
    scores, steps = [], 0
    for score, length in episodes:
        scores.append(score)
        steps += length
        if len(scores) >= _WINDOW and fmean(scores[-_WINDOW:]) >= target:
            return steps
    return None


def ours(case: Case, seed: int, folder: Path, flags: list[str]) -> str:
    source = f"task = gymnasium_task({case.environment!r}, max_episode_steps=200)"
    (folder / "task.py").write_text(f"from text_env_tools import gymnasium_task\n\n{source}\n")
    command, started = [sys.executable, "-m", "text_env"], time.perf_counter()
    for words in (
        ["scratch", "--output_dir", "model"],
        ["train", "--model_name_or_path", "model", "--output_dir", "run", *flags],
    ):
        arguments = [*command, *words, "--task", "task.py", "--seed", str(seed)]
        subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds, run = time.perf_counter() - started, text_env.Run.open(folder / "run")
    entries = [entry for name in run.names if name.startswith("step-") for entry in run.entries(name)]
    needed = steps_to_target(((entry.score or 0.0, entry.turns) for entry in entries), case.target)
    return (
        f"score {run.summary['after']['mean']:.2f} after {sum(e.turns for e in entries):,} steps and "
        f"{seconds:.0f} s; target at {needed} steps; "
        f"replay_gap {max(line['replay_gap'] for line in run.metrics):.1e}"
    )


def baseline(case: Case, seed: int) -> str:
    """Use the masked variant if the environment has a mask. Both have their default settings."""
    import torch
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.wrappers import ActionMasker
    from stable_baselines3 import PPO
    from stable_baselines3.common.monitor import Monitor

    torch.set_num_threads(1)
    env: Any = gymnasium.make(case.environment, max_episode_steps=200)
    if has_mask := "action_mask" in env.reset(seed=0)[1]:
        world = env.unwrapped
        env = ActionMasker(env, lambda _: world.action_mask(world.s).astype(bool))
    env, started, needed = Monitor(env), time.perf_counter(), None
    model = (MaskablePPO if has_mask else PPO)("MlpPolicy", env, seed=seed, device="cpu")
    while needed is None and model.num_timesteps < _MAX_BASELINE_STEPS:
        model.learn(model.n_steps, reset_num_timesteps=False)
        needed = steps_to_target(zip(env.episode_returns, env.episode_lengths, strict=True), case.target)
    return f"target at {needed} steps, in {time.perf_counter() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to text-env train.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=["text-env", "baseline"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the runs in this folder.")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name, seed in ((name, seed) for name in arguments.cases for seed in arguments.seeds):
            if arguments.only != "baseline":
                (folder := Path(arguments.keep or temporary, f"{name}-{seed}")).mkdir(parents=True)
                print(f"{name}, seed {seed}, text-env: {ours(CASES[name], seed, folder, flags)}", flush=True)
            if arguments.only != "text-env":
                print(f"{name}, seed {seed}, Stable-Baselines3: {baseline(CASES[name], seed)}", flush=True)


if __name__ == "__main__":
    main()
