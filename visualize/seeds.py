"""Groups runs that differ only in their seed, and compares the held-out scores of such groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, variance
from typing import Any

from text_env import Run

from .listing import run_labels

# These settings say where a run is kept and how it is logged. They do not change what it learns.
INCIDENTAL = {
    *("seed", "output_dir", "working_directory", "versions", "device", "num_threads", "report_to"),
    *("max_transcript_mb", "save_steps", "save_minutes", "save_total_limit"),
}
# With another value for one of these, a score has another meaning.
_SCORING = "task_args", "task_hash", "judge_model", "judge_rubric", "judge_weight"
Scores = list[dict[Any, float]]
"""For each seed, its score on each problem."""


@dataclass(frozen=True)
class SeedGroup:
    """One or more runs with the same settings, each with another seed."""

    runs: list[Run]
    run_labels: list[str]

    @property
    def label(self) -> str:
        count = len(self.runs)
        if count == 1:
            return self.run_labels[0]
        names = self.run_labels if count <= 3 else [self.run_labels[0], "…", self.run_labels[-1]]
        return f"{', '.join(names)} ({count} seeds)"

    @cached_property
    def scores(self) -> Scores:
        """For each finished run that was evaluated, its held-out score on each problem."""
        return [problem_scores(run, "after") for run in self.runs if run.finished and "after" in run.names]

    @cached_property
    def steps(self) -> list[int]:
        return [lines[-1]["step"] if (lines := run.metrics) else 0 for run in self.runs]

    @property
    def early_ends(self) -> list[str]:
        """Name the seeds that the later part of the group's curves lacks."""
        pairs = zip(self.run_labels, self.steps, strict=True)
        return [f"{label} ends at step {step:,}" for label, step in pairs if step < max(self.steps)]

    @property
    def scoring(self) -> list[Any]:
        config = self.runs[0].config
        cast = (config.get("characters") or {}) | (config.get("eval_characters") or {})
        others = {name: player for name, player in cast.items() if player not in ("policy", "start")}
        # A task that was given in Python has no name.
        return [
            others,
            config.get("task") or config.get("tools"),
            *(config.get(key) or None for key in _SCORING),
        ]


def seed_groups(runs: Sequence[Run]) -> list[SeedGroup]:
    """Group the runs, in the order given. A repeat of a seed is no new sample, so it starts another group."""
    groups: list[tuple[dict[str, Any], set[Any], SeedGroup]] = []
    for run, label in zip(runs, run_labels(runs), strict=True):
        config = run.config
        settings = {key: value for key, value in config.items() if key not in INCIDENTAL}
        match = next((g for g in groups if g[0] == settings and config.get("seed") not in g[1]), None)
        if match is None:
            groups.append(match := (settings, set(), SeedGroup([], [])))
        _, seeds, group = match
        seeds.add(config.get("seed"))
        group.runs.append(run)
        group.run_labels.append(label)
    return [group for _, _, group in groups]


def comparisons(groups: Sequence[SeedGroup]) -> list[str]:
    """Describe the difference between each two groups of several seeds."""
    repeated = [group for group in groups if len(group.runs) > 1]
    return [
        f"{second.label} minus {first.label}: {_describe(first, second)}"
        for first, second in combinations(repeated, 2)
    ]


def difference(
    first: list[list[float]], second: list[list[float]], tasks: Sequence[Any] | None = None
) -> tuple[float, float]:
    """Return the mean of `second - first`, and half the width of its 95% interval.

    Each argument has a row for each seed, and a column for each problem. Other seeds and other problems would
    both give another result, so we add their variances, with Welch's degrees of freedom. That counts the
    noise of single episodes twice, which makes the interval somewhat too wide.

    With one row, only the problems count. For a mix, `tasks` has the task of each column. The tasks get equal
    shares, as in a run's own score.
    """
    from scipy.special import stdtrit

    def by_task(row: list[float]) -> list[list[float]]:
        parts = defaultdict(list)
        for task, value in zip(tasks or [None] * len(row), row, strict=True):
            parts[task].append(value)
        return list(parts.values())

    def score(row: list[float]) -> float:
        return fmean(map(fmean, by_task(row)))

    by_problem = [fmean(b) - fmean(a) for a, b in zip(_columns(first), _columns(second), strict=True)]
    gains = by_task(by_problem)
    samples = [list(map(score, rows)) for rows in (first, second) if len(rows) > 1]
    samples += [[gain / len(gains) for gain in part] for part in gains]
    parts = [(variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    total, size = sum(part for part, _ in parts), max(abs(x) for row in first + second for x in row)
    if math.sqrt(total) <= 1e-9 * size:
        # Allow the share of other results that the problems could have missed.
        missed = math.hypot(*(1 - 0.025 ** (1 / len(part)) for part in gains)) / len(gains)
        return score(by_problem), missed * max(size, 1.0)
    freedom = 1 / sum((part / total) ** 2 / count for part, count in parts)
    return score(by_problem), float(stdtrit(freedom, 0.975)) * math.sqrt(total)


def shared_problems(seeds: Scores) -> list[Any]:
    """Return the problems on which every seed has a score."""
    return [problem for problem in (seeds[0] if seeds else ()) if all(problem in scores for scores in seeds)]


def paired_difference(first: Scores, second: Scores) -> tuple[float, float, int] | None:
    """Return `difference` over the problems that all seeds share, and their number, if it suffices."""
    every = first + second
    shared = shared_problems(every)
    counts = Counter(members := [task for task, _ in shared])
    if not shared or any(counts[task] < 2 for scores in every for task, _ in scores):
        return None
    tables = [[[scores[problem] for problem in shared] for scores in seeds] for seeds in (first, second)]
    return *difference(tables[0], tables[1], members), len(shared)


def _describe(first: SeedGroup, second: SeedGroup) -> str:
    if min(len(first.scores), len(second.scores)) < 2:
        return "each group needs two finished runs with a held-out evaluation."
    if first.scoring != second.scoring or not (paired := paired_difference(first.scores, second.scores)):
        return "they cannot be compared, because their tasks, judges, characters or held-out problems differ."
    mean, half, problems = paired
    return (
        f"{mean:+z.3f} in held-out score (95% interval {mean - half:+z.3f} to {mean + half:+z.3f}), over "
        f"{len(second.scores)} and {len(first.scores)} seeds and {problems} problems."
        + " The interval includes 0, so these runs do not show a difference."
        * (abs(mean) <= half)
    )


def _columns(rows: list[list[float]]) -> list[tuple[float, ...]]:
    return list(zip(*rows, strict=True))


def problem_scores(run: Run, name: str) -> dict[Any, float]:
    """Copies of a problem count once. Each key is a pair, which begins with the problem's task."""
    scores = defaultdict(list)
    for entry in run.entries(name):
        if entry.problem and entry.score is not None:
            scores[entry.problem.key].append(entry.score)
    return {problem: fmean(values) for problem, values in scores.items()}
