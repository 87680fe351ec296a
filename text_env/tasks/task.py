"""The `Task` class: a family of seeded problems, with disjoint train, validation and test splits."""

import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from threading import Lock
from typing import Any, get_args

from ..config.groups import DialectName
from ..config.seeds import keyed_seed
from ..errors import TextEnvError, unknown
from ..records.episode import Episode, Problem, Split
from ..runs.migrations import RULES_VERSION, WORDING_VERSION, Rules, rules_of, wording_version
from .characters import checked_characters
from .data.identity import Identify
from .data.row_fields import check_questions, naming, offered_tools, shown_question
from .data.rows import COLUMNS, Row, RowReader, SimulationRowReader
from .data.table_row import original_cells
from .legal_calls import random_policy
from .problems.generated import SEED_RANGES, GeneratedQuestions, SeededProblems
from .problems.listed import ListedQuestions, SplitRecord
from .problems.splits import SPLIT_VERSION
from .programs import PROGRAM_DEFAULTS, Program, check_program
from .questions import Question, RewardFunction, questions_from
from .rewards.answers import BUILTIN_REWARDS, BuiltinReward
from .rewards.numerals import BOX
from .rewards.reward_funcs import reward_funcs_from
from .simulated_user import USER, SimulatedUser
from .simulation import Simulation, Unscored, finite, tool_names
from .tools.tool import Function, Tool, by_name, wrap

ScriptedPolicy = Callable[..., Generator[Any, Any, str | None]]
"""A generator function that takes the problem's text.

It yields a call or a list of calls, is sent their results, and finally returns its answer. A keyword-only
parameter `legal_calls` gets a function that returns the current list, and `seed` gets the problem's seed.
"""
Statistics = Callable[[Sequence[Episode]], Mapping[str, Any]]
Writer = Callable[[Sequence[Problem]], Sequence[str | None]]

_SIGNS_OF_DIALECTS = {"<request>": "request_call", "<submit>": "request_call", "TOOL_CALL:": "line"}
_TURN_GAMMA = 0.99  # A simulation that lists its calls has credit by turn.
_WRAPPING_TOOLS = Lock()
_READS_DATA = ContextVar("reads_data", default=True)


class EmptySplit(TextEnvError):
    """A task has no problem for one of its splits."""


class Task:
    """A family of problems, with its tools and rewards.

    Use `Task(simulation=...)` for an environment with state, or `Task(tools=..., data=...)` for questions
    with answers. `Task(simulation=..., data=...)` starts a simulation for each row, with `start(seed, row)`.
    `Task(rollout=..., data=...)` trains the model behind an agent program of your own.

    Args:
        simulation: A `Simulation` subclass, or a function that makes an instance of one.
        rollout: A sync or async function of a row and an `llm`, which has a `base_url`, an `api_key` and a
            `model` for an OpenAI client. It plays one episode, and returns the reward.
        cutoff_reward: The reward of a `rollout` program that returns none, because the episode has reached a
            limit of turns, tokens or time. It is a number, or `Unscored`. It is lowered if other episodes
            score less and below 0.
        tools: Callables that all episodes share: a list, or a dict by name.
        data: Rows with a `question`, `prompt` or `messages`, and an `answer`. Pass a CSV, TSV, JSON,
            JSON Lines or Parquet file, a folder or glob of shards, a `datasets.Dataset`, a pandas DataFrame,
            a list, or a function from a seed to a row.
        columns: The names that the data uses for those columns, as in `{"question": "problem"}`.
        reward: `exact` (the default), `numeric`, `aliases`, `math`, or a function of an episode and its row.
            With `none`, as for distillation, rows need no answer.
        reward_funcs: Reward functions as TRL's GRPOTrainer takes them. Each is called with a batch of
            `prompts` and `completions` and the data's other columns, and returns a number or None for each.
        reward_weights: The weight of each of those functions. By default, each has a weight of 1.
        instructions: What the model should do, in words that suit every dialect. Each dialect adds an
            explanation of how to call the tools.
        prompt: The text before every problem, which replaces the instructions and that explanation. It can
            also be a dict of such prompts by dialect.
        answer_keyword: The word that starts the answer line. With a built-in reward, the default is
            `Result=`, except that `math` asks for a LaTeX box.
        policies: Scripted baselines by name, for `text-env eval --policy`.
        defaults: Settings that are known to work for this task. The keys are the names of the flags.
        levels: The names of the difficulty levels, for a curriculum. A simulation's `start` or a data
            function then also receives `level=`. Rows from a file or a list need a `level` column.
        splits: For a simulation with a fixed set of problems: the seeds of `train`, `validation` and `test`.
        identity: A function whose result is equal for two problems that must share a split. It takes a row,
            or a seed and any `level=` if the task has no data. By default, a row is identified by its main
            text or else by all its cells except ids, and a seed by itself.
        statistics: A function that computes evaluation metrics other than mean scores. It receives the
            scored episodes without their turns and tokens. It returns a dict that maps each name to a number,
            a `(number, low, high)` tuple or a string.
        needs_judge: Whether to refuse to train or evaluate without a judge. Pass a string to give the reason.
            Rows then need no answer.
        writer: A function that writes the texts of up to 20 training problems, with None for any that it
            cannot write. It may be slow, because it runs in the background. `start` receives each text as
            `text=`.
        bank_size: How many written problems to keep ready.
        characters: Who plays each character that the simulation may `ask`: `policy`, `start`, `random`, a
            model, a run, an `Endpoint`, or a function of the messages.
        eval_characters: Other players for held-out problems. There, `policy` is by default played by `start`.
        user: A `SimulatedUser`, who talks to the model.
    """

    def __init__(
        self,
        *,
        simulation: Callable[..., Simulation] | None = None,
        rollout: Program | None = None,
        cutoff_reward: float | Unscored = 0.0,
        tools: Mapping[str, Function] | Iterable[Function] = (),
        data: Any = None,
        columns: Mapping[str, str] | None = None,
        reward: RewardFunction | str | None = None,
        reward_funcs: Function | Sequence[Function] | None = None,
        reward_weights: Sequence[float] | None = None,
        instructions: str | None = None,
        prompt: str | Mapping[str, str] | None = None,
        answer_keyword: str | None = None,
        policies: Mapping[str, ScriptedPolicy] | None = None,
        defaults: Mapping[str, Any] | None = None,
        levels: Sequence[str] = (),
        splits: Mapping[str, Sequence[int]] | None = None,
        identity: Identify | None = None,
        statistics: Statistics | None = None,
        needs_judge: bool | str = False,
        writer: Writer | None = None,
        bank_size: int = 50,
        characters: Mapping[str, Any] | None = None,
        eval_characters: Mapping[str, Any] | None = None,
        user: SimulatedUser | None = None,
    ) -> None:
        if (characters or user) and simulation is None:
            raise TextEnvError("`characters` and `user` require `simulation`.")
        if not isinstance(user, SimulatedUser | None):
            raise TextEnvError(f"`user` must be a text_env.SimulatedUser, but is {user!r:.80}.")
        self.user = user and replace(user, model=None)
        self.characters = checked_characters("characters", characters)
        self.characters |= checked_characters("user", user and {USER: user.model})
        self.eval_characters = checked_characters("eval_characters", eval_characters)
        for name in self.eval_characters.keys() - self.characters.keys():
            raise unknown("character in `eval_characters`", name, self.characters)
        if rollout is not None:
            others = {"simulation": simulation, "tools": tools, "reward": reward, "splits": splits}
            check_program(rollout, data is not None, writer=writer, answer_keyword=answer_keyword, **others)
            # A program has state and responds to turns, so everything else treats it as a simulation.
            simulation, defaults = Simulation, PROGRAM_DEFAULTS | dict(defaults or {})
        elif cutoff_reward:
            raise TextEnvError("`cutoff_reward` is only for a task with a `rollout` program.")
        self.program = rollout
        self.cutoff_reward = (
            cutoff_reward if isinstance(cutoff_reward, Unscored) else finite(cutoff_reward, "`cutoff_reward`")
        )
        if simulation is None and data is None:
            raise TextEnvError("A Task takes either `simulation` or `data`, or both.")
        if simulation is not None and not callable(simulation):
            raise TextEnvError(
                "`simulation` must be a class, not an instance, because each episode creates a new instance."
            )
        if simulation is not None and reward is not None:
            raise TextEnvError("A simulation is scored by its `finish` method, so it takes no `reward`.")
        if (data is None and columns) or (simulation is None and (splits or writer)):
            raise TextEnvError("`columns` requires `data`, and `splits` and `writer` require `simulation`.")
        if simulation is not None and data is not None and rollout is None:
            _check_takes_rows(simulation, bool(splits or writer))
        _check_texts(instructions, prompt, answer_keyword, levels)
        _check_mappings(columns=columns, splits=splits)
        _check_functions(policies, statistics=statistics, identity=identity)
        if splits and identity:
            raise TextEnvError("`splits` and `identity` both decide the splits, so pass only one of them.")
        for name in (columns or {}).keys() - set(COLUMNS):
            raise unknown("key in `columns`", name, COLUMNS)
        self.simulation = simulation
        self.instructions = instructions
        self.prompt = prompt
        kind = self.simulation_class
        self.lists_calls = kind is not None and kind.legal_calls is not Simulation.legal_calls
        self.policies: dict[str, ScriptedPolicy] = {"random": random_policy} if self.lists_calls else {}
        self.policies |= policies or {}
        self.defaults = dict(defaults or {})
        if self.lists_calls and not self.defaults.keys() & {"gamma", "lam"}:
            self.defaults.setdefault("turn_gamma", _TURN_GAMMA)
        self.levels = list(levels)
        self.statistics = statistics
        self.needs_judge = needs_judge
        self.writer, self.bank_size = writer, bank_size
        self.shared_tools = {name: wrap(function, name) for name, function in by_name(tools).items()}
        self.reward_funcs = reward_funcs_from(() if reward_funcs is None else reward_funcs, reward_weights)
        self.reward = _resolve_reward(
            reward, answer_keyword, bool(needs_judge or simulation or self.reward_funcs)
        )
        builtin = self.reward if isinstance(self.reward, BuiltinReward) else None
        self.answer_keyword = builtin.keyword if builtin else answer_keyword
        self.questions = None
        if data is not None and _READS_DATA.get():
            task_folder = Path(sys._getframe(1).f_globals.get("__file__", "")).parent
            reader = (SimulationRowReader if simulation else RowReader)(
                columns or {}, builtin, bool(self.reward_funcs), identity
            )
            self.questions = questions_from(data, reader, self.levels, task_folder)
        self.column_names: list[str] = []
        """The columns that `reward_funcs` receive, if they are known before any row is generated."""
        if self.reward_funcs and isinstance(self.questions, ListedQuestions):
            names = (name for row in self.questions.rows for name in original_cells(row) if name != "prompt")
            self.column_names = list(dict.fromkeys(names))
        if data is None or isinstance(self.questions, ListedQuestions):
            for function in self.reward_funcs:
                function.check_signature(self.column_names)
        self.origin: tuple[str, Mapping[str, Any], Mapping[str, Any]] | None = None
        """The name or file that the task was loaded from, its options, and the flags for its endpoints."""
        self.wording_version = WORDING_VERSION
        """The version of the instructions that text-env adds to prompts. A stored run keeps its own."""
        self.least_limits: dict[str, int] = {}
        """Lower bounds for the limits that follow from the model's context window."""
        self.conflicts: dict[str, dict[str, Any]] = {}
        """For a mix: the settings on which its tasks disagree, with each task's value."""
        self.seeded = SeededProblems(
            self.levels, None if splits is None else _checked_splits(splits), identity
        )
        self.split_version = SPLIT_VERSION
        self.rules_version = RULES_VERSION
        """The version of the rules for reading rows and rewards. Only a stored run keeps an earlier one."""
        self.earlier_records: list[SplitRecord] = []
        """The splits of other data that the model was trained on. A run passes them on with its own."""
        self._tools_by_class: dict[type, dict[str, Tool]] = {}
        self._offered_tools: dict[str, dict[str, Any]] = {}
        self._rows_are_checked = False

    @property
    def members(self) -> Mapping[str | None, "Task"]:
        """The tasks of a `TaskMix` by name. Any other task is its own only member, and has no name."""
        return {None: self}

    @property
    def simulation_class(self) -> type[Simulation] | None:
        """The class of the simulation, unless a function makes it."""
        factory = self.simulation
        while isinstance(factory, partial):
            factory = factory.func
        return factory if isinstance(factory, type) and issubclass(factory, Simulation) else None

    @property
    def only_decides(self) -> bool:
        """Whether every turn is a constrained call, so that a model needs no warm start to play."""
        members = self.members.values()
        return all(member.lists_calls or member.defaults.get("constrain") == "required" for member in members)

    @property
    def has_program(self) -> bool:
        return any(member.program for member in self.members.values())

    def for_problem(self, problem: Problem) -> "Task":
        """Return the task that plays a problem."""
        return self

    def for_worker(self) -> "Task":
        """Return a copy without what a worker process does not need, and may be unable to receive."""
        task = copy(self)
        task.questions, task.writer, task.statistics = None, None, None
        task.seeded, task.earlier_records = SeededProblems(self.levels), []
        task.policies, task.reward_funcs, task._tools_by_class = {}, [], {}
        task.characters, task.eval_characters = dict.fromkeys(self.characters), {}
        return task

    def prompt_for(self, dialect: str) -> str | None:
        return self.prompt.get(dialect) if isinstance(self.prompt, Mapping) else self.prompt

    @property
    def dialect_of_prompt(self) -> str | None:
        """The dialect that the task's own prompt was written for, if its keys or its text show that."""
        if isinstance(self.prompt, Mapping):
            return "chat" if "chat" in self.prompt else next(iter(self.prompt), None)
        return next((name for sign, name in _SIGNS_OF_DIALECTS.items() if sign in (self.prompt or "")), None)

    @property
    def answer_form(self) -> str | None:
        """The answer line as an example shows it, such as `Result=answer`."""
        return _answer_line(self.answer_keyword, "answer") if self.answer_keyword else None

    @property
    def answer_rule(self) -> str | None:
        """The instruction that tells the model how to write its answer."""
        return self.ending_rule(self.answer_keyword) if self.answer_keyword else None

    def ending_rule(self, keyword: str) -> str:
        """Describe the answer line with a worked example.

        A small model copies a placeholder literally, and ignores a rule that has no example.
        """
        if self.wording_version == 1:
            return f"End with a line of the form: {_answer_line(keyword, 'answer')}"
        if keyword == BOX:
            return f"End by writing your final answer inside {BOX}}}."
        return (
            f'End with a line that has only "{keyword}" and your final answer. '
            f"For example, if the answer is 42, write:\n{_answer_line(keyword, '42')}"
        )

    @property
    def wording(self) -> dict[str, Any]:
        """Everything that the model is told about the task. A run stores it for `load_agent`."""
        return {
            "version": self.wording_version,
            "instructions": self.instructions,
            "prompt": dict(self.prompt) if isinstance(self.prompt, Mapping) else self.prompt,
            "answer_keyword": self.answer_keyword,
            "shared_tools": list(self.shared_tools),
            "simulated": self.simulation is not None,
            **({"lists_calls": True} if self.lists_calls else {}),
        }

    @property
    def rules(self) -> Rules:
        return rules_of(self.rules_version)

    def keep_wording(self, stored: Mapping[str, Any] | None) -> None:
        """Use the version of a run's stored `wording`."""
        self.wording_version = wording_version(stored)

    def problems(self, split: Split, seed: int = 0, level: str | None = None) -> Iterator[Problem]:
        """Yield a split's problems endlessly, from one level or from all. None repeats within an epoch.

        Only training problems depend on `seed`, so any two runs are evaluated on the same problems.
        """
        if self._follows_rows and isinstance(self.questions, ListedQuestions) and not self._rows_are_checked:
            check_questions(self.questions.rows, self.shared_tools)
            self._rows_are_checked = True
        for epoch in count():
            order = keyed_seed(seed, epoch, *[level] if level else []) if split == "train" else 0
            problems = self._one_epoch(split, order, level)
            if (first := next(problems, None)) is None:
                of_level = f" of level {level}" if level else ""
                why = self.questions.why_empty(split) if isinstance(self.questions, ListedQuestions) else ""
                raise EmptySplit(
                    f"The task has too few different problems{of_level} to fill its {split} split.{why}"
                )
            yield first
            yield from problems

    def find(self, episode: Episode) -> Problem | None:
        """Return a stored episode's problem with the split that it has now, or None if the task lacks it."""
        if (problem := episode.problem) is None or (member := self.members.get(problem.task)) is None:
            return None
        if member.questions is None:
            return member.seeded.find(problem)
        found = member.questions.find(problem, next(iter(episode.openings), None))
        return found and replace(found, task=problem.task)

    def longest_problems(self, number: int) -> list[Problem]:
        """Return problems to check against the model's context window.

        They are the longest ones if the lengths are known, and otherwise the first training problems.
        """
        if isinstance(self.questions, ListedQuestions):
            return self.questions.longest(number)
        return list(islice(self.problems("train"), number))

    def row(self, problem: Problem) -> Row | None:
        return None if self.questions is None else self.questions.row(problem)

    def new_simulation(self, problem: Problem, row: Row | None = None) -> Simulation:
        if self.simulation is None:
            row = self.row(problem) if row is None else row
            assert row is not None
            return Question(row, self.reward)
        simulation = self.simulation()
        if not isinstance(simulation, Simulation):
            raise TextEnvError(f"{type(simulation).__name__} must be a subclass of text_env.Simulation.")
        return simulation

    def start(self, simulation: Simulation, problem: Problem, row: Row | None = None) -> str:
        start: Callable[..., str] = simulation.start
        if isinstance(simulation, Question):
            question = start(problem.seed)
            with naming("The question's row"):
                return shown_question(simulation.row, question) if self._follows_rows else question
        if row is None:
            return start(problem.seed, **problem.extras)
        # Several episodes play each row, so one must not see another's changes to it.
        extras = problem.extras if "level" in inspect.signature(start).parameters else {}
        return start(problem.seed, deepcopy(row), **extras)

    @property
    def _follows_rows(self) -> bool:
        """Whether a question's row can choose its system text and its tools."""
        return self.simulation is None and self.rules.rows_choose_system_text_and_tools

    def close(self, simulation: Simulation) -> Any:
        return simulation.close()

    @property
    def tool_names(self) -> list[str]:
        """The names of the tools that any problem has offered so far, and of the shared tools."""
        return list(self._offered_tools | self.shared_tools)

    @property
    def tool_definitions(self) -> list[dict[str, Any]]:
        """The definitions of those tools, in OpenAI's format."""
        shared = {name: tool.definition for name, tool in self.shared_tools.items()}
        return list((self._offered_tools | shared).values())

    def note_offered(self, tools: Mapping[str, Tool]) -> None:
        self._offered_tools |= {name: tool.definition for name, tool in tools.items()}

    def tools_for(self, simulation: Simulation) -> dict[str, Tool]:
        if isinstance(simulation, Question) and self._follows_rows:
            with naming("The question's row"):
                return offered_tools(simulation.row, self.shared_tools)
        kind = type(simulation)
        # Episodes start concurrently, and building a validator is slow, so only one of them should do it.
        with _WRAPPING_TOOLS:
            if kind not in self._tools_by_class:
                self._tools_by_class[kind] = {
                    name: wrap(getattr(simulation, name), name) for name in tool_names(kind)
                }
        offered = (t for t in self._tools_by_class[kind].values() if simulation.has_tool(t.name))
        bound_tools = {t.name: replace(t, function=getattr(simulation, t.name)) for t in offered}
        if clashes := bound_tools.keys() & self.shared_tools.keys():
            raise TextEnvError(
                f"Both `tools` and the simulation have a tool named '{min(clashes)}'. Rename one of them."
            )
        self.note_offered(bound_tools)
        return bound_tools | self.shared_tools

    def _one_epoch(self, split: Split, order: int, level: str | None) -> Iterator[Problem]:
        """Return each problem once. Levels alternate, except that listed rows keep their proportions."""
        if isinstance(self.questions, GeneratedQuestions):
            levels: Sequence[str | None] = self.levels if self.levels and not level else [level]
            streams = (self.questions.problems(split, order, name) for name in levels)
            return filter(None, chain.from_iterable(zip_longest(*streams)))
        return (self.questions or self.seeded).problems(split, order, level)


@contextmanager
def without_data() -> Iterator[None]:
    """A task created in this block does not read its data. A worker process is sent each row."""
    token = _READS_DATA.set(False)
    try:
        yield
    finally:
        _READS_DATA.reset(token)


def _answer_line(keyword: str, answer: str) -> str:
    if keyword == BOX:
        return f"{BOX}{answer}}}"
    return f"{keyword}{answer}" if keyword.endswith("=") else f"{keyword} {answer}"


def _resolve_reward(
    reward: RewardFunction | str | None, keyword: str | None, optional: bool
) -> RewardFunction:
    if callable(reward):
        return reward
    if not isinstance(reward, str | None):
        raise TextEnvError(
            f"`reward` must be one function or a built-in reward's name, but is a {type(reward).__name__}. "
            'To add several rewards, return them from one function, as in {"correct": 1.0, "format": 0.1}. '
            "TRL's reward functions go in `reward_funcs`."
        )
    if reward == "none" or (reward is None and optional):
        return lambda episode, row: {}
    if (name := reward or "exact") not in BUILTIN_REWARDS:
        raise unknown("reward", name, BUILTIN_REWARDS)
    return replace(BUILTIN_REWARDS[name], keyword=keyword or BUILTIN_REWARDS[name].keyword)


def _check_takes_rows(simulation: Any, has_own_problems: bool) -> None:
    if has_own_problems:
        raise TextEnvError("The rows of `data` are the problems, so this task takes no `splits` or `writer`.")
    if isinstance(simulation, type) and issubclass(simulation, Simulation):
        try:
            inspect.signature(simulation.start).bind_partial("self", "seed", "row")
        except TypeError:
            raise TextEnvError(
                f"With `data`, a simulation is started for each row. Define {simulation.__name__}.start as "
                "start(self, seed, row)."
            ) from None


def _check_mappings(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value and not isinstance(value, Mapping):
            raise TextEnvError(f"`{name}` must be a dict, but is {value!r:.80}.")


def _check_functions(policies: Any, **functions: Any) -> None:
    if callable(policies) or (isinstance(policies, list | tuple) and any(map(callable, policies))):
        raise TextEnvError('`policies` must map names to functions, as in {"expert": expert}.')
    for name, function in functions.items():
        if function and not callable(function):
            raise TextEnvError(f"`{name}` must be one function, but is {function!r:.80}.")


def _check_texts(instructions: Any, prompt: Any, keyword: Any, levels: Sequence[Any]) -> None:
    prompts = prompt if isinstance(prompt, Mapping) else dict.fromkeys(get_args(DialectName), prompt)
    for name in prompts.keys() - set(get_args(DialectName)):
        raise unknown("dialect in `prompt`", name, get_args(DialectName))
    texts = [("instructions", instructions), ("answer_keyword", keyword)]
    for name, text in [*texts, *(("prompt", text) for text in prompts.values())]:
        if not isinstance(text, str | None):
            raise TextEnvError(f"`{name}` must be text, but is {text!r:.80}.")
    if isinstance(levels, str) or not all(isinstance(level, str) and level for level in levels):
        raise TextEnvError(f'`levels` must be a list of names, such as ["easy", "hard"], not {levels!r:.80}.')


def _checked_splits(splits: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    split_of_seed: dict[int, str] = {}
    for name, seeds in splits.items():
        if name not in SEED_RANGES:
            raise unknown("split", name, SEED_RANGES)
        for seed in seeds:
            if split_of_seed.setdefault(seed, name) != name:
                raise TextEnvError(
                    f"Seed {seed} is in both the {split_of_seed[seed]} and the {name} split. "
                    "Remove it from one of them."
                )
    return {name: list(map(int, seeds)) for name, seeds in splits.items()}


def held_out_problems(task: Task, split: Split, count: int, seed: int) -> list[Problem]:
    """Return the first problems of a split. Every player gets the same, so that scores are paired."""
    return list(islice(task.problems(split, seed), count))
