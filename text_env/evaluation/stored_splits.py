"""Giving a task the splits that a model was trained with, however its data has been edited since."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import TextEnvError, warn
from ..records.episode import Split
from ..runs import atomic
from ..runs.folder import CONFIG_FILE, Run, run_around
from ..runs.trained import SPLITS_FILE, config_of, file_of
from ..tasks.needs import is_known_by_name, is_other_task, needs_of
from ..tasks.problems.generated import GeneratedQuestions
from ..tasks.problems.listed import ListedQuestions, SplitRecord
from ..tasks.problems.splits import SPLIT_VERSION
from ..tasks.task import Task

_RECORDS = TypeAdapter(list[SplitRecord])
_HELD_OUT: tuple[Split, ...] = "validation", "test"
_FILES_COMPARED, _EPISODES_COMPARED = 4, 16


def task_config(task: Task) -> dict[str, Any]:
    """Return what a run's config.yaml says of its task."""
    definitions = {
        name or "": {"tools": member.tool_definitions, "is_program": member.has_program}
        for name, member in task.members.items()
    }
    return {
        "tools": task.tool_names,
        "tool_definitions": json.dumps(definitions, default=str),  # As text, a schema keeps its order.
        "wording": task.wording,
        "task_defaults": needs_of(task),
        "split_version": task.split_version,
        "rules_version": task.rules_version,
    }


def store_splits(task: Task, folder: Path) -> None:
    """Record the splits of the task's rows, and of any other data that the model was trained on earlier."""
    listed = (member.questions for member in task.members.values())
    records = [
        rows.record() for rows in listed if isinstance(rows, ListedQuestions) and not rows.has_first_splits
    ]
    if records := records + task.earlier_records:
        with atomic.writing(folder / SPLITS_FILE) as file:
            file.write_bytes(_RECORDS.dump_json(records))


def share_splits(run: Run) -> None:
    """Give the final model the run's record, because that model may be copied elsewhere."""
    if (run.path / SPLITS_FILE).is_file():
        atomic.link_file(run.path / SPLITS_FILE, run.final / SPLITS_FILE)


def keep_splits(
    task: Task, source: str | Path, task_args: Mapping[str, Any] | None = None, is_resumed: bool = False
) -> None:
    """Make the task follow the splits of a run or of a trained model. Any other model changes nothing.

    `task_args` is given if the run is resumed, evaluated or replayed. It then keeps its exact splits,
    and its rules for reading rows and rewards.
    """
    folder = run_around(Path(source))
    config = config_of(source) or (Run(folder).config if (folder / CONFIG_FILE).is_file() else {})
    if "wording" not in config:
        return
    if (version := config["split_version"]) not in range(1, SPLIT_VERSION + 1):
        raise TextEnvError(f"{source} has splits of version {version!r}, which this text-env does not know.")
    is_same = is_resumed or not is_other_task(config, task)
    is_own = is_same and task_args is not None
    has_same_options = is_own and task_args == config.get("task_args")
    is_named = is_known_by_name(config, task)
    records, followed = _read(file_of(folder if folder.is_dir() else source, SPLITS_FILE)), set[int]()
    for part in (task, *task.members.values()) if is_own else ():
        part.rules_version = config["rules_version"]
    positions = count()
    for name, member in task.members.items():
        rows = member.questions
        has_first_splits = version == 1 and (is_same or _was_played(rows, folder))
        task.split_version = 1 if has_first_splits else task.split_version
        if not isinstance(rows, ListedQuestions):
            if has_first_splits:
                member.questions = rows and rows.with_first_splits()
                member.seeded = replace(member.seeded, identify=None)
        elif records:
            found, index = _following(rows, records, next(positions), is_own)
            if found is None and has_same_options and (is_named or _looks_rewritten(rows, records)):
                raise _edited(source, "has none of the run's problems any more")
            followed |= set() if found is None else {index}
            member.questions = (found or rows).without(_trained_elsewhere(records, index), _HELD_OUT)
        elif has_first_splits:
            first = rows.with_first_splits()
            if has_same_options and not _agrees_with_episodes(first, name, folder):
                raise _edited(source, "has other columns, cells or another order of rows than the run had")
            member.questions = first if is_own else rows.following(first.record(), is_own=False)
        _report_withheld(rows, member.questions, source)
    task.earlier_records = [record for index, record in enumerate(records) if index not in followed]


def also_unseen_by(task: Task, model: str) -> None:
    """Leave out the held-out problems that a second model was trained on, so that a comparison is fair."""
    keep_splits(other := copy(task), model)
    for name, member in task.members.items():
        if (ours := member.questions) is not None and (theirs := other.members[name].questions) is not ours:
            member.questions = ours.unseen_by(theirs)  # type: ignore[arg-type]


def _read(file: Path | None) -> list[SplitRecord]:
    try:
        return _RECORDS.validate_json(file.read_bytes()) if file else []
    except ValidationError as error:
        raise TextEnvError(
            f"{file} is damaged: {error.errors()[0]['msg']}. Restore it from a copy."
        ) from None


def _following(
    rows: ListedQuestions, records: Sequence[SplitRecord], position: int, is_own: bool
) -> tuple[ListedQuestions | None, int]:
    """Follow the first record that has any of the rows. The one at the rows' own `position` comes first."""
    for index in sorted(range(len(records)), key=lambda index: index != position):
        if found := rows.following(records[index], is_own and index == position):
            return found, index
    return None, position


def _trained_elsewhere(records: Sequence[SplitRecord], followed: int) -> set[str]:
    """Return the identities that the model may have trained on in its other data sets.

    A row without a split counts, unless it was only left out because another task of the mix held it out.
    """
    held_out = {identity for record in records for identity in record.identities(*_HELD_OUT)}
    others = (record for index, record in enumerate(records) if index != followed)
    return set().union(*(r.identities("train") | (r.identities(None) - held_out) for r in others))


def _looks_rewritten(rows: ListedQuestions, records: Sequence[SplitRecord]) -> bool:
    """Return whether data that shares no problem with a run's still has as many rows."""
    return any(len(record.rows) == len(rows.rows) for record in records)


def _was_played(rows: ListedQuestions | GeneratedQuestions | None, folder: Path) -> bool:
    """Return whether a run's first episodes asked questions of this data, perhaps under another name."""
    if rows is None or not rows.reader.shows_question or not (folder / CONFIG_FILE).is_file():
        return False
    run = Run(folder)
    for episode in (e for name in run.names[:1] for e in islice(run.episodes(name), _EPISODES_COMPARED)):
        if episode.problem and episode.openings:
            with suppress(TextEnvError):  # A function of another task may refuse the problem's level.
                found = rows.find(episode.problem, episode.openings[0])
                if found and rows.row(found)["question"] == episode.openings[0]:
                    return True
    return False


def _agrees_with_episodes(rows: ListedQuestions, member: str | None, folder: Path) -> bool:
    """Version 1 recorded no splits, but each stored episode has its row's index and split."""
    if rows.reader.shows_question or not (folder / CONFIG_FILE).is_file():
        return True  # The split of a question depended on its text alone.
    run = Run(folder)
    problems = (entry.problem for name in run.names[:_FILES_COMPARED] for entry in run.entries(name))
    stored = [problem for problem in problems if problem and problem.task == member]
    return all((now := rows.find(problem)) and now.split == problem.split for problem in stored)


def _edited(source: str | Path, how: str) -> TextEnvError:
    return TextEnvError(
        f"The task's data {how}, so text-env cannot tell which rows {source} was trained on. Restore it. "
        "If the new data shares no problem with the old, name the model with --model_name_or_path instead."
    )


def _report_withheld(before: Any, after: Any, source: str | Path) -> None:
    count = after.splits.count(None) - before.splits.count(None) if isinstance(after, ListedQuestions) else 0
    if count > 0:
        warn(f"{count} held-out rows are not played, because {source} may have been trained on them.")
