"""Scripted forecasters. They see only what a model would."""

import random
from collections.abc import Generator

from text_env import Call

from .archive import Archive
from .texts import KEYWORD, indices_in

Script = Generator[Call, str, str]


def climatology(archive: Archive, question: str) -> Script:
    """Always the training cases' rate."""
    yield from ()
    return _summary(archive.base_rate)


def guess(question: str) -> Script:
    """Fetches the hail indices and ignores them. Imitating it teaches an episode's form, and no skill."""
    indices = yield Call("get_hail_indices")
    return _summary(random.Random(indices).randrange(1, 10) / 10)


def expert(archive: Archive, question: str) -> Script:
    """A logistic fit to the training cases' hail indices."""
    indices = yield Call("get_hail_indices")
    return _summary(archive.probability(indices_in(indices)))


def _summary(probability: float) -> str:
    return f"{KEYWORD} The probability is {probability:.0%}."
