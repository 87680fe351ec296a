"""A seeded family of problems, with disjoint splits."""

import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import count, islice
from typing import Any, Literal, get_args

from ..episode import Episode, Problem, Split
from ..errors import TextEnvError, unknown
from ..seeds import keyed_seed
from . import questions
from .questions import GeneratedQuestions, ListedQuestions, Question, RewardFunction, Row
from .simulation import Simulation, tool_names
from .tool import Function, Tool, by_name, wrap

ScriptedPolicy = Callable[[str], Generator[Any, Any, str | None]]
"""Gets the problem's text, yields a call or a list of them, is sent the results, and returns its answer."""
Statistics = Callable[[Sequence[Episode]], Mapping[str, Any]]
DialectName = Literal["request_call", "chat", "line"]

# A simulation's splits are ranges of seeds. All fit 31 bits, which every library takes.
_SEEDS: dict[Split, range] = {
    "test": range(10**6),
    "validation": range(10**6, 2 * 10**6),
    "train": range(2 * 10**6, 2**31),
}


class Task:
    """Either `Task(simulation=...)`, or `Task(tools=..., data=...)` for questions with answers.

    Args:
        simulation: A `Simulation` subclass, or a function that makes an instance of one.
        tools: Callables that all episodes share: a list, or a dict by name.
        data: Rows with a `question` and an `answer`: a list, or a function from a seed to a row.
        reward: Scores an episode, given it and its row. By default 1 for `Result=` and the exact answer.
        instructions: The job, in words that suit every dialect. Each dialect adds how to call the tools.
        prompt: Stands before every problem, in place of all that; or a dict of such prompts by dialect.
        answer_keyword: Opens the line that gives the answer. The default reward's is `Result=`.
        policies: Scripted baselines by name, for `text-env eval --policy`.
        defaults: Settings that are known to work, under the flags' names.
        splits: For a simulation with a fixed set of problems: the seeds of `train`, `validation` and `test`.
        statistics: Figures for an evaluation that are no mean of scores. It gets the scored episodes, without
            their turns and tokens, and gives by name a number, a `(number, low, high)` or a text.
        needs_judge: Refuse to train or evaluate with no judge; a text says why. Rows then need no answer.
    """

    def __init__(
        self,
        *,
        simulation: Callable[..., Simulation] | None = None,
        tools: Mapping[str, Function] | Iterable[Function] = (),
        data: Sequence[Row] | Callable[[int], Row] | None = None,
        reward: RewardFunction | None = None,
        instructions: str | None = None,
        prompt: str | Mapping[str, str] | None = None,
        answer_keyword: str | None = None,
        policies: Mapping[str, ScriptedPolicy] | None = None,
        defaults: Mapping[str, Any] | None = None,
        splits: Mapping[str, Sequence[int]] | None = None,
        statistics: Statistics | None = None,
        needs_judge: bool | str = False,
    ) -> None:
        if (simulation is None) == (data is None):
            raise TextEnvError("A Task takes either `simulation` or `data`.")
        if simulation is not None and not callable(simulation):
            raise TextEnvError("`simulation` is the class, not an instance: each episode makes its own.")
        if simulation is not None and reward is not None:
            raise TextEnvError("A simulation is scored by its `finish` method, so it takes no `reward`.")
        prompts = prompt if isinstance(prompt, Mapping) else dict.fromkeys(get_args(DialectName), prompt)
        for name in prompts.keys() - set(get_args(DialectName)):
            raise unknown("dialect in `prompt`", name, get_args(DialectName))
        texts = [("instructions", instructions), ("answer_keyword", answer_keyword)]
        for name, text in [*texts, *(("prompt", text) for text in prompts.values())]:
            if not isinstance(text, str | None):
                raise TextEnvError(f"`{name}` must be text, but is {text!r:.80}.")
        self.simulation = simulation
        self.instructions = instructions
        self.prompt = prompt
        self.policies = dict(policies or {})
        self.defaults = dict(defaults or {})
        self.statistics = statistics
        self.needs_judge = needs_judge
        self._splits = None if splits is None else _checked_splits(splits, simulation)
        if needs_judge and reward is None:
            reward = lambda episode, row: {}  # noqa: E731
        if answer_keyword and data is not None and reward is None:
            raise TextEnvError("The default reward reads `Result=`, so an `answer_keyword` needs a `reward`.")
        self.answer_keyword = answer_keyword if data is None or reward else questions.ANSWER_PREFIX
        self._reward = reward or questions.exact_match
        self._questions = None if data is None else _questions(data, needs_answers=reward is None)
        self._shared_tools = {name: wrap(function, name) for name, function in by_name(tools).items()}
        self._own_tools: dict[type, dict[str, Tool]] = {}
        self._offered: dict[str, None] = {}

    def prompt_for(self, dialect: str) -> str | None:
        return self.prompt.get(dialect) if isinstance(self.prompt, Mapping) else self.prompt

    @property
    def answer_form(self) -> str | None:
        """An answer's line in outline, for instructions."""
        keyword = self.answer_keyword
        return f"{keyword}{'' if keyword.endswith('=') else ' '}answer" if keyword else None

    @property
    def answer_rule(self) -> str | None:
        return self.answer_form and f"End with a line of the form: {self.answer_form}"

    def problems(self, split: Split, seed: int = 0) -> Iterator[Problem]:
        """An endless stream, which repeats no problem before it has given them all.

        Only training problems depend on `seed`, so any two runs are evaluated on the same ones.
        """
        for epoch in count():
            order = keyed_seed(seed, epoch) if split == "train" else 0
            seeds = self._seeds(split, order)
            if (first := next(seeds, None)) is None:
                raise TextEnvError(f"The task has too few different problems to fill its {split} split.")
            yield Problem(split, first)
            yield from (Problem(split, problem_seed) for problem_seed in seeds)

    def longest_problems(self, number: int) -> list[Problem]:
        """Problems to try against a model's window: the longest where that is known, else the first."""
        if not isinstance(self._questions, ListedQuestions):
            return list(islice(self.problems("train"), number))
        rows = self._questions.rows
        problems = [Problem(split, seed) for split in _SEEDS for seed in self._seeds(split, 0)]
        return nlargest(number, problems, key=lambda problem: len(str(rows[problem.seed]["question"])))

    def new_simulation(self, problem: Problem) -> Simulation:
        if self._questions is not None:
            return Question(self._questions.row(problem.seed), self._reward)
        assert self.simulation is not None
        simulation = self.simulation()
        if not isinstance(simulation, Simulation):
            raise TextEnvError(f"{type(simulation).__name__} must be a subclass of text_env.Simulation.")
        return simulation

    @property
    def tool_names(self) -> list[str]:
        """Those that any problem has offered so far, and the shared ones."""
        return list(self._offered | self._shared_tools)

    def tools_for(self, simulation: Simulation) -> dict[str, Tool]:
        kind = type(simulation)
        if kind not in self._own_tools:  # building a validator takes longer than most episodes
            self._own_tools[kind] = {name: wrap(getattr(simulation, name), name) for name in tool_names(kind)}
        offered = (t for t in self._own_tools[kind].values() if simulation.has_tool(t.name))
        own = {t.name: replace(t, function=getattr(simulation, t.name)) for t in offered}
        if clashes := own.keys() & self._shared_tools.keys():
            raise TextEnvError(f"Both `tools` and the simulation have a tool named '{min(clashes)}'.")
        self._offered |= dict.fromkeys(own)
        return own | self._shared_tools

    def _seeds(self, split: Split, order: int) -> Iterator[int]:
        if self._questions is not None:
            return self._questions.seeds(split, order)
        if self._splits is not None:
            listed = self._splits.get(split, ())
            return iter(random.Random(order).sample(listed, len(listed)))
        seeds = _SEEDS[split]
        return iter(seeds[order % len(seeds) :])


def _checked_splits(splits: Mapping[str, Sequence[int]], simulation: Any) -> dict[str, list[int]]:
    if simulation is None:
        raise TextEnvError("`splits` lists a simulation's seeds. Questions are split by their text.")
    owners: dict[int, str] = {}
    for name, seeds in splits.items():
        if name not in _SEEDS:
            raise unknown("split", name, _SEEDS)
        for seed in seeds:
            if owners.setdefault(seed, name) != name:
                raise TextEnvError(f"Seed {seed} is in both the {owners[seed]} and the {name} split.")
    return {name: list(map(int, seeds)) for name, seeds in splits.items()}


def _questions(data: Any, needs_answers: bool) -> ListedQuestions | GeneratedQuestions:
    columns = ["question", "answer"] if needs_answers else ["question"]
    if callable(data):
        return GeneratedQuestions(data, columns)
    if isinstance(data, str) or not isinstance(data, Sequence):
        raise TextEnvError(f"`data` must be a list of rows, or a function from a seed to a row: {data!r:.80}")
    return ListedQuestions(data, columns)
