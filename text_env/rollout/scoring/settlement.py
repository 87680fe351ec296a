"""The last stage of scoring, which compares episodes to make sure that none gains by a failure."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from ...records.episode import Episode
from ...tasks.rewards.reward_funcs import TrainerState
from ...tasks.task import Task
from .batch_rewards import score_batch
from .declined_rewards import rewards_for_declined
from .failure_charge import FailureCharge, PolicyPlayer

_WINDOW, _MOST_WAITING = 32, 1024  # These are no settings, so that no batch size changes a score.


def settled(
    task: Task,
    episodes: Iterable[Episode],
    max_turns: int,
    progress: TrainerState | None = None,
    play_policies: PolicyPlayer | None = None,
    on_main: Callable[[Callable[[], Any]], Any] = lambda work: work(),
) -> Iterator[Episode]:
    """Yield the episodes with their final scores. The task's code runs only through `on_main`.

    A training step, which has a `progress`, is settled as a whole, because its episodes compete. An
    evaluation may be long, so it is settled a few episodes at a time, by all that it has seen so far.
    Its episodes wait while none has been finished, because their charge is not known until then.
    """
    play = play_policies and (lambda member, problems: on_main(partial(play_policies, member, problems)))
    charges = {member: FailureCharge(member, max_turns, play) for member in task.members.values()}
    score = partial(score_batch, task, progress=progress or TrainerState())
    remaining, earlier = iter(episodes), dict[Task, list[Episode]]()
    waiting: list[Episode] = []

    def of(member: Task, some: list[Episode]) -> list[Episode]:
        return [e for e in some if e.problem and task.for_problem(e.problem) is member]

    def release() -> Iterator[Episode]:
        for member, charge in charges.items():
            charge.apply(of(member, waiting))
        yield from waiting
        waiting.clear()

    while window := list(islice(remaining, None if progress else _WINDOW)):
        for member, charge in charges.items():
            batch = of(member, window)
            if batch and member.reward_funcs:
                owed = on_main(partial(rewards_for_declined, member, batch, earlier.get(member, []), score))
                for episode, rewards in zip(batch, owed, strict=True):
                    if rewards:
                        episode.rewards, episode.unscored = episode.rewards + rewards, None
                        episode.share_score()
                earlier[member] = batch
            charge.observe(batch)
        waiting += window
        is_known = all(charge.is_informed or not of(member, waiting) for member, charge in charges.items())
        if is_known or len(waiting) >= _MOST_WAITING:
            yield from release()
    yield from release()
