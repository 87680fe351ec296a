"""The hospital's ladder on the test seeds, and how fast the simulation alone plays the expert."""

import argparse
import time

from text_env import Call, Outcome
from text_env.config.seeds import HELD_OUT_KEY
from text_env.config.settings import PlaySettings
from text_env.evaluation.statistics import Tally
from text_env.formatting import format_estimate
from text_env.records.episode import Problem
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.runner import Runner
from text_env.tasks.defaults import resolve
from text_env.tasks.task import Task, held_out_problems

EPISODES = 100


def play_directly(task: Task, seed: int) -> float:
    """The expert's calls as method calls, with no dialect, validation or record."""
    hospital, score = task.new_simulation(Problem("test", seed)), 0.0
    script = task.policies["expert"](hospital.start(seed))
    move = next(script)
    while True:
        calls: list[Call] = move if isinstance(move, list) else [move]
        results = [getattr(hospital, call.name)(**call.arguments or {}) for call in calls]  # type: ignore[arg-type]
        if isinstance(last := results[-1], Outcome):
            score += sum(last.reward.values())  # type: ignore[union-attr]
            if last.done:
                return score
            results[-1] = last.new_context
        move = script.send(results if isinstance(move, list) else results[0])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for size in ("small", "full"):
        given = {"task": "hospital", "task_args": {"size": size}, "eval_episodes": EPISODES}
        task, settings = resolve(PlaySettings, given)
        tallies: dict[str, Tally] = {}
        for name in task.policies:
            started = time.perf_counter()
            runner = Runner.from_settings(task, settings, ScriptedPlayer.of_task(task, name))
            problems = held_out_problems(task, "test", EPISODES, settings.seed)
            tally = tallies[name] = Tally.of(runner.play(task, problems, HELD_OUT_KEY))
            rate = EPISODES / (time.perf_counter() - started)
            loss = f", {format_estimate(tally.difference(tallies['expert']), '+')}" if "_no_" in name else ""
            score = format_estimate(tally.summary())
            print(f"{size:6}{name:20}{score}{loss}; {rate:.0f} a second through the loop")
    started = time.perf_counter()
    mean = sum(play_directly(task, seed) for seed in range(EPISODES)) / EPISODES
    rate = EPISODES / (time.perf_counter() - started)
    print(f"The simulation alone: {rate:.0f} full expert episodes a second, with a mean of {mean:.3f}")


if __name__ == "__main__":
    main()
