"""Checks that the held-out problems are different from the training problems."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from ...formatting import counted
from ...records.episode import Problem
from ...tasks.problems.listed import ListedQuestions
from .repeats import trace
from .trial import Result, Trial

_HELD_OUT, _TRAINING, _SECONDS = 32, 512, 10
_MOST_REPEATED = 0.25  # A task with few possible problems repeats some by chance.


def check(trial: Trial) -> Iterator[Result]:
    questions = trial.task.questions
    if isinstance(questions, ListedQuestions):
        yield _describe(questions)
        if questions.reader.shows_question:
            return  # The model sees nothing but the text that identifies the problem.
    held_out, training = _fingerprints(trial, trial.problems("test", _HELD_OUT)), list[str]()
    problems, started = trial.problems("train", _TRAINING), time.monotonic()
    while len(training) < len(problems) and time.monotonic() - started < _SECONDS:
        training += _fingerprints(trial, problems[len(training) :][:_HELD_OUT])
    repeated = sum(fingerprint in training for fingerprint in held_out)
    text = (
        f"{repeated} of {len(held_out)} held-out problems look like one of {len(training)} training problems"
    )
    if repeated > _MOST_REPEATED * len(held_out):
        advice = (
            "Make more of each problem depend on the seed, or give the task"
            if not questions
            else "Give the task"
        )
        yield Result(
            "splits",
            "warning",
            f"{text}, so an evaluation may measure memorisation. {advice} an `identity`, which keeps "
            "equal problems in one split.",
        )
    else:
        yield Result("splits", "ok", f"{text}.")


def _fingerprints(trial: Trial, problems: Sequence[Problem]) -> list[str]:
    """Return, for each problem, everything that the probe and the task's last policy observe."""
    players = [trial.probe, *list(trial.policies.values())[-1:]]
    played = zip(*(trial.play(player, problems) for player in players), strict=True)
    return [repr([trace(episode) for episode in episodes]) for episodes in played]


def _describe(data: ListedQuestions) -> Result:
    """Say how the rows were taken, since the identity of a simulation's row is inferred from the data."""
    sizes = Counter(dict(zip(data.identities, data.splits, strict=True)).values())
    text = f"The {counted(len(data.rows), 'row')} hold {counted(sizes.total(), 'different problem')}"
    if not data.reader.shows_question and data.reader.identify is None:
        text += f", identified by {', '.join(data.columns)}"
    counts = ", ".join(f"{sizes[split]} {split}" for split in ("train", "validation", "test"))
    return Result("splits", "ok", f"{text}: {counts}.")
