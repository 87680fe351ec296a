"""Decides how many problems a step plays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...records.episode import Episode

_MAX_EPISODES = 2**16


class BatchSize:
    """With `turns`, a step plays as many episodes as would have taken that many turns in the last step."""

    def __init__(self, episodes: int, turns: int | None) -> None:
        self._episodes, self._turns = episodes, turns
        self._turns_per_episode: float | None = None

    def problems(self, group_size: int) -> int:
        if not (self._turns and self._turns_per_episode):
            return self._episodes // group_size
        return math.ceil(min(self._turns / self._turns_per_episode, _MAX_EPISODES) / group_size)

    def record(self, episodes: Sequence[Episode]) -> None:
        self._turns_per_episode = sum(len(episode.turns) for episode in episodes) / len(episodes)

    def state(self) -> dict[str, Any]:
        return {"turns_per_episode": self._turns_per_episode}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._turns_per_episode = state["turns_per_episode"]
