"""How rollouts cope with slow tools: python -m benchmarks.slow_tools"""

import asyncio
import random
import time
from collections.abc import Generator
from typing import Any

from text_env import Call, Episode, Problem, Simulation, Task, Turn, tool
from text_env.config.settings import PlaySettings
from text_env.rollout.players.player import Player
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.runner import Runner
from text_env.rollout.setup import load_model_player

TURNS = 8


def timed(task: Task, player: Player, count: int, **settings: Any) -> tuple[float, list[Episode]]:
    runner = Runner.from_settings(task, PlaySettings.from_flat(settings), player)
    started = time.perf_counter()
    episodes = list(runner.play(task, [Problem("train", seed) for seed in range(count)], 0))
    assert not any(call.error for episode in episodes for call in episode.calls)
    return time.perf_counter() - started, episodes


def keep_calling(_problem: str) -> Generator[Call, str, None]:
    while True:
        yield Call("wait")


def equal_delays() -> None:
    def blocking() -> None:
        time.sleep(0.5)

    async def awaiting() -> None:
        await asyncio.sleep(0.5)

    rows = [{"question": f"Wait {number}.", "answer": 1} for number in range(100)]
    for function in blocking, awaiting:
        task = Task(tools={"wait": function}, data=rows, policies={"it": keep_calling})
        seconds, _ = timed(task, ScriptedPlayer.of_task(task, "it"), 64, max_turns=3)
        print(f"64 scripted episodes, with a {function.__name__} tool of 0.5 s: {seconds / 3:.2f} s a turn")


class Staggered(Simulation):
    """Takes 1 s to start, and 1 s at the turn that its seed decides."""

    def start(self, seed: int) -> str:
        time.sleep(1)
        self.turns_until_delay = seed
        return "Wait."

    @tool
    def wait(self) -> None:
        time.sleep(self.turns_until_delay == 0)
        self.turns_until_delay -= 1


def staggered_delays() -> None:
    task = Task(simulation=Staggered, policies={"it": keep_calling})
    seconds, _ = timed(task, ScriptedPlayer.of_task(task, "it"), 16, max_turns=16, overlap_tools=True)
    print(f"16 scripted episodes that wait 1 s to start and 1 s at a different turn each: {seconds:.2f} s")


def pareto_delays(seed: int) -> list[float]:
    """Return one delay per turn. The median is 0.19 s, one in 16 is over 1 s, and none is over 10 s."""
    draw = random.Random(seed)
    return [min(0.1 * draw.paretovariate(1.1), 10) for _ in range(TURNS)]


class HeavyTailed(Simulation):
    """Responds to every turn, so that the model need not know how to call a tool."""

    def start(self, seed: int) -> str:
        self.delays = pareto_delays(seed)
        return f"Once upon a time there were {seed + 2} kings."

    def after_turn(self, turn: Turn) -> str:
        time.sleep(self.delays.pop())
        return " And then?"


def heavy_tailed_delays(count: int = 16) -> None:
    task, sampling = Task(simulation=HeavyTailed, prompt=""), {"max_new_tokens": 16, "max_turns": TURNS}
    settings = PlaySettings.from_flat(sampling | {"dialect": "request_call"})
    player, _ = load_model_player(settings.model.name_or_path, task, settings)
    delays = [pareto_delays(seed) for seed in range(count)]
    print(
        f"{count} episodes of {TURNS} turns on {settings.model.name_or_path}. The slowest episode waits "
        f"{max(map(sum, delays)):.1f} s; the slowest calls of all turns add up to "
        f"{sum(map(max, zip(*delays, strict=True))):.1f} s."
    )
    tokens = []
    for overlap in False, True:
        seconds, episodes = timed(task, player, count, overlap_tools=overlap, **sampling)
        tokens.append([episode.histories[0].token_ids for episode in episodes])
        print(f"  overlap_tools {overlap}: {seconds:.1f} s")
    print(f"  {sum(a == b for a, b in zip(*tokens, strict=True))} of {count} episodes have the same tokens.")


if __name__ == "__main__":
    equal_delays()
    staggered_delays()
    heavy_tailed_delays()
