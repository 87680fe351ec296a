"""The examples of an update, and how an epoch divides them into minibatches."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from ...algorithms.algorithm import Targets
from ...models.policy import Context


@dataclass(frozen=True)
class Example:
    """One context, with the targets for its actions."""

    context: Context
    targets: Targets
    episode_actions: int = 0
    """The number of actions in all the contexts of its episode."""
    turn_ends: Sequence[int] = ()
    """For each of its turns, the number of its actions up to the end of that turn."""
    teacher_states: Tensor | None = None
    """The teacher's hidden state before each action."""


def examples_of(
    contexts: Sequence[Context],
    targets: Targets,
    turn_ends: Sequence[int] = (),
    teacher_states: Tensor | None = None,
) -> list[Example]:
    """Split targets that cover the actions of several contexts into one example per context."""
    sizes, ends = [len(context.actions) for context in contexts], set(turn_ends)
    parts = map(Targets, *(column.split(sizes) for column in targets))
    starts, total = accumulate(sizes, initial=0), sum(sizes)
    return [
        Example(
            context,
            part,
            total,
            [n for n in range(1, size + 1) if start + n in ends or n == size],
            _sliced(teacher_states, slice(start, start + size)),
        )
        for context, part, size, start in zip(contexts, parts, sizes, starts, strict=False)
    ]


def by_episodes(
    episodes: Sequence[Sequence[Example]], size: int, shuffler: random.Random
) -> Iterator[list[Example]]:
    order = shuffler.sample(episodes, len(episodes))
    for start in range(0, len(order), size):
        yield [example for episode in order[start : start + size] for example in episode]


def by_turns(
    episodes: Sequence[Sequence[Example]], size: int, shuffler: random.Random
) -> Iterator[list[Example]]:
    """Yield minibatches of about equally many turns, near `size`. Contexts are shuffled, and not episodes."""
    parts = [part for episode in episodes for example in episode for part in _parts(example, size)]
    shuffler.shuffle(parts)
    total = sum(len(part.turn_ends) for part in parts)
    minibatches: list[list[Example]] = [[] for _ in range(max(round(total / size), 1))]
    done = 0
    for part in parts:
        minibatches[(2 * done + len(part.turn_ends)) * len(minibatches) // (2 * total)].append(part)
        done += len(part.turn_ends)
    return filter(None, minibatches)


def _parts(example: Example, size: int) -> Iterator[Example]:
    """Cut a context with more than `size` turns. Each part trains some turns, after the ones before them."""
    if len(example.turn_ends) <= size:
        yield example
        return
    context, start = example.context, 0
    for first in range(0, len(example.turn_ends), size):
        ends = example.turn_ends[first : first + size]
        span = slice(start, ends[-1])
        yield Example(
            replace(context, actions=context.actions[span], allowed=context.allowed[span]),
            Targets(*(column[span] for column in example.targets)),
            example.episode_actions,
            [end - start for end in ends],
            _sliced(example.teacher_states, span),
        )
        start = ends[-1]


def _sliced(states: Tensor | None, span: slice) -> Tensor | None:
    return None if states is None else states[span]
