"""A problem's hidden structure, and the text that is written from it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from .sector import LEVELS, Sector, Specialist, words_of

_AFFINITY_WEIGHT = 3
_DEPENDENCY_CHANCE, _PLANNED_CONFLICT_CHANCE, _CONFLICT_CHANCE = 0.6, 0.5, 0.8


@dataclass(frozen=True)
class Need:
    specialist: Specialist
    after: int | None
    """The need whose result this one works from."""
    wording: str


@dataclass(frozen=True)
class Job:
    level: str
    needs: dict[int, Need]
    """By number, from 1. The numbers do not give away the order."""
    conflicts: list[tuple[int, int]]
    """Needs whose results will contradict each other."""


def draw_job(sector: Sector, seed: int, level: str) -> Job:
    draw = random.Random(f"{seed} {level}")
    count = min(LEVELS.index(level) + 1, len(sector.specialists))
    planned = count >= 3 and sector.rivals and draw.random() < _PLANNED_CONFLICT_CHANCE
    chosen = [sector.specialists[name] for name in draw.choice(sector.rivals)] if planned else []
    while len(chosen) < count:
        free = [own for own in sector.specialists.values() if own not in chosen]
        chosen += draw.choices(
            free, [_AFFINITY_WEIGHT if level in own.complexity_affinity else 1 for own in free]
        )
    draw.shuffle(chosen)
    order, needs = draw.sample(range(1, count + 1), count), {}
    for at, (number, specialist) in enumerate(zip(order, chosen, strict=True)):
        after = draw.choice(order[:at]) if at and draw.random() < _DEPENDENCY_CHANCE else None
        needs[number] = Need(specialist, after, draw.choice(_wordings(sector, specialist)))
    needs, rivals = dict(sorted(needs.items())), [set(pair) for pair in sector.rivals]
    pairs = (p for p in combinations(needs, 2) if {needs[number].specialist.id for number in p} in rivals)
    return Job(level, needs, [pair for pair in pairs if draw.random() < _CONFLICT_CHANCE])


def text_of(sector: Sector, job: Job, brief: str = "", wordings: Sequence[str] = ()) -> str:
    """Whoever words the needs, their numbers and order are ours, so that the text agrees with the job."""
    lines = [f"{sector.name}. {brief or sector.wording[job.level]}", "Needs:"]
    for (number, need), wording in zip(
        job.needs.items(), wordings or [n.wording for n in job.needs.values()], strict=True
    ):
        lines.append(f"{number}. {wording}" + (f" (after {need.after})" if need.after else ""))
    return "\n".join(lines)


def names_of(*specialists: Specialist) -> re.Pattern[str]:
    """Matches their ids and roles, which no problem's text may give away."""
    names = sorted((name for own in specialists for name in (own.id, own.role)), key=len, reverse=True)
    return re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)", re.IGNORECASE)


def _wordings(sector: Sector, specialist: Specialist) -> list[str]:
    """The clauses of a description that fit no one else, or else all of it."""
    names, whole = names_of(*sector.specialists.values()), " ".join(specialist.description.split())
    others = [words_of(own.description) for own in sector.specialists.values() if own is not specialist]
    clauses = [
        own.rstrip(".") for own in re.split(r"; |(?<=[a-z]{4})\. (?=[A-Z])", whole) if not names.search(own)
    ]
    telling = [own for own in clauses if not any(words_of(own) <= words for words in others)]
    return [own[0].upper() + own[1:] for own in telling or [names.sub("…", whole)]]
