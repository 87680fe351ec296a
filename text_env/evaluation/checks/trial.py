"""What all checks share: the task under test, a probe policy, and the type of a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Literal

from ...config.settings import PlaySettings
from ...dialects.dialect import Dialect, ParsedTurn
from ...dialects.tools import arguments
from ...records.episode import Episode, Problem, Split
from ...rollout.characters.cast import StandIns
from ...rollout.players.scripted import Script, ScriptedPlayer, ScriptFactory, task_script
from ...rollout.programs.state import ProgramError
from ...rollout.runner import Runner, started
from ...rollout.scoring.failure_charge import CHARGE, declared_worst_case
from ...rollout.scoring.judges.judge import Judge
from ...rollout.state import EpisodeState
from ...tasks.data.chats.conversations import Conversation
from ...tasks.legal_calls import random_policy
from ...tasks.task import Task
from ...tasks.tools.tool import Tool


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["ok", "skipped", "warning", "error"]
    text: str


def probe(state: EpisodeState) -> Script:
    """Call each tool twice with made-up arguments, and then answer. A list of legal calls is followed."""
    for number in 1, 2:
        for tool in state.tools.values():
            listed = state.legal_calls
            yield (
                listed[len(state.episode.turns) % len(listed)] if listed else arguments.example(tool, number)
            )
    return "1"


def _probe_of_program(state: EpisodeState, calls_tools: bool) -> Script:
    """Call each tool once, and then answer. A move depends only on its request, as those have no order."""
    while isinstance(asked := state.visible[0], Conversation):
        done = sum(message["role"] == "tool" for message in asked.messages)
        tools = list(state.tools.values())[done:] if calls_tools else []
        yield arguments.example(tools[0], 1) if tools else ParsedTurn(answer="1")


@dataclass(frozen=True)
class Trial:
    """A task under test, with its settings and the methods that play it."""

    task: Task
    settings: PlaySettings
    episodes: int
    has_model: bool = False
    """Whether the user named a model. If not, `settings` holds the default model."""
    member: str | None = None
    """The task's name, if it is part of a mix."""
    exploit_seconds: float = 0.0
    cast: StandIns = field(default_factory=StandIns)

    def problems(self, split: Split = "train", count: int | None = None) -> list[Problem]:
        return list(dict.fromkeys(islice(self.task.problems(split), count or self.episodes)))

    def play(
        self,
        player: ScriptFactory,
        problems: Sequence[Problem],
        at_once: int | None = None,
        judge: Judge | None = None,
        extra_turns: int = 0,
    ) -> list[Episode]:
        settings = self.settings.replace(rollout_batch_size=at_once) if at_once else self.settings
        if extra_turns:
            settings = settings.replace(max_turns=settings.rollout.max_turns + extra_turns)
        runner = Runner.from_settings(self.task, settings, ScriptedPlayer(player), judge, cast=self.cast)
        episodes = list(runner.play(self.task, problems, 0))
        # An estimated charge would hide that the task's own rewards pay for failing.
        if declared_worst_case(self.task) is None:
            for episode in episodes:
                episode.rewards = [reward for reward in episode.rewards if reward.name != CHARGE]
        return episodes

    @cached_property
    def dialect(self) -> Dialect:
        return Runner.from_settings(self.task, self.settings, ScriptedPlayer(probe)).dialect

    @property
    def policies(self) -> dict[str, ScriptFactory]:
        """The task's scripted policies, by name."""
        return {name: task_script(self.task, name) for name in self.task.policies}

    @cached_property
    def probe(self) -> ScriptFactory:
        """A policy that any task can be played with. A program may raise on its made-up arguments."""
        if self.task.program is None:
            return probe
        try:
            self.play(with_calls := partial(_probe_of_program, calls_tools=True), self.problems(count=2))
        except ProgramError:
            return partial(_probe_of_program, calls_tools=False)
        return with_calls

    @cached_property
    def is_held_to_lists(self) -> bool:
        """Whether each turn must be one of the simulation's legal calls, which rules out any other move."""
        if self.settings.sampling.constrain == "off" or not self.task.lists_calls:
            return False
        episodes = self.play(
            lambda state: random_policy("", legal_calls=lambda: state.legal_calls, seed=0), self.problems()
        )
        return all(episode.end in ("done", "max_turns") for episode in episodes)

    @cached_property
    def tools(self) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        for problem in self.problems(count=2 if self.task.program else None):
            with started(self.task, problem, self.settings.rollout) as state:
                tools.update(state.tools)
        return tools
