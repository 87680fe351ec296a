"""The demonstrations of a warm start. They are played through the episode loop, in the run's dialect."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from ...algorithms.actions import contexts_of
from ...config.groups import DialectSettings, WarmStartSettings
from ...errors import TextEnvError, unknown
from ...evaluation.statistics import Tally
from ...models.policy import Context
from ...records.episode import Episode
from ...rollout.players.scripted import ScriptFactory, task_script
from ...rollout.runner import Runner
from ...runs.folder import stored_episodes
from ...tasks.rewards.answers import BuiltinReward
from ...tasks.task import Task
from .repeating import TOO_LONG, Repeater

_SEED_KEY = "warm start"


@dataclass(frozen=True)
class Demonstrations:
    """The tokenised episodes that SFT trains on."""

    episodes: list[list[Context]]
    tally: Tally
    example: Episode
    left_out: int
    seconds: float
    """The time that it took to play them."""

    def summary(self, losses: list[float], training_seconds: float) -> dict[str, Any]:
        """Return the warm start's entry in summary.json."""
        return {
            "episodes": len(self.episodes),
            "left_out": self.left_out,
            "score": fmean(self.tally.scores) if self.tally.scores else None,
            "ends": dict(self.tally.ends),
            "losses": losses,
            "seconds": self.seconds + training_seconds,
        }


@dataclass(frozen=True)
class Student:
    """The model that will imitate the demonstrations, with the format and the limit that apply to it."""

    runner_for: Callable[[ScriptFactory], Runner]
    """Returns a runner in which a script writes with the model's tokenizer."""
    dialect: DialectSettings
    max_new_tokens: int


class DemonstrationSource:
    """It is created before the model is loaded, so that a wrong or an empty source is reported at once."""

    def __init__(self, name: str) -> None:
        self._name, self._rejections = name, Counter[str]()

    def __len__(self) -> int:
        raise NotImplementedError

    def play(self, student: Student) -> Iterator[Episode | None]:
        """Yield each demonstration, or None in place of one that cannot be used."""
        raise NotImplementedError

    def collect(self, played: Iterable[Episode | None]) -> Demonstrations:
        """Consume the output of `play`, and keep only what training needs of each episode."""
        episodes, tally, started = [], Tally(), time.perf_counter()
        for example in filter(None, played):
            episodes.append(contexts_of(example))
            tally.add(example)
        if not episodes:
            raise TextEnvError(
                f"None of the {len(self)} episodes of --warm_start {self._name} can be used: {self._reasons}."
            )
        return Demonstrations(
            episodes, tally, example, len(self) - len(episodes), time.perf_counter() - started
        )

    @property
    def _reasons(self) -> str:
        return "; ".join(f"{count} {reason}" for reason, count in self._rejections.most_common())


class ScoreRanges:
    """Tells a source's successes from its failures, by the lowest and the highest score of each task."""

    def __init__(self, task: Task) -> None:
        self._members, self._ranges = task.members, dict[str | None, tuple[float, float]]()

    def add(self, episode: Episode) -> Episode:
        if episode.problem and (score := episode.score) is not None:
            low, high = self._ranges.get(episode.problem.task, (score, score))
            self._ranges[episode.problem.task] = min(low, score), max(high, score)
        return episode

    def is_success(self, episode: Episode) -> bool:
        """A success is at least as near to the best score as to the worst. Failures often differ a little."""
        assert episode.problem is not None
        assert episode.score is not None
        low, high = self._ranges[episode.problem.task]
        member = self._members.get(episode.problem.task)
        is_wrong = member is not None and isinstance(member.reward, BuiltinReward) and episode.score == 0
        is_equal = math.isclose(low, high)
        return not is_wrong and (is_equal or episode.score >= (low + high) / 2)


class PlayedDemonstrations(DemonstrationSource):
    """A scripted policy, or the best episodes of a stored run."""

    def __init__(self, task: Task, settings: WarmStartSettings, seed: int, home: Path = Path()) -> None:
        """A relative path in `settings.source` is looked up in `home`."""
        self._task, self._settings, self._seed = task, settings, seed
        super().__init__(name := str(settings.source))
        self._stored: list[Episode] = []
        if name in task.policies:
            return
        if not (home / name).exists():
            error = unknown("policy", name, task.policies)
            raise TextEnvError(
                f"{error} --warm_start also accepts a run folder, or a file of its episodes or of chat logs."
            )
        # Held-out episodes are never trained on, because the evaluation would then measure memorisation.
        # The split is the one that the problem has now, which need not be the stored one.
        found = (replace(episode, problem=task.find(episode)) for episode in stored_episodes(home / name))
        training = (e for e in found if e.problem and e.problem.split == "train")
        ranges = ScoreRanges(task)
        usable = (replace(e, histories=[]) for e in map(ranges.add, training) if self._scores_enough(e))
        self._stored = nlargest(settings.episodes, usable, key=lambda episode: episode.score or 0.0)
        if not self._stored:
            raise TextEnvError(f"{name} contains no scored training episode{self._min_score_text}.")
        if settings.min_score is None and task.rules.imitates_only_successes:
            self._stored = list(filter(ranges.is_success, self._stored))
        if not self._stored:
            raise TextEnvError(
                f"No training episode in {name} has the right answer, so none is worth imitating."
            )

    def __len__(self) -> int:
        return len(self._stored) or self._settings.episodes

    def play(self, student: Student) -> Iterator[Episode | None]:
        played: Iterable[Episode | str]
        if self._stored:
            played = Repeater(self._task, student.runner_for).repeat(self._stored, _SEED_KEY)
        else:
            # The offset gives another order of problems than RL will see.
            problems = list(islice(self._task.problems("train", self._seed + 2**32), len(self)))
            runner = student.runner_for(task_script(self._task, self._name))
            played = runner.play(self._task, problems, _SEED_KEY)
        for episode in played:
            reason = episode if isinstance(episode, str) else self._reason_to_reject(episode, student)
            self._rejections.update([reason] if reason else [])
            yield None if reason or isinstance(episode, str) else episode

    def _reason_to_reject(self, episode: Episode, student: Student) -> str | None:
        longest = max((len(segment.token_ids) for segment in episode.model_segments), default=0)
        if longest > student.max_new_tokens:
            raise TextEnvError(
                f"A demonstration has a turn of {longest} tokens, which the model could not write, "
                f"because max_new_tokens is {student.max_new_tokens}. Raise --max_new_tokens."
            )
        if any(history.truncated for history in episode.histories) and episode.end != "max_turns":
            return TOO_LONG
        if not episode.model_segments:
            return "have no turn"
        if episode.score is None or (not self._stored and not self._scores_enough(episode)):
            return f"are not scored{self._min_score_text}"
        return None

    @property
    def _min_score_text(self) -> str:
        return "" if self._settings.min_score is None else f" at {self._settings.min_score:g} or more"

    def _scores_enough(self, episode: Episode) -> bool:
        minimum = self._settings.min_score
        return episode.score is not None and (minimum is None or episode.score >= minimum)
