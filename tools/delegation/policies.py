"""Scripted orchestrators. They see only what a model would."""

import random
import re
from collections.abc import Callable, Generator
from typing import Any

from text_env import Call

from .sector import words_of

Script = Generator[Any, Any, None]
_NEED = re.compile(r"^(\d)\. (.*?)(?: \(after (\d)\))?$", re.MULTILINE)
_SPECIALIST = re.compile(r"^(.+?) \(.*?\): (.*)$", re.MULTILINE)
_RETRIES, _NOVICE_IS_RIGHT = 4, 0.4


def idle(job: str) -> Script:
    yield Call("finish_job")


def everyone(job: str) -> Script:
    """Asks every specialist about every need at once, until it is met, and mediates."""
    fields = dict(_SPECIALIST.findall((yield Call("list_specialists"))))
    yield from _in_order(job, lambda wording: list(fields))


def expert(job: str) -> Script:
    """Gives each need to the specialist whose field shares most of its words."""
    fields = dict(_SPECIALIST.findall((yield Call("list_specialists"))))
    yield from _in_order(job, lambda wording: [_nearest(wording, fields)])


def novice(job: str) -> Script:
    """Knows the routine, but picks the right specialist less than half the time. A start for RL."""
    fields, draw = dict(_SPECIALIST.findall((yield Call("list_specialists")))), random.Random(job)

    def pick(wording: str) -> list[str]:
        return [_nearest(wording, fields) if draw.random() < _NOVICE_IS_RIGHT else draw.choice(list(fields))]

    yield from _in_order(job, pick)


def _in_order(job: str, pick: Callable[[str], list[str]]) -> Script:
    """Each turn, all the needs that can start, and the conflicts that have arisen."""
    waiting = {int(number): (wording, int(after or 0)) for number, wording, after in _NEED.findall(job)}
    done, follow_ups = {0}, list[Call]()
    tries = dict.fromkeys(waiting, 0)
    while True:
        calls, follow_ups = follow_ups, []
        for need, (wording, after) in list(waiting.items()):
            if after in done:
                del waiting[need]
                calls += [Call("delegate", {"need": need, "specialist": own}) for own in pick(wording)]
        if not calls:
            break
        for call, result in zip(calls, (yield calls), strict=False):
            assert isinstance(call.arguments, dict)
            need = call.arguments["need"]
            if result.startswith("Done"):
                done.add(need)
                others = re.findall(r"need (\d)", result)
                follow_ups += [Call("mediate", {"need": need, "other": int(other)}) for other in others]
            elif result in ("Failed.", "Timed out.") and tries[need] < _RETRIES:
                tries[need] += 1
                alone = (
                    sum(isinstance(own.arguments, dict) and own.arguments["need"] == need for own in calls)
                    == 1
                )
                follow_ups.append(Call("retry", {"need": need}) if alone else call)
    yield Call("finish_job")


def _nearest(wording: str, fields: dict[str, str]) -> str:
    return max(fields, key=lambda name: len(words_of(wording) & words_of(fields[name])))
