"""Loads, sorts and lists a run's episodes. All of the viewers share this code."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from text_env import Entry, Run, TextEnvError, printable
from text_env.formatting import counted

from .curves import MetricLines
from .tokens import Block, blocks_of, prompt_of

ORDERS: dict[str, Callable[[Entry], Any]] = {
    "as played": lambda entry: 0,
    "best first": lambda entry: (entry.score is None, -(entry.score or 0)),
    "worst first": lambda entry: (entry.score is None, entry.score or 0),
    "by end": lambda entry: entry.end,
    "most errors": lambda entry: -entry.errors.total(),
}
EVALUATIONS = {"before": "before training", "warm": "after the warm start", "after": "after training"}
"""A training run's held-out evaluations, and when each takes place."""
_SCOPES = {name: f"the evaluation {when}" for name, when in EVALUATIONS.items()} | {"eval": "the evaluation"}
HEADER = f"{'step':>8} {'#':>3} {'reward':>8}  {'end':<14} {'turns':>5}  errors"


@dataclass(frozen=True)
class Reader:
    """Loads a run's episodes for display."""

    run: Run

    def blocks(self, entry: Entry, with_tokens: bool = True) -> list[Block]:
        """Load an episode as blocks, separating the prompt lines that it shares with other episodes."""
        episode = self.run.episode(entry)
        prompt = prompt_of(episode)
        other = next((other for other in self._sample_prompts if other != prompt), prompt)
        return blocks_of(episode, other, with_tokens)

    def pairs(self, baseline: str = "before") -> list[tuple[Entry, Entry]]:
        """Pair each held-out problem's episode in the `baseline` evaluation with its episode after training.

        The pairs are sorted by gain in score, largest first. A pair with an unscored episode is last.
        """
        if not {baseline, "after"} <= set(self.run.names):
            return []
        both = zip(self.run.entries(baseline), self.run.entries("after"), strict=False)
        # The problems can differ, because a resumed run may evaluate on another split.
        pairs = ((a, b) for a, b in both if a.problem == b.problem)
        return by_gain(pairs)

    @cached_property
    def _sample_prompts(self) -> list[str]:
        """A few of the run's prompts. Comparing a prompt with them shows which lines all prompts share."""
        entries = [entry for name in self.run.names[:1] for entry in self.run.entries(name)[:9:2]]
        return [prompt_of(self.run.episode(entry)) for entry in entries]


def gain(pair: tuple[Entry, Entry]) -> float | None:
    earlier, later = (entry.score for entry in pair)
    return None if earlier is None or later is None else later - earlier


def by_gain(pairs: Iterable[tuple[Entry, Entry]], worst_first: bool = False) -> list[tuple[Entry, Entry]]:
    sign = 1 if worst_first else -1
    return sorted(pairs, key=lambda pair: (gain(pair) is None, sign * (gain(pair) or 0)))


def scope(names: Sequence[str]) -> str:
    """Describe the episode files that a search looks in. Several files are always the training steps."""
    if len(names) != 1:
        return f"all {len(names):,} training steps" if names else "the training steps, which the run lacks"
    kind, _, step = names[0].rpartition("-")
    if kind in ("step", "validation") and step.isdecimal():
        return f"{'the validation at ' * (kind == 'validation')}step {int(step)}"
    return printable(_SCOPES.get(names[0], names[0]))


def unstored(lines: MetricLines, names: Sequence[str]) -> str:
    """Say how many episodes of these steps the run left out, once it had reached `max_transcript_mb`."""
    steps = {name.removeprefix("step-").lstrip("0") for name in training_files(names)}
    partial = (line for line in lines if "episodes/stored" in line and str(line["step"]) in steps)
    count = round(sum(line["episodes"] - line["episodes/stored"] for line in partial))
    return f"The run did not store {counted(count, 'other episode')}." if count else ""


def training_files(names: Sequence[str]) -> list[str]:
    """Keep the names of the episode files that come from training steps, and drop the evaluations."""
    return [name for name in names if name.startswith("step-")]


def resolve_step(run: Run, step: str) -> str:
    """Return the name of the episode file that a value of `--step` refers to."""
    labels = run.labels
    names, wanted = list(labels), re.sub(r"(?<!\d)0+(?=\d)", "", step).replace("validation-", "val-")
    if step == "last" and names:
        return (training_files(names) or names)[-1]
    if (name := {label: file for file, label in labels.items()}.get(wanted.removeprefix("step-"))) is None:
        steps = f"steps 1 to {len(training_files(names))}" if training_files(names) else "no steps"
        others = [label for label in labels.values() if not label.isdecimal()]
        available = ", ".join([steps, *others[:4], *["and more"] * (len(others) > 4)])
        raise TextEnvError(f"{run.path} has no episodes for --step '{step}'. It has: {available}.")
    return name


def row(entry: Entry) -> str:
    """Format an episode as one row of the table under `HEADER`."""
    errors = ", ".join(f"{count} {kind}" for kind, count in entry.errors.items())
    score = format_score(entry)
    return printable(
        f"{entry.label:>8} {entry.number:>3} {score:>8}  {entry.end:<14} {entry.turns:>5}  {errors}"
    )


def format_score(entry: Entry) -> str:
    """It has two or more decimals, so that `reward=` in a filter finds what a list prints."""
    if entry.score is None:
        return "unscored"
    return format(
        entry.score, "z.3f" if abs(entry.score) < 1e3 else ".2f" if abs(entry.score) < 1e5 else ".2e"
    )


def run_labels(runs: Sequence[Run]) -> list[str]:
    """Return a label for each run: its folder's name, or its path if another run has the same name."""
    names = [run.path.resolve().name for run in runs]
    return [
        printable(name if names.count(name) == 1 else str(run.path))
        for name, run in zip(names, runs, strict=True)
    ]
