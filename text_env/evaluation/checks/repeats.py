"""Checks that a seed reproduces an episode, both in another process and while other episodes are running."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...config.settings import PlaySettings
from ...errors import TextEnvError
from ...records.episode import Episode
from ...rollout.characters.cast import StandIns
from ...tasks.defaults import resolve
from ..replay import contrast
from .trial import Result, Trial

Trace = list[list[Any]]
"""The events of one episode, each as a pair of a description and a value."""
_PROBLEMS = 4
_POLICY_TURN = "the policy's turn"
_RANDOMNESS_HINT = "Look for a global random generator, the clock, hash() or the order of a set"


def check(trial: Trial) -> Iterator[Result]:
    alone, process_checked = traces(trial, concurrently=False), None
    if trial.settings.task is None:
        yield Result(
            "process", "skipped", "Pass the task's file or name, so that another process can load it."
        )
    elif difference := _difference(alone, _traces_in_subprocess(trial), ("this process", "other process")):
        text = f"The same seed gives a different episode in another process. {_RANDOMNESS_HINT}."
        yield Result("process", "error", f"{text} It differs in {difference}")
        yield Result("state", "skipped", "This check needs reproducible episodes. Fix the error above first.")
        return
    else:
        process_checked = True
        yield Result("process", "ok", "A seed gives the same episode in another process.")
    if difference := _difference(alone, traces(trial, concurrently=True), ("alone", "concurrent")):
        hint = "Look for a class attribute, a global variable, random.seed() or a tool that keeps state"
        text = f"An episode changes when other episodes are played before it or concurrently. {hint}"
        text += "" if process_checked else f". {_RANDOMNESS_HINT}"
        yield Result("state", "error", f"{text}. It differs in {difference}")
    else:
        yield Result("state", "ok", "Episodes are the same when played alone and when played concurrently.")


def traces(trial: Trial, concurrently: bool) -> list[Trace]:
    """Trace the probe and every scripted policy. Concurrent episodes also start in reverse order.

    They are concurrent whatever `rollout_batch_size` is, as another command may use another value.
    """
    problems, step = trial.problems(count=_PROBLEMS), -1 if concurrently else 1
    played = (
        trial.play(player, problems[::step], at_once=_PROBLEMS if concurrently else 1)[::step]
        for player in (trial.probe, *trial.policies.values())
    )
    return list(
        json.loads(json.dumps([trace(episode) for batch in played for episode in batch], default=repr))
    )


def trace(episode: Episode) -> Trace:
    events: Trace = [["the opening text", episode.openings[0]]]
    for turn in episode.turns:
        events.append([_POLICY_TURN, turn.text])
        events += [
            [f"the result of {call.name}({call.arguments!r:.100})", call.result] for call in turn.calls
        ]
        events.append(["what after_turn added", turn.note])
    events += [["the text of a new context", opening] for opening in episode.openings[1:]]
    if any(turn.request for turn in episode.turns):  # A program's parallel requests arrive in any order.
        events[0][0] = "the text of a new context"
        events.sort(key=lambda event: (event[0] != _POLICY_TURN, str(event)))
    return [*events, ["the rewards", [(reward.name, round(reward.value, 9)) for reward in episode.rewards]]]


def _difference(first: list[Trace], second: list[Trace], labels: tuple[str, str]) -> str | None:
    for first_trace, second_trace in zip(first, second, strict=False):
        for event, other_event in zip_longest(first_trace, second_trace, fillvalue=["the length", None]):
            if event != other_event and event[0] == other_event[0] == _POLICY_TURN:
                break  # A policy may be random. Once its turns differ, later events cannot be compared.
            if event != other_event:
                return contrast(str(event[0]), event[1], other_event[1], labels=labels)
    return None


def _traces_in_subprocess(trial: Trial) -> list[Trace]:
    """Return the traces from a process with another hash seed, which exposes any use of a set's order."""
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "exchange.json")  # We cannot use standard output, because a task may print.
        file.write_text(
            json.dumps([trial.settings.to_flat(mode="json"), trial.member, trial.cast.replies]),
            encoding="utf-8",
        )
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(file)],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if process.returncode:
            cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise TextEnvError(f"The task fails in another process: {cause}")
        return list(json.loads(file.read_bytes()))


if __name__ == "__main__":
    exchange_file = Path(sys.argv[1])
    flat_settings, member, replies = json.loads(exchange_file.read_bytes())
    loaded_task, loaded_settings = resolve(PlaySettings, flat_settings)
    subprocess_trial = Trial(loaded_task.members[member], loaded_settings, _PROBLEMS, cast=StandIns(replies))
    exchange_file.write_text(json.dumps(traces(subprocess_trial, concurrently=False)), encoding="utf-8")
