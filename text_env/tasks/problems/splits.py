"""Which split a problem is in: the one that the data names, or else the one that its identity gives."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import TextEnvError
from ...records.episode import Split
from ..data.cells import is_blank
from ..data.table_row import column_key

SPLIT_VERSION = 2
"""The version of the rule. A run stores it, and `first_splits.py` has the rule of version 1."""
TEST_FRACTION, VALIDATION_FRACTION = 0.1, 0.05
_NAMES: dict[Split, re.Pattern[str]] = {
    "train": re.compile(r"train(ing|set)?([\W_\d].*)?"),
    "validation": re.compile(r"(val(id(ate|ation)?)?|dev(elopment)?|eval(uation)?)([\W_\d].*)?"),
    "test": re.compile(r"(test(ing|set|mini)?|h[eo]ld[\W_]?out)([\W_\d].*)?"),
}
_STRICTNESS: dict[Split, int] = {"train": 1, "validation": 2, "test": 3}


def split_at(draw: float) -> Split:
    """Return the split for a number that is uniform in [0, 1)."""
    return (
        "test"
        if draw < TEST_FRACTION
        else "validation"
        if draw < TEST_FRACTION + VALIDATION_FRACTION
        else "train"
    )


def hashed_split(identity: str) -> Split:
    """Copies of a problem share a split, and adding a row never moves another."""
    return split_at(int(identity, 16) / 16 ** len(identity))


def mark_of(row: Mapping[str, Any]) -> Any:
    """Return a row's `split` cell. verl's files keep it in `extra_info`."""
    if (mark := row.get("split")) is None and isinstance(row, dict):
        mark = next((cell for name, cell in row.items() if column_key(name) == "split"), None)
    if mark is None and isinstance(extra := row.get("extra_info"), Mapping):
        mark = extra.get("split")
    return mark


def named_split(mark: Any) -> Split | None:
    name = str(mark).strip().lower()
    return next((split for split, pattern in _NAMES.items() if pattern.fullmatch(name)), None)


def declared_splits(marks: Sequence[Any], places: Iterable[str]) -> list[Split] | None:
    """Return each row's split, if the data holds any row out. It may leave all the training rows blank."""
    named = {text: named_split(text) for text in set(map(str, marks))}
    if not set(named.values()) & {"validation", "test"}:
        return None
    marks_training = "train" in named.values()
    for mark, place in zip(marks, places, strict=True):
        if named[str(mark)] is None and (marks_training or not is_blank(mark)):
            raise TextEnvError(
                f"{place} must have a split of train, validation or test, as other rows do, "
                f"but has {mark!r:.40}."
            )
    return [named[str(mark)] or "train" for mark in marks]


def assign_splits(identities: Sequence[str], declared: Sequence[Split] | None) -> list[Split]:
    """Return each row's split. If the data puts copies of a problem in two splits, all are held out."""
    splits: dict[str, Split] = {}
    for identity, split in zip(identities, declared or map(hashed_split, identities), strict=True):
        splits[identity] = max(splits.get(identity, split), split, key=_STRICTNESS.__getitem__)
    if len(splits) < 2:
        raise TextEnvError(
            "`data` needs at least two different questions or rows, so that one can be held out."
        )
    if "test" not in splits.values():
        # With few rows, or with none marked `test`, the training rows that are nearest by hash are taken.
        spare = sorted(identity for identity, split in splits.items() if split == "train" or not declared)
        taken = [identity for identity in spare if hashed_split(identity) == "test"] or spare[:1]
        splits |= dict.fromkeys(taken[: len(spare) - 1], "test")
    if "train" not in splits.values() and not declared:
        splits[max(splits)] = "train"
    return [splits[identity] for identity in identities]
