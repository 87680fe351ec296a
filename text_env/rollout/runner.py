"""The runner, which plays a task's problems with one player, and scores the episodes.

Training, evaluation, `check`, `replay` and agents play through it. `TextEnvironment` takes its single steps.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Self

from ..config.groups import RolloutSettings
from ..config.seeds import HELD_OUT_KEY, keyed_seed
from ..config.settings import PlaySettings, TrainSettings
from ..dialects.codec import Codec
from ..dialects.dialect import Dialect
from ..dialects.line import Line
from ..dialects.selection import select_dialect
from ..errors import Notices, TextEnvError
from ..models.distributed.processes import SINGLE_PROCESS, Processes
from ..records.episode import Episode, Problem
from ..records.history import TextHistory
from ..tasks.rewards.reward_funcs import TrainerState
from ..tasks.task import Task
from .characters.cast import Cast, StandIns
from .execution.broken_tools import BrokenTools
from .execution.task_code import CharacterFailed
from .execution.threads import ThreadPool
from .execution.workers.setup import code_for
from .failures import TimeoutLimit
from .fitting import fit_to_model
from .loop import EpisodeLoop
from .players.player import Player, Stop, WrittenTurn
from .players.scripted import ScriptedPlayer
from .programs.loop import SAMPLING_OPTIONS, ProgramLoop
from .programs.state import ProgramState
from .scheduler import Scheduler
from .scoring.batch_rewards import score_batch
from .scoring.judges.judge import Judge
from .scoring.settlement import settled
from .state import EpisodeState

_PATIENCE_SECONDS = 5


@dataclass
class Runner:
    player: Player
    dialect: Dialect
    codec: Codec
    settings: RolloutSettings
    seed: int = 0
    judge: Judge | None = None
    reward_batch_size: int | None = None
    """How many episodes a task's `reward_funcs` get at once. By default, as many as are played at once."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The player's sampling settings, which override a program's in training."""
    chosen_sampling: Collection[str] = ()
    """The names of those that override a program's even in an evaluation."""
    cast: StandIns = field(default_factory=StandIns)

    def __post_init__(self) -> None:
        self._timeouts = TimeoutLimit(self.settings.max_failures)
        self._broken_tools, self._notices = BrokenTools(self.settings.max_failures), Notices()

    @classmethod
    def from_settings(
        cls,
        task: Task,
        settings: PlaySettings,
        player: Player,
        judge: Judge | None = None,
        chosen_sampling: Collection[str] = (),
        cast: StandIns | None = None,
    ) -> Self:
        """Fit the settings to the player, and select the dialect in which it plays `task`."""
        settings = fit_to_model(settings, task, player.tokenizer, player.context_window)
        dialect = player.dialect or select_dialect(
            settings.dialect, task, player.tokenizer, player.eos_ids, settings.sampling.max_new_tokens
        )
        return cls(
            player,
            dialect,
            Codec(player.tokenizer, dialect.markers),
            settings.rollout,
            settings.seed,
            judge,
            settings.steps.batch_size if isinstance(settings, TrainSettings) else None,
            settings.sampling.model_dump() if player.engine or player.dialect else {},
            chosen_sampling,
            cast or Cast(task, settings, player, dialect),
        )

    def with_player(self, player: Player) -> Self:
        """Return a runner that can play at the same time as this one. They count failures together."""
        runner = copy(self)
        runner.player = player
        return runner

    @property
    def loop(self) -> EpisodeLoop:
        settings, player = self.settings, self.player
        limits = settings.max_turns, player.context_limit(settings.max_length), settings.max_tool_response
        return EpisodeLoop(player, self.dialect, self.codec, *limits, self._timeouts, settings.history)

    def play(
        self,
        task: Task,
        problems: Sequence[Problem],
        key: int | str,
        processes: Processes = SINGLE_PROCESS,
        progress: TrainerState | None = None,
        use_policies: bool = False,
    ) -> Iterator[Episode]:
        """Play and score any number of problems. It is `play_unscored` followed by `score`."""
        episodes = self.play_unscored(task, problems, key, processes)
        return self.score(task, episodes, processes, progress, use_policies)

    def play_unscored(
        self, task: Task, problems: Sequence[Problem], key: int | str, processes: Processes = SINGLE_PROCESS
    ) -> Iterator[Episode]:
        """Play `rollout_batch_size` problems at a time in each process. All processes get every episode.

        An episode's sampling seed depends on `key`, such as the step, and on its index, but not on the batch
        or the process that plays it. With `HELD_OUT_KEY`, a program gets the sampling that it asks for, as
        it does when the model is served.
        """
        settings = self.settings
        # A program runs for the whole of its episode.
        at_once = min(
            settings.rollout_batch_size, settings.tool_concurrency if task.has_program else math.inf
        )
        size = int(at_once) * processes.count
        for start in range(0, len(problems), size):
            indices = processes.share(range(len(problems))[start : start + size])
            batch, seeds = [problems[i] for i in indices], [self.sampling_seed(key, i) for i in indices]
            yield from processes.gather(partial(self.play_batch, task, batch, seeds, key == HELD_OUT_KEY))

    def score(
        self,
        task: Task,
        episodes: Iterator[Episode],
        processes: Processes = SINGLE_PROCESS,
        progress: TrainerState | None = None,
        use_policies: bool = False,
    ) -> Iterator[Episode]:
        """Call the task's `reward_funcs`, and charge failures. The main process does both for all.

        Their batches do not depend on how the episodes were played, so they see the whole of a step.
        With `use_policies`, the task's scripted policies may play too, to show what a failure would save.
        """
        episodes = self._with_batch_rewards(task, episodes, processes, progress or TrainerState())
        play_policies = partial(self._play_policies, task) if use_policies else None
        return settled(task, episodes, self.settings.max_turns, progress, play_policies, processes.on_main)

    def sampling_seed(self, key: int | str, index: int) -> int:
        """Return the seed that `play` gives to the episode at `index`."""
        return keyed_seed(self.seed, key, index)

    def play_batch(
        self, task: Task, problems: Sequence[Problem], seeds: Sequence[int], is_evaluation: bool = False
    ) -> list[Episode]:
        """Play one episode for each problem, all at once, and have the judge score them."""
        settings, judge, timeout = self.settings, self.judge, self.settings.tool_timeout
        on_main_thread = timeout is None and settings.tool_mode == "thread" and not task.has_program
        loop = replace(self.loop, pool=ThreadPool(1 if on_main_thread else settings.tool_concurrency))
        loops = {
            member: self._loop_for(member, loop, bool(name), is_evaluation)
            for name, member in task.members.items()
        }
        states = [_new_state(task, *pair, settings) for pair in zip(problems, seeds, strict=True)]
        self.cast.prepare(task, problems)
        for state in states:
            if state.task and state.task.characters:
                state.let_characters_speak(partial(self.cast.reply, loops[state.task]))
        patience = min(_PATIENCE_SECONDS, timeout or _PATIENCE_SECONDS) if task.has_program else None
        # With a concurrency of 1, rewards that share state are also computed in the order of the problems.
        scheduler = Scheduler[None](self.player.engine, settings.overlap_tools, loop.pool.is_serial, patience)
        with ExitStack() as cleanup, self.player.session():
            for state in states:
                cleanup.callback(state.close)
            scheduler.run([loops[state.task or task].play(state, judge is not None) for state in states])
        self._broken_tools.check((state.episode, state.tool_errors) for state in states)
        self.cast.record(state.episode for state in states)
        if scheduler.lost_patience:
            self._notices.give(
                "patience",
                f"A batch started without some episodes, whose programs sent no request for {patience:g} "
                "seconds. Results then repeat only up to rounding, and --overlap_tools is faster.",
            )
        if judge is not None:
            judge(states)
        for state in states:
            state.episode.share_score()
        return [state.episode for state in states]

    def take_turns(self, histories: Sequence[TextHistory]) -> list[WrittenTurn | Stop]:
        """Return the player's next turn after each history, for a caller that responds to them itself."""
        player, limit = self.player, self.loop.max_length
        states = [EpisodeState(Episode([history])) for history in histories]
        with player.session():
            turns = [player.take_turn(state, self.dialect, self.codec, limit) for state in states]
            return Scheduler[WrittenTurn | Stop](player.engine).run(turns)

    def _loop_for(self, task: Task, loop: EpisodeLoop, is_in_mix: bool, is_evaluation: bool) -> EpisodeLoop:
        if is_in_mix:
            loop = replace(loop, dialect=loop.dialect.for_task(task))
        if task.program is None:
            return loop
        loop = replace(loop, codec=Codec(self.player.tokenizer, loop.dialect.markers, loop.max_length))
        follows = SAMPLING_OPTIONS.difference(self.chosen_sampling) if is_evaluation else ()
        return ProgramLoop(**vars(loop), sampling=self.sampling, follows=follows, notices=self._notices)

    def _with_batch_rewards(
        self, task: Task, episodes: Iterator[Episode], processes: Processes, progress: TrainerState
    ) -> Iterator[Episode]:
        if not any(member.reward_funcs for member in task.members.values()):
            yield from episodes
        while batch := list(islice(episodes, self.reward_batch_size or self.settings.rollout_batch_size)):
            yield from processes.on_main(partial(score_batch, task, batch, progress))

    def _play_policies(self, task: Task, member: Task, problems: list[Problem]) -> list[Episode]:
        """Play a member's scripted policies as text, with no judge and no limit on tokens."""
        dialect, settings = Line(), self.settings.model_copy(update={"max_length": None})
        episodes: list[Episode] = []
        for name in member.policies:
            player, codec = ScriptedPlayer.of_task(member, name), Codec(None, dialect.markers)
            runner = Runner(player, dialect, codec, settings, self.seed, cast=self.cast)
            # A call that works for a policy shows that its tool is not broken.
            runner._broken_tools, runner._notices = self._broken_tools, self._notices
            with suppress(TextEnvError):  # A broken policy must not stop a command that did not ask for it.
                episodes += runner.play_unscored(task, problems, name)
        return episodes


@contextmanager
def started(task: Task, problem: Problem, settings: RolloutSettings) -> Iterator[EpisodeState]:
    """Start an episode only to see its opening and its tools. A program runs up to its first request."""
    with closing(_new_state(task, problem, None, settings)) as state:
        if state.task and state.task.characters:
            state.let_characters_speak(partial(StandIns().reply, None))
        try:
            state.start()
        except CharacterFailed as failure:
            raise TextEnvError(f"The simulation cannot start, because {failure}") from None
        yield state


def _new_state(task: Task, problem: Problem, seed: int | None, settings: RolloutSettings) -> EpisodeState:
    member = task.for_problem(problem)
    kind = ProgramState if member.program else EpisodeState
    return kind(Episode([], problem), member, seed, code_for(task, problem, settings))
