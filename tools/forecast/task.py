"""The `forecast` task: its sources, options and default settings."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from text_env import Task, TextEnvError

from . import policies, sars, scoring, synthetic, texts
from .archive import Archive
from .cases import split_by_day
from .folder import Folder
from .simulation import Forecast

_CASES = 400
_USUAL = _HAIL, _HOURS, _OFFSET, _DISCUSSIONS = "hail of 2 inches or more", (6, 9, 12, 15, 18), 1, 3
Hours = Annotated[
    tuple[Annotated[int, Field(ge=0, le=23)], ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else str(value).split(",")),
]


def task(
    source: str = "synthetic",
    cases: Annotated[int, Field(ge=2, le=100_000)] = _CASES,
    outcomes: Path | None = None,
    event: str = _HAIL,
    model: str | None = None,
    hours: Hours = _HOURS,
    offset: Annotated[int, Field(ge=1, le=24)] = _OFFSET,
    discussions: Annotated[int, Field(ge=0)] = _DISCUSSIONS,
) -> Task:
    """Forecast the probability of large hail from a sounding.

    Args:
        source: synthetic, sars (real cases, downloaded once), or a folder of your own.
        cases: How many synthetic ones.
        outcomes: A folder's table of outcomes; by default its outcomes.csv.
        event: What a folder's outcomes record.
        model: Whose soundings to read, where a folder has several weather models'.
        hours: The UTC hours of such soundings to show.
        offset: Hours from the last of them to the forecast's time.
        discussions: How many of a case's latest discussions the judge reads.
    """
    if source in ("synthetic", "sars") and (
        outcomes or model or (event, hours, offset, discussions) != _USUAL
    ):
        raise TextEnvError(
            f"All options but source and cases describe a folder of your own, and not {source}."
        )
    if source != "synthetic" and cases != _CASES:
        raise TextEnvError(f"cases counts synthetic ones, and the source is {source}.")
    if source == "synthetic":
        found = [synthetic.invent(number) for number in range(cases)]
        preface = "This sounding is synthetic, and so is its hailstorm."
    elif source == "sars":
        loaded = sars.load()
        for reason in loaded.skipped:
            logging.getLogger(__name__).warning("Skipped a SARS profile: %s", reason)
        found, preface = loaded.cases, "This sounding was taken near a storm that produced hail."
    elif Path(source).is_dir():
        found = Folder(Path(source), model, hours, offset, discussions).cases(outcomes)
        preface = "There is one sounding."
    else:
        raise TextEnvError(f"source must be synthetic, sars or a folder, and {source} is no folder.")
    splits = split_by_day(found)
    archive = Archive([found[at] for at in splits["train"]])
    unknown = [case.name for case in found if case.outcome is None]
    return Task(
        simulation=partial(Forecast, found, archive, preface, event),
        splits=splits,
        instructions=texts.INSTRUCTIONS,
        answer_keyword=texts.KEYWORD,
        statistics=partial(scoring.statistics, found, archive.base_rate),
        needs_judge=bool(unknown) and f"{len(unknown)} cases have no outcome, such as {unknown[0]}",
        policies={
            "climatology": partial(policies.climatology, archive),
            "guess": policies.guess,
            "expert": partial(policies.expert, archive),
        },
        defaults={
            "dialect": "line",
            "max_new_tokens": 256,
            "max_tool_response": 4000,
            "tool_timeout": None,  # the first search for analogs computes every training case's indices
            "eval_episodes": len(splits["test"]),
            "judge_rubric": texts.RUBRIC,
            "judge_weight": 0.25,
        },
    )
