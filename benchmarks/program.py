"""Times a rollout through the OpenAI-compatible server against the same episodes played directly.

Both sides decode greedily, and the benchmark fails unless their tokens are equal. The program creates a new
`openai` client for each episode, as most do.
"""

import argparse
import json
import sys
import time
from statistics import median
from typing import Any

from openai import OpenAI

from text_env import Episode, Problem, Task
from text_env.config.settings import PlaySettings
from text_env.dialects.templates.native import schema_of
from text_env.rollout.runner import Runner
from text_env.rollout.setup import load_model_player

_TURNS = 3


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


ROWS = [{"question": f"What is {n + 17} times {3 * n + 41}?"} for n in range(16)]
DIRECT = Task(tools=[multiply], data=ROWS, reward=lambda episode, row: 0)


def program(row: dict[str, str], llm: Any) -> float:
    messages: list[Any] = [{"role": "user", "content": row["question"]}]
    tools: Any = [schema_of(tool) for tool in DIRECT.shared_tools.values()]
    with OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        for _ in range(_TURNS):
            reply = client.chat.completions.create(model=llm.model, messages=messages, tools=tools)
            messages.append(message := reply.choices[0].message)
            calls: list[Any] = message.tool_calls or []
            if not calls:
                break
            for call in calls:
                result = multiply(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    settings = PlaySettings.from_flat({"dialect": "chat", "temperature": 0, "max_turns": _TURNS})
    player, _ = load_model_player(arguments.model, DIRECT, settings)
    problems = [Problem("train", index) for index in range(len(ROWS))]
    tasks = {"direct": DIRECT, "through the server": Task(rollout=program, data=ROWS)}
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    played: dict[str, list[Episode]] = {}
    for _ in range(arguments.repeats + 1):  # The first round warms up, and does not count.
        for name, task in tasks.items():
            started = time.perf_counter()
            runner = Runner.from_settings(task, settings, player)
            played[name] = list(runner.play(task, problems, 0))
            seconds[name].append(time.perf_counter() - started)
    first, second = ([[h.token_ids for h in e.histories] for e in episodes] for episodes in played.values())
    if first != second:
        sys.exit("The two sides played different episodes.")
    turns = sum(len(episode.turns) for episode in played["direct"])
    print(f"{len(problems)} episodes with {turns} turns, and the same tokens on both sides.")
    for name, times in seconds.items():
        print(f"{name}: {', '.join(f'{time:.2f}' for time in times[1:])} s")
    direct, served = (median(times[1:]) for times in seconds.values())
    print(f"The ratio of the medians is {served / direct:.2f}. The target is at most 1.25.")


if __name__ == "__main__":
    main()
