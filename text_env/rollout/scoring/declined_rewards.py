"""Scores a completion that made a reward function return None.

None means that a function does not apply to a row. But functions also return it for an answer that they
cannot read. That episode would leave the mean, or get 0 where every other gets less. To tell the two apart,
we exchange the completion with those of episodes that the function did score, and call it again.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace

from ...errors import TextEnvError
from ...records.episode import Episode, Reward
from ...tasks.task import Task

_ALL_DECLINED = "Every reward function returned None"
_PARTNERS = 4


def rewards_for_declined(
    task: Task,
    episodes: Sequence[Episode],
    earlier: Sequence[Episode],
    score: Callable[[list[Episode]], object],
) -> list[list[Reward]]:
    """Return the rewards that each episode is owed: the lowest that a function gave, and at most 0.

    Args:
        task: The task of all the episodes.
        episodes: Episodes that the task's `reward_funcs` have been called on.
        earlier: More such episodes, which serve only for comparison.
        score: Calls the `reward_funcs` on a batch, and adds their rewards to it.
    """
    owed: list[list[Reward]] = [[] for _ in episodes]
    for name in (function.name for function in task.reward_funcs):
        scored = [episode for episode in (*episodes, *earlier) if name in episode.components]
        lowest = min([0.0, *(episode.components[name] for episode in scored)])
        for episode, rewards in zip(episodes, owed, strict=True):
            could_gain = episode.unscored.startswith(_ALL_DECLINED) if episode.unscored else lowest < 0
            is_suspect = could_gain and scored and name not in episode.components
            if is_suspect and _depends_on_completion(name, episode, _partners(episode, scored), score):
                rewards.append(Reward(name, lowest))
    return owed


def _partners(episode: Episode, scored: Sequence[Episode]) -> list[Episode]:
    """Return a few scored episodes with different completions. Those of the same problem come first."""
    by_text: dict[tuple[str, ...], Episode] = {}
    for other in sorted(scored, key=lambda other: other.problem != episode.problem):
        by_text.setdefault(tuple(turn.text for turn in other.turns), other)
    return list(by_text.values())[:_PARTNERS]


def _depends_on_completion(
    name: str, episode: Episode, partners: Sequence[Episode], score: Callable[[list[Episode]], object]
) -> bool:
    """Whether the function scores another completion for this row, or declines this one for another row."""

    def crossed(completion: Episode, row: Episode) -> Episode:
        unscored = replace(completion, rewards=[], metrics={}, notes={}, unscored=None)
        return replace(
            unscored, problem=row.problem, openings=row.openings, histories=deepcopy(unscored.histories)
        )

    own, control = crossed(episode, episode), crossed(partners[0], partners[0])
    on_own_row = [crossed(partner, episode) for partner in partners]
    on_other_rows = [crossed(episode, partner) for partner in partners]
    try:
        score([own, control, *on_own_row, *on_other_rows])
    except TextEnvError:  # The function needs a batch of a certain shape, so its None stands.
        return False
    if name in own.components or name not in control.components:
        return False  # It does not repeat itself, as when a service that it asks is down.
    scores_this_row = any(name in each.components for each in on_own_row)
    return scores_this_row or any(name not in each.components for each in on_other_rows)
