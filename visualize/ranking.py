"""The table that compares runs. The terminal prints it, and the report opens with it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from text_env import Run, printable
from text_env.formatting import format_estimate
from text_env.runs.entries import step_name, step_of

from .seeds import INCIDENTAL, Scores, SeedGroup, paired_difference, problem_scores, shared_problems
from .verdict import model_name

# These follow from other settings, or are no settings at all.
_DERIVED = {
    *("format_version", "wording", "task_defaults", "tools", "tool_definitions", "task_hash"),
    *("base_fingerprint", "base_revision", "split_version", "rules_version"),
}
_LONGEST_VALUE, _MOST_SETTINGS = 40, 6
_FIRST = "task", "task_args", "model_name_or_path", "algorithm", "learning_rate"


@dataclass(frozen=True)
class Ranking:
    columns: list[str]
    rows: list[list[str]]
    """The best comes first."""
    notes: list[str]


@dataclass(frozen=True)
class _Result:
    """A group's score on one split."""

    scores: Scores
    estimate: dict[str, Any]
    notes: list[str]


def ranking(groups: Sequence[SeedGroup]) -> Ranking:
    """Rank by validation, unless more of the groups have test scores."""
    by_split = {split: [_result(group, split) for group in groups] for split in ("validation", "test")}
    split = max(by_split, key=lambda split: sum(map(bool, by_split[split])))
    results = by_split[split]
    scored = [(group, result) for group, result in zip(groups, results, strict=True) if result]
    other = "test" if split == "validation" else "validation"
    elsewhere = [
        g for g, own, theirs in zip(groups, results, by_split[other], strict=True) if theirs and not own
    ]
    is_comparable = all(group.scoring == scored[0][0].scoring for group, _ in scored)
    every = [scores for _, result in scored for scores in result.scores]
    shared = dict.fromkeys(shared_problems(every), 0.0)
    rows = list(zip(groups, _differing_settings(groups), results, strict=True))
    if is_comparable:
        rows.sort(key=lambda row: -_score_on(shared, row[2]) if row[2] else float("inf"))
    best = rows[0][2] if is_comparable else None
    cells = [
        [
            group.label,
            settings,
            _steps(group),
            _text(result.estimate) if result else "none",
            _behind(result, best),
        ]
        for group, settings, result in rows
    ]
    notes = [
        _basis(split, bool(scored), is_comparable),
        *(note for _, result in scored for note in result.notes),
    ]
    notes += [f"{group.label} has only a {other} score." for group in elsewhere]
    if is_comparable and len(shared) > 1 and any(len(scores) > len(shared) for scores in every):
        notes.append(
            f"The runs have different problems. Their order rests on the {len(shared):,} that all share."
        )
    if scored:
        notes.append("The brackets hold 95% intervals.")
    if any(len(result.scores) == 1 for _, result in scored):
        notes[-1] += " With one seed, they allow for other problems, but not for luck in training."
    return Ranking(["run", "settings", "steps", f"{split} score", "minus the best"], cells, notes)


def _score_on(shared: dict[Any, float], result: _Result) -> float:
    paired = paired_difference([shared], result.scores)
    return paired[0] if paired else float(result.estimate["mean"])


def _basis(split: str, has_scores: bool, is_comparable: bool) -> str:
    if not has_scores:
        return "No run has a held-out score yet. To rank runs while they train, pass --eval_steps."
    if not is_comparable:
        return "The runs are not ranked, because their tasks, judges or characters differ."
    if split == "validation":
        return "The runs are ranked by validation."
    return (
        "The runs are ranked by test scores, because not all of them have a validation score. The best one's "
        "test score is then too high. To choose among runs, train with --eval_steps."
    )


def _result(group: SeedGroup, split: str) -> _Result | None:
    """A seed that has not finished counts only if none has."""
    runs = list(zip(group.runs, group.run_labels, strict=True))
    found = {label: pair for run, label in runs if (pair := _evaluation(run, split))}
    finished = {label: found[label] for run, label in runs if run.finished and label in found}
    if not (counted := finished or found):
        return None
    files = [(run, counted[label][0]) for run, label in runs if label in counted]
    scores = [problem_scores(run, name) if run.file(name).exists() else {} for run, name in files]
    notes = [
        f"{label} {'has not finished' if label in found else 'has no score'}, so its group's score omits it."
        for _, label in runs
        if label not in counted
    ]
    notes += [
        f"{label} has not finished, so its latest validation counts." for label in counted if not finished
    ]
    for (run, label), steps in zip(runs, group.steps, strict=True):
        if label in finished and (step := step_of(finished[label][0])) < run.summary.get("final_step", steps):
            notes.append(f"{label} was last validated at step {step:,}, before its final model.")
    if len(counted) == 1:
        return _Result(scores, next(iter(counted.values()))[1], notes)
    if paired := paired_difference([dict.fromkeys(scores[0], 0.0)], scores):
        return _Result(scores, _estimate(*paired[:2]), notes)
    return _Result(
        scores, {"mean": fmean(estimate["mean"] for _, estimate in counted.values()), "ci95": None}, notes
    )


def _evaluation(run: Run, split: str) -> tuple[str, dict[str, Any]] | None:
    """Return the file of episodes that scores a run's final model on a split, and the run's own estimate."""
    summary = run.summary if run.finished else {}
    for name in "eval", "after":
        if (summary.get(name) or {}).get("mean") is not None and run.config.get(
            "eval_split", "test"
        ) == split:
            return name, {"ci95": None} | summary[name]
    last = summary.get("final_step", float("inf"))
    lines = [line for line in run.metrics if line.get("validation/mean") is not None and line["step"] <= last]
    if split != "validation" or not lines:
        return None
    mean, low, high = (lines[-1].get(f"validation/{key}") for key in ("mean", "low", "high"))
    return step_name(lines[-1]["step"], split), {"mean": mean, "ci95": None if low is None else (low, high)}


def _behind(result: _Result | None, best: _Result | None) -> str:
    if result is None or best is None:
        return ""
    if result is best:
        return "best"
    if not (paired := paired_difference(best.scores, result.scores)):
        return "its problems differ"
    mean, half, _ = paired
    return _text(_estimate(mean, half), "+") + ", may be as good" * (abs(mean) <= half)


def _estimate(mean: float, half: float) -> dict[str, Any]:
    return {"mean": mean, "ci95": (mean - half, mean + half)}


def _text(estimate: dict[str, Any], sign: str = "") -> str:
    text = format_estimate(estimate, sign)
    return text.replace("95% interval ", "") if estimate["ci95"] else text.partition(" ")[0]


def _steps(group: SeedGroup) -> str:
    return " to ".join(f"{step:,}" for step in sorted({min(group.steps), max(group.steps)}))


def _differing_settings(groups: Sequence[SeedGroup]) -> list[str]:
    """A setting that a run lacks, as one from an earlier release may, is no difference."""
    configs, values = [group.runs[0].shareable_config for group in groups], defaultdict(set)
    for key, value in (pair for config in configs for pair in config.items()):
        values[key].add(repr(value))
    keys = [key for key in values if len(values[key]) > 1 and key not in INCIDENTAL | _DERIVED]
    shown, rest = list[str](), len(keys) - _MOST_SETTINGS

    def worth(key: str) -> tuple[int, bool]:
        """The settings that tell the most rows apart come first."""
        return len({repr([config.get(name) for name in (*shown, key)]) for config in configs}), key in _FIRST

    for _ in keys[:_MOST_SETTINGS]:
        shown.append(max((key for key in keys if key not in shown), key=worth))
    lists = ([f"{key}={_shown(key, config[key])}" for key in shown if key in config] for config in configs)
    return [", ".join(parts + [f"and {rest} more"] * (rest > 0)) for parts in lists]


def _shown(key: str, value: Any) -> str:
    if value and key in ("model_name_or_path", "teacher_model"):
        return printable(model_name(value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return printable(text if len(text) <= _LONGEST_VALUE else f"…{text[1 - _LONGEST_VALUE :]}")
