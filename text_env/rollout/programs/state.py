"""An episode in progress whose turns are requested by the task's program."""

from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ...config.secrets import without_secrets
from ...config.seeds import keyed_seed
from ...dialects.stopping import TurnOptions
from ...errors import TextEnvError
from ...records.episode import End
from ...records.history import TextHistory
from ...records.segment import Segment
from ...server.jobs import Job
from ...server.prompts import TOO_LONG
from ...server.requests import ApiError
from ...tasks.data.chats.conversations import Conversation
from ...tasks.programs import Raised
from ...tasks.simulation import Unscored
from ...tasks.tools.tool import Tool
from ..execution.task_code import HOOK_TIMEOUT_FACTOR
from ..execution.workers.worker import Crashed
from ..state import TRUNCATIONS, EpisodeState
from .running import ENDED, RunningProgram

_WIND_DOWN_SECONDS, _TRIAL_WIND_DOWN_SECONDS = 0.25, 5
_LIMITS: dict[End | None, str] = {
    "max_turns": "its limit of turns",
    "max_length": "the maximum context length",
    "timeout": "its time limit",
}


class ProgramError(TextEnvError):
    """The program raised an exception that no limit explains."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary


@dataclass(eq=False)
class ProgramState(EpisodeState):
    asks_anew = True

    def __post_init__(self) -> None:
        self.job: Job | None = None
        """The request that the next turn answers."""
        self.current_context = 0
        self.has_overflowed = False
        """Whether any request was too long."""
        self._program: RunningProgram | None = None
        self._is_cut_off = self._is_closed = False
        self._watch, self._wind_down = ExitStack(), _WIND_DOWN_SECONDS

    @property
    def program(self) -> RunningProgram:
        """The program. It starts when this is first used."""
        if self._program is None:
            assert self.task is not None
            assert self.episode.problem is not None
            run = self.code.program(self.task, self.episode.problem)
            self._watch_for_freezes(self.time_limit)
            self._program = RunningProgram(run, self.code.worker)
        return self._program

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self.job.request.tools if self.job else {}

    @property
    def opening(self) -> str:
        return (self.episode.openings or [""])[self.context]

    @property
    def visible(self) -> tuple[str, list[int]]:
        assert self.job is not None
        return Conversation(self.job.request.messages), []  # The program writes the earlier turns itself.

    @property
    def follows_a_turn(self) -> bool:
        return bool(self.episode.turns)

    def sampling_key_of(
        self, job: Job, options: TurnOptions, earlier: Iterable[Job]
    ) -> tuple[int, ...] | None:
        """Parallel requests arrive in any order, so the draws depend on the request and not on its number.

        `earlier` has the requests that will be answered before this one.
        """
        key = job.request.keys[-1]
        if options.seed is not None:
            return (keyed_seed(options.seed, key),)
        repeats = sum(other.request.keys[-1] == key for other in earlier)
        return None if self.seed is None else (self.seed, keyed_seed(self.request_key(job, repeats)))

    @property
    def context(self) -> int:
        return self.current_context

    @property
    def time_limit(self) -> float | None:
        """How long the program may take until its next request. It has longer to start."""
        return self.code.timeout and self.code.timeout * (1 if self.episode.turns else HOOK_TIMEOUT_FACTOR)

    def request_key(self, job: Job, repeats: int = 0) -> str:
        """Name a request by its messages, and by how often the episode has had them before."""
        key = job.request.keys[-1]
        return f"{key}-{repeats + sum(turn.request.startswith(key) for turn in self.episode.turns)}"

    def start(self) -> None:
        """Run the program up to its first request, to see its prompt and its tools."""
        # Stopping it would also kill a server that it has started for the later episodes.
        self._wind_down = _TRIAL_WIND_DOWN_SECONDS
        if job := self.program.next_job(self.time_limit):
            self.accept(job)
        elif not self.program.has_timed_out:
            self.score(judged=False)  # This raises if the program did.
        self.episode.openings = [Conversation(job.request.messages) if job else ""]

    def accept(self, job: Job) -> None:
        assert self.task is not None
        self.job = job
        self.task.note_offered(self.tools)
        if not self.episode.turns:
            self._watch_for_freezes(self.code.timeout)

    def end(self, reason: End, truncated: bool = False) -> None:
        episode = self.episode
        episode.end, self._is_cut_off = reason, reason in (*_LIMITS, "stopped")
        self.program.cut_off(_refusal(reason))
        if not episode.histories:
            episode.histories = [TextHistory.from_segments([Segment("prompt", "", [])])]
            episode.openings = [""]
        if episode.turns and episode.turns[-1].finish_reason == "stop" and not self._is_cut_off:
            episode.answer = episode.turns[-1].said
        for history in episode.histories:
            history.complete(truncated=history is self.history and reason in TRUNCATIONS)

    def score(self, judged: bool) -> None:
        """Record what the program returns. One that a limit keeps from returning gets `cutoff_reward`."""
        episode, task = self.episode, self.task
        assert task is not None
        if episode.unscored is not None:
            return
        result = self._result()
        if isinstance(result, Raised) and episode.end in ("timeout", "crash") and not episode.turns:
            result = Unscored(f"The program ended before its first request. {result.summary}")
        elif isinstance(result, Raised) and self._is_cut_off:
            limit = _LIMITS.get(episode.end, "an early end")
            episode.notes["cutoff"] = f"The episode reached {limit}, with no reward. {result.summary}"
            result = (
                task.cutoff_reward
                if isinstance(task.cutoff_reward, Unscored)
                else {"cutoff": task.cutoff_reward}
            )
        if isinstance(result, Raised):
            raise ProgramError(
                "The `rollout` program raised an exception. If a mistake of the model can cause it, catch it "
                f"and return a reward.\n{result.traceback}",
                result.summary,
            )
        if isinstance(result, Unscored):
            episode.unscored = without_secrets(str(result.reason))
        elif result is not None or not (task.reward_funcs or task.needs_judge or judged):
            self._add_rewards(result, "the `rollout` program", None)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._program:
            self._program.cut_off(_refusal("stopped"))
            if not wait([self._program.outcome], self._wind_down).done:
                self.code.worker.abandon()
        self.code.worker.close()
        self._watch.close()

    def _watch_for_freezes(self, limit: float | None) -> None:
        self._watch.close()
        self._watch.enter_context(self.code.watching(limit))

    def _result(self) -> Any:
        outcome = self.program.outcome
        if self.program.has_timed_out or not wait([outcome], self.code.timeout).done:
            return Raised("The program was stopped.", "")
        try:
            return outcome.result()
        except Crashed as crash:
            self.episode.end, self._is_cut_off = "crash", True
            return Raised(f"The program crashed: {crash}.", "")


def _refusal(reason: End) -> ApiError:
    cause = f", because it reached {_LIMITS[reason]}" if reason in _LIMITS else ""
    return ApiError(f"The episode has ended{cause}.", TOO_LONG if reason == "max_length" else ENDED)
