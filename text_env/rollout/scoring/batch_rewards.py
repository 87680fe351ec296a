"""Scores a batch of finished episodes with their task's `reward_funcs`."""

import asyncio
import inspect
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from ...errors import TextEnvError, users_code
from ...records.episode import Episode, Reward
from ...tasks.data.table_row import original_cells
from ...tasks.rewards.reward_funcs import RewardFunc, TrainerState
from ...tasks.simulation import finite
from ...tasks.task import Task
from ..execution.workers.thread import ThreadWorker
from .completions import completion_ids, prompt_and_completion


def score_batch(task: Task, episodes: list[Episode], progress: TrainerState) -> list[Episode]:
    """Add the rewards to the episodes, and return them. Each task of a mix gets a batch of its own."""
    for member in task.members.values():
        batch = [
            e for e in episodes if e.problem and task.for_problem(e.problem) is member and e.unscored is None
        ]
        if batch and member.reward_funcs:
            _score(member, batch, progress)
    return episodes


def _score(task: Task, episodes: Sequence[Episode], progress: TrainerState) -> None:
    rows = [task.row(episode.problem) for episode in episodes if episode.problem]
    cells = [original_cells(row or {}) for row in rows]
    pairs = [
        prompt_and_completion(episode, None if task.simulation else row, task)
        for episode, row in zip(episodes, rows, strict=True)
    ]
    names = dict.fromkeys(name for row in cells for name in row if name != "prompt")
    columns = {name: [row.get(name) for row in cells] for name in [*task.column_names, *names]}
    columns["prompts"], columns["completions"] = ([pair[index] for pair in pairs] for index in (0, 1))
    columns["completion_ids"] = list(map(completion_ids, episodes))
    helpers = {
        "trainer_state": progress,
        "log_extra": partial(_log_extra, episodes),
        "log_metric": partial(_log_metric, episodes),
    }
    for function in task.reward_funcs:
        function.check_signature(columns)

    results = []
    for function in task.reward_funcs:
        with users_code(f"The reward function {function.name}"):
            results.append(function(deepcopy(columns) | helpers))  # A function may change what it is given.
    if any(map(inspect.isawaitable, results)):
        # They run on the event loop of async tools, so that both can share a client.
        results = ThreadWorker(threaded=False).run(partial(_awaited, task.reward_funcs, results), None)

    for function, returned in zip(task.reward_funcs, results, strict=True):
        with users_code(f"The reward function {function.name}"):  # A generator runs only now.
            values = function.checked(returned, len(episodes))
        for episode, value in zip(episodes, values, strict=True):
            if value is not None:
                episode.rewards.append(Reward(function.name, function.weight * value))
                episode.metrics |= {function.name: value} if function.weight != 1 else {}
    for episode in episodes:
        if not episode.rewards:
            episode.unscored = "Every reward function returned None for it."
        episode.share_score()


async def _awaited(functions: Sequence[RewardFunc], results: Sequence[Any]) -> list[Any]:
    async def one(function: RewardFunc, result: Any) -> Any:
        with users_code(f"The reward function {function.name}"):
            return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(one, functions, results))


def _log_extra(episodes: Sequence[Episode], column: str, values: Sequence[Any]) -> None:
    if len(values) != len(episodes):
        raise TextEnvError(f"log_extra got {len(values)} values of {column} for {len(episodes)} completions.")
    for episode, value in zip(episodes, values, strict=True):
        episode.notes[str(column)] = str(value)


def _log_metric(episodes: Sequence[Episode], name: str, value: float) -> None:
    for episode in episodes:
        episode.metrics[str(name)] = finite(value, f"The metric '{name}'")
