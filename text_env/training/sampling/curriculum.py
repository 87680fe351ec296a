"""A curriculum: phases of difficulty levels, each of which ends when the model scores well enough."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

from ...config.groups import CurriculumSettings
from ...config.seeds import keyed_seed, keyed_uniform
from ...errors import TextEnvError, unknown
from ...records.episode import Episode, Problem
from ...tasks.task import Task


@dataclass(frozen=True)
class Phase:
    levels: list[str]
    threshold: float | None
    """The mean score that ends the phase. The last phase has none."""


@dataclass
class CurriculumProgress:
    """The whole state of a curriculum, as a checkpoint stores it."""

    phase: int = 0
    episodes: int = 0
    """The number of scored episodes in this phase, not counting review problems."""
    recent: list[float] = field(default_factory=list)
    """The latest scores among those episodes."""
    drawn: dict[str, int] = field(default_factory=dict)
    """The number of problems drawn so far, by level. Without phases, the only key is ""."""


class Curriculum:
    """Chooses the training problems. Without phases, it returns them in the task's order."""

    def __init__(self, task: Task, settings: CurriculumSettings, seed: int) -> None:
        self.phases = read_phases(settings.phases or (), task.levels)
        self.progress = CurriculumProgress()
        self._settings, self._seed = settings, seed
        levels: list[str | None] = [level for phase in self.phases for level in phase.levels] or [None]
        self._streams: dict[str | None, Iterator[Problem]] = {}
        for level in levels:
            next(task.problems("train", seed, level))  # This raises now if a level has no problems.
            self._streams[level] = task.problems("train", seed, level)

    def draw(self) -> Problem:
        if not self.phases:
            return self._next(None)
        number = sum(self.progress.drawn.values()) + 1
        levels = self.phases[self.progress.phase].levels
        passed = self.phases[: self.progress.phase]
        review_levels = [level for phase in passed for level in phase.levels if level not in levels]
        if review_levels and keyed_uniform(self._seed, "review", number) < self._settings.review:
            levels = review_levels
        return self._next(levels[keyed_seed(self._seed, "level", number) % len(levels)])

    def state(self) -> dict[str, Any]:
        return asdict(self.progress)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint. Call this before drawing any problem."""
        self.progress = progress = CurriculumProgress(**state)
        for level, stream in self._streams.items():
            self._streams[level] = islice(stream, progress.drawn.get(level or "", 0), None)

    def _next(self, level: str | None) -> Problem:
        self.progress.drawn[level or ""] = self.progress.drawn.get(level or "", 0) + 1
        return next(self._streams[level])

    def record(self, episodes: Sequence[Episode]) -> dict[str, float | None]:
        """Count a step's episodes, start the next phase at the threshold, and return the metrics."""
        if not self.phases:
            return {}
        progress, settings = self.progress, self._settings
        phase = self.phases[progress.phase]
        # Review problems do not count, because they are easier and would lift the mean over the threshold.
        scores = [
            e.score for e in episodes if e.score is not None and e.problem and e.problem.level in phase.levels
        ]
        progress.episodes += len(scores)
        progress.recent = (progress.recent + scores)[-settings.window :]
        mean = fmean(progress.recent) if progress.recent else None
        enough = progress.episodes >= max(settings.min_episodes, settings.window)
        if enough and mean is not None and phase.threshold is not None and mean >= phase.threshold:
            self.progress = CurriculumProgress(progress.phase + 1, drawn=progress.drawn)
        return {"curriculum/phase": progress.phase + 1, "curriculum/mean": mean}


def read_phases(texts: Sequence[str], levels: Sequence[str]) -> list[Phase]:
    """Parse phases of the form `level,level:threshold`. The last one has no threshold."""
    if texts and not levels:
        raise TextEnvError("A curriculum needs a task with levels, as in Task(levels=['easy', 'hard']).")
    phases = []
    for number, text in enumerate(texts, 1):
        names, colon, threshold = text.partition(":")
        try:
            if bool(colon) == (number == len(texts)):
                raise ValueError
            phases.append(Phase([n.strip() for n in names.split(",")], float(threshold) if colon else None))
        except ValueError:
            raise TextEnvError(
                f"The curriculum's phase '{text}' is wrong. Every phase except the last ends in the mean "
                "score that passes it, as in: --curriculum easy:0.6 easy,medium:0.8 hard"
            ) from None
        for name in phases[-1].levels:
            if name not in levels:
                raise unknown("level", name, levels)
    return phases
