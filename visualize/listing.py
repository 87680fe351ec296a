"""Choosing, sorting and describing a run's episodes, for the browser and for printing alike."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from text_env import Entry, Run, TextEnvError, printable

from .tokens import Block, blocks_of, prompt_of

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_TERM = re.compile(r"(?<!\S)(?:reward\s*(<=|>=|<|>|=)\s*(\S*)|(end|error|tool):(\S*))")
ORDERS: dict[str, Callable[[Entry], Any]] = {
    "as played": lambda entry: 0,
    "best first": lambda entry: (entry.score is None, -(entry.score or 0)),
    "worst first": lambda entry: (entry.score is None, entry.score or 0),
    "by end": lambda entry: entry.end,
    "most errors": lambda entry: -entry.errors.total(),
}
NO_FINDINGS = "No findings: the run passes every check."
HEADER = f"{'step':>8} {'#':>3} {'reward':>8}  {'end':<14} {'turns':>5}  errors"


class Filter:
    """Terms such as `reward<0.5`, `end:answer`, `error:any` and `tool:search`. The rest is text to find."""

    def __init__(self, words: str) -> None:
        self._tests = [_test(*term) for term in _TERM.findall(words)]
        self._text = _TERM.sub("", words).strip()

    def entries(self, run: Run, names: Iterable[str]) -> Iterator[Entry]:
        for name in names:
            yield from (e for e in run.entries(name, self._text) if all(test(e) for test in self._tests))


@dataclass(frozen=True)
class Reader:
    run: Run

    def blocks(self, entry: Entry) -> list[Block]:
        episode = self.run.episode(entry)
        own = prompt_of(episode)
        return blocks_of(episode, next((other for other in self._prompts if other != own), own))

    def pairs(self, first: str = "before") -> list[tuple[Entry, Entry]]:
        """Each held-out problem at `first` and after training, the largest gain first."""
        if not {first, "after"} <= set(self.run.names):
            return []
        both = zip(self.run.entries(first), self.run.entries("after"), strict=False)
        pairs = ((a, b) for a, b in both if a.problem == b.problem)  # a resumed run may change its split
        return sorted(pairs, key=lambda pair: (pair[0].score or 0) - (pair[1].score or 0))

    @cached_property
    def _prompts(self) -> list[str]:
        """A few, to tell by comparison which lines every prompt has."""
        entries = [entry for name in self.run.names[:1] for entry in self.run.entries(name)[:9:2]]
        return [prompt_of(self.run.episode(entry)) for entry in entries]


def training(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.startswith("step-")]


def named(run: Run, step: str) -> str:
    """The file of episodes that `--step` means."""
    labels = run.labels
    names, wanted = list(labels), re.sub(r"(?<!\d)0+(?=\d)", "", step).replace("validation-", "val-")
    if step == "last" and names:
        return (training(names) or names)[-1]
    if (name := {label: own for own, label in labels.items()}.get(wanted.removeprefix("step-"))) is None:
        steps = f"steps 1 to {len(training(names))}" if training(names) else "no steps"
        others = [label for label in labels.values() if not label.isdecimal()]
        shown = ", ".join([steps, *others[:4], *["and more"] * (len(others) > 4)])
        raise TextEnvError(f"{run.path} has no episodes of step '{step}'. It has: {shown}.")
    return name


def row(entry: Entry) -> str:
    errors = ", ".join(f"{count} {kind}" for kind, count in entry.errors.items())
    return printable(
        f"{entry.label:>8} {entry.number:>3} {score(entry):>8}  {entry.end:<14} {entry.turns:>5}  {errors}"
    )


def score(entry: Entry) -> str:
    return (
        "unscored"
        if entry.score is None
        else f"{entry.score:.3f}"
        if abs(entry.score) < 1e3
        else f"{entry.score:.2g}"
    )


def labels(runs: Sequence[Run]) -> list[str]:
    """Their folders' names, or their paths where names repeat."""
    names = [run.path.resolve().name for run in runs]
    return [
        printable(name if names.count(name) == 1 else str(run.path))
        for name, run in zip(names, runs, strict=True)
    ]


def headline(run: Run) -> list[str]:
    """What was trained, and how it came out."""
    config = run.config
    options = "".join(f" {key}={value}" for key, value in (config.get("task_args") or {}).items())
    task, model = (
        re.split(r"[/\\]", str(config.get(key) or "?"))[-1] for key in ("task", "model_name_or_path")
    )
    algorithm = str(config.get("algorithm", "eval")).upper()
    lines = [f"{task if config.get('task') else 'A task'}{options}, {model}, {algorithm}"]
    summary = run.summary if run.finished else {}
    scores = [
        f"{name} {summary[name]['mean']:.3f}"
        for name in ("before", "warm", "after", "eval")
        if name in summary
    ]
    return [printable(line) for line in lines + [f"held out: {', '.join(scores)}"] * bool(scores)]


def _test(sign: str, number: str, field: str, value: str) -> Callable[[Entry], bool]:
    if field == "end":
        return lambda entry: entry.end.startswith(value)
    if field == "tool":
        return lambda entry: any(name == value for (name, _), _ in entry.calls)
    if field == "error":
        return lambda entry: any(value == "any" or kind.startswith(value) for kind in entry.errors)
    try:
        bound = float(number)
    except ValueError:
        raise TextEnvError(f"In the filter, reward{sign} must be followed by a number.") from None
    return lambda entry: entry.score is not None and _COMPARE[sign](entry.score, bound)
