"""Several tasks in one run."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from ..errors import TextEnvError, unknown
from ..records.episode import Episode, Problem, Split
from .loading import load_task
from .needs import DERIVED_LIMITS, shared_defaults
from .problems.generated import GeneratedQuestions
from .problems.listed import ListedQuestions
from .simulation import Simulation, finite
from .task import Task


class TaskMix(Task):
    """Trains on several tasks at once. Each keeps its prompt, tools, rewards and splits.

    Args:
        tasks: The tasks by name. Each is a `Task`, a registered task's name or a .py file.
        weights: Each task's share of the training problems, by name. The default is 1, and a task with 0 is
            only evaluated. Evaluation gives every task the same share.
        defaults: Settings for the mix. It also gets whatever one of its tasks needs in order to be played,
            such as the largest limits, and every other default that they all share.
    """

    def __init__(
        self,
        tasks: Mapping[str, Task | str],
        *,
        weights: Mapping[str, float] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if not (
            isinstance(tasks, Mapping) and tasks and all(isinstance(name, str) and name for name in tasks)
        ):
            raise TextEnvError('A TaskMix takes its tasks by name, as in {"sums": sums, "search": search}.')
        self.tasks = {name: _loaded(name, task) for name, task in tasks.items()}
        self.weights = _checked_weights(weights or {}, list(tasks))
        members = list(self.tasks.values())
        _withhold_across(members)
        agreed, conflicts = shared_defaults(self.tasks)
        super().__init__(
            simulation=Simulation,
            defaults=agreed | dict(defaults or {}),
            levels=list(dict.fromkeys(level for task in members for level in task.levels)),
            statistics=self._statistics if any(task.statistics for task in members) else None,
            needs_judge=next((task.needs_judge for task in members if task.needs_judge), False),
        )
        self.simulation, self.conflicts = None, conflicts
        self.least_limits = {
            key: max(task.defaults.get(key, 0) for task in members) for key in DERIVED_LIMITS
        }
        shared = [name for name in members[0].policies if all(name in task.policies for task in members)]
        self.policies = {name: members[0].policies[name] for name in shared}  # Each task plays its own.

    def __copy__(self) -> Self:
        """A command adapts its copy of a task to a run, so the copy needs its own members."""
        mix = object.__new__(type(self))
        vars(mix).update(vars(self), tasks={name: copy(task) for name, task in self.tasks.items()})
        return mix

    @property
    def members(self) -> Mapping[str | None, Task]:
        return dict(self.tasks.items())

    def for_problem(self, problem: Problem) -> Task:
        if problem.task is None or problem.task not in self.tasks:
            raise unknown("task in the mix", str(problem.task), self.tasks)
        return self.tasks[problem.task]

    def for_worker(self) -> Task:
        mix = super().for_worker()
        vars(mix)["tasks"] = {name: task.for_worker() for name, task in self.tasks.items()}
        return mix

    @property
    def wording(self) -> dict[str, Any]:
        return super().wording | {"tasks": {name: task.wording for name, task in self.tasks.items()}}

    def keep_wording(self, stored: Mapping[str, Any] | None) -> None:
        super().keep_wording(stored)
        for task in self.tasks.values():
            task.keep_wording(stored)

    @property
    def tool_names(self) -> list[str]:
        return list(dict.fromkeys(name for task in self.tasks.values() for name in task.tool_names))

    def problems(self, split: Split, seed: int = 0, level: str | None = None) -> Iterator[Problem]:
        """Interleave the tasks, so that every batch has nearly the exact shares."""
        weights = self.weights if split == "train" else dict.fromkeys(self.tasks, 1.0)
        names = [name for name, task in self.tasks.items() if weights[name] and level in (None, *task.levels)]
        if not names:
            raise TextEnvError(f"Every task that has the level {level} has a weight of 0.")
        streams = {name: self.tasks[name].problems(split, seed, level) for name in names}
        drawn, firsts = dict.fromkeys(names, 0), {}
        for name, stream in streams.items():
            try:
                firsts[name] = next(stream)
            except TextEnvError as error:
                raise TextEnvError(f"In the task {name}: {error}") from error
        while True:
            name = min(names, key=lambda name: (drawn[name] + 0.5) / weights[name])
            drawn[name] += 1
            yield replace(firsts.pop(name) if name in firsts else next(streams[name]), task=name)

    def longest_problems(self, number: int) -> list[Problem]:
        return [
            replace(p, task=name) for name, task in self.tasks.items() for p in task.longest_problems(number)
        ]

    def _statistics(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, task in self.tasks.items():
            played = [episode for episode in episodes if episode.problem and episode.problem.task == name]
            if task.statistics and played:
                values |= {f"{name}: {key}": value for key, value in task.statistics(played).items()}
        return values


def _loaded(name: str, reference: Any) -> Task:
    if not isinstance(reference, Task | str):
        raise TextEnvError(
            f"The task {name} must be a Task, a task's name or a .py file, but is {reference!r:.80}."
        )
    task = load_task(reference, {})
    if isinstance(task, TaskMix) or task.writer:
        raise TextEnvError(f"The task {name} is a mix or has a `writer`, so it cannot be part of a mix.")
    return task


def _withhold_across(tasks: Sequence[Task]) -> None:
    """No task trains on a problem that another one's data holds out."""
    listed = [task.questions for task in tasks if isinstance(task.questions, ListedQuestions)]
    pairs = [pair for rows in listed for pair in zip(rows.identities, rows.splits, strict=True)]
    held_out = {identity for identity, split in pairs if split != "train"}
    for task in tasks:
        task.questions = task.questions and task.questions.without(held_out, ["train"])
        if isinstance(task.questions, GeneratedQuestions):
            trained = {identity for identity, _ in pairs} - held_out
            task.questions = task.questions.without(trained, ["validation", "test"])


def _checked_weights(weights: Any, names: Sequence[str]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TextEnvError(f"`weights` must map the tasks' names to numbers, but is {weights!r:.80}.")
    for name in weights.keys() - set(names):
        raise unknown("task in `weights`", str(name), names)
    checked = {name: finite(weights.get(name, 1), f"The weight of {name}") for name in names}
    if min(checked.values()) < 0 or not any(checked.values()):
        raise TextEnvError("No weight may be negative, and at least one must be above 0.")
    return checked
