"""Draws each step's problems, and plays them with the policy's weights, or one step ahead of the update."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from statistics import fmean
from threading import Thread
from typing import Any

from ...config.groups import CurriculumSettings
from ...models.distributed.processes import Processes
from ...records.episode import Episode, Problem
from ...rollout.execution.threads import fulfil
from ...rollout.runner import Runner
from ...tasks.rewards.reward_funcs import TrainerState
from ...tasks.task import Task
from ..update.update import Update
from .bank import ProblemBank
from .curriculum import Curriculum

_CLOSING_SECONDS = 10


class ProblemSource:
    """Draws problems from the curriculum, through a problem bank if the task has a `writer`."""

    def __init__(self, task: Task, settings: CurriculumSettings, seed: int, processes: Processes) -> None:
        self.curriculum = Curriculum(task, settings, seed)
        self._bank = task.writer and ProblemBank(task.writer, task.bank_size, self.curriculum.draw)
        self._processes = processes

    def draw(self, count: int) -> list[Problem]:
        if bank := self._bank:  # Its contents depend on timing, so one process draws for all.
            return self._processes.on_main(lambda: bank.take(count, self.curriculum.progress.phase))
        return [self.curriculum.draw() for _ in range(count)]

    def record(self, episodes: Sequence[Episode]) -> dict[str, float | None]:
        """Tell the curriculum how a step went, and return that step's metrics."""
        metrics = self.curriculum.record(episodes)
        if self._bank:
            metrics["bank/unwritten"] = fmean(not (e.problem and e.problem.text) for e in episodes)
        return metrics


class Rollouts:
    def __init__(
        self, task: Task, runner: Runner, problems: ProblemSource, update: Update, max_steps: int
    ) -> None:
        self.task, self.runner, self.problems = task, runner, problems
        self._version = 0  # The number of RL steps that the policy's weights have taken.
        self._engine_has_weights = True
        self._update, self._max_steps = update, max_steps

    def play(
        self, problems: Sequence[Problem], key: int | str, progress: TrainerState | None = None
    ) -> Iterator[Episode]:
        """Play problems with the current policy, shared among the processes. `key` seeds the sampling."""
        self._send_weights()
        yield from self._score(self._play(problems, key, self._update.processes, self._version), progress)

    def for_step(self, step: int, problem_count: int, group_size: int) -> list[Episode]:
        """Return the first batch of a step."""
        return list(self.play(self._draw(problem_count, group_size), step, self._progress(step)))

    def more_for_step(self, step: int, rounds: int, problem_count: int, group_size: int) -> list[Episode]:
        problems = self._draw(problem_count, group_size)
        return list(self.play(problems, f"{step}, round {rounds}", self._progress(step)))

    def look_ahead(self, step: int, problem_count: int, group_size: int) -> None:
        """Announce the next step. This is called before the current step's update."""

    def note_new_weights(self) -> None:
        """Have the engine get the policy's weights again before it next plays."""
        self._engine_has_weights = False

    def note_version(self, steps: int) -> None:
        """Mark later episodes as played by weights that have taken this many RL steps."""
        self._version = steps

    def state(self) -> dict[str, Any]:
        return {"curriculum": self.problems.curriculum.state()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._version = state["step"]
        self.problems.curriculum.load_state(state["curriculum"])

    def close(self) -> None:
        if engine := self.runner.player.engine:
            engine.close()

    def _draw(self, problem_count: int, group_size: int) -> list[Problem]:
        return [problem for problem in self.problems.draw(problem_count) for _ in range(group_size)]

    def _progress(self, step: int) -> TrainerState:
        return TrainerState(step - 1, self._max_steps)

    def _send_weights(self) -> None:
        if not self._engine_has_weights and (engine := self.runner.player.engine):
            with self._update.accelerator.autocast():
                engine.set_weights(self._update.policy)
            self._engine_has_weights = True

    def _play(
        self, problems: Sequence[Problem], key: int | str, processes: Processes, version: int
    ) -> Iterator[Episode]:
        with self._update.accelerator.autocast():
            for episode in self.runner.play_unscored(self.task, problems, key, processes):
                episode.policy_version = version
                yield episode

    def _score(self, episodes: Iterator[Episode], progress: TrainerState | None) -> Iterator[Episode]:
        processes = self._update.processes
        return self.runner.score(self.task, episodes, processes, progress, use_policies=True)


class OverlappedRollouts(Rollouts):
    """Plays the next step's batch on a thread during the update. The engine must have its own weights.

    New weights are sent only while nothing is playing. So an episode has one version, at most one step old.
    """

    _ahead: Future[list[Episode]] | None = None

    def for_step(self, step: int, problem_count: int, group_size: int) -> list[Episode]:
        if self._ahead is None:
            return super().for_step(step, problem_count, group_size)
        self._wait()
        episodes, self._ahead = self._ahead.result(), None
        # Reward functions stay on the main thread, as some of them set an alarm signal.
        return list(self._score(iter(episodes), self._progress(step)))

    def look_ahead(self, step: int, problem_count: int, group_size: int) -> None:
        if step > self._max_steps:
            return
        self._send_weights()
        problems = self._draw(problem_count, group_size)
        processes = self._update.processes.on_channel("ahead")
        episodes = self._play(problems, step, processes, self._version)
        self._ahead = ahead = Future[list[Episode]]()
        Thread(target=fulfil, args=(ahead, lambda: list(episodes)), daemon=True).start()

    def close(self) -> None:
        super().close()
        wait([self._ahead] if self._ahead else [], _CLOSING_SECONDS)  # Its simulations are being closed.

    def _send_weights(self) -> None:
        self._wait()
        super()._send_weights()

    def _wait(self) -> None:
        if self._ahead:
            wait([self._ahead])
            self._update.processes.barrier()  # Sharded processes act on a signal here.
