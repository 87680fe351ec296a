"""Tasks made of questions and answers: their splits, their episode and their default reward."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ..episode import Episode, Split
from ..errors import TextEnvError, users_code
from ..seeds import keyed_seed, keyed_uniform
from .simulation import Score, Simulation

Row = Mapping[str, Any]
RewardFunction = Callable[[Episode, Row], Score]
ANSWER_PREFIX = "Result="
_TEST_SHARE, _VALIDATION_SHARE = 0.1, 0.05
_PATIENCE = 2000  # draws without a usable question, after which a generator is taken to have no more


def exact_match(episode: Episode, row: Row) -> float:
    """1 where the episode submits `Result=` and the row's answer, and nothing after it."""
    _, prefix, answer = (episode.answer or "").rpartition(ANSWER_PREFIX)
    return float(bool(prefix) and answer.strip() == str(row["answer"]).strip())


def split_of(question: str) -> Split:
    """Decided by the text alone, so duplicates stay together and new rows move no old one."""
    draw = keyed_uniform(question.strip())
    return (
        "test" if draw < _TEST_SHARE else "validation" if draw < _TEST_SHARE + _VALIDATION_SHARE else "train"
    )


class ListedQuestions:
    """A problem's seed is its row's index."""

    def __init__(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        self.rows = [_checked(row, columns, f"data[{index}]") for index, row in enumerate(rows)]
        splits = {_question(row): split_of(_question(row)) for row in self.rows}
        if len(splits) < 2:
            raise TextEnvError("`data` needs at least two different questions, so that one can be held out.")
        # A handful of rows may all fall on one side; the nearest question then crosses over.
        if "test" not in splits.values():
            splits[min(splits, key=keyed_uniform)] = "test"
        if "train" not in splits.values():
            splits[max(splits, key=keyed_uniform)] = "train"
        self._indices: dict[Split, list[int]] = {"train": [], "validation": [], "test": []}
        for index, row in enumerate(self.rows):
            self._indices[splits[_question(row)]].append(index)

    def row(self, seed: int) -> Row:
        return self.rows[seed]

    def seeds(self, split: Split, order: int) -> Iterator[int]:
        indices = self._indices[split]
        return iter(random.Random(order).sample(indices, len(indices)))


class GeneratedQuestions:
    """Rows from a function of a seed. Two seeds may give one question, so the question decides the split."""

    def __init__(self, generate: Callable[[int], Row], columns: Sequence[str]) -> None:
        self._generate = generate
        self._columns = columns

    def row(self, seed: int) -> Row:
        with users_code(f"data({seed})"):
            return _checked(self._generate(seed), self._columns, f"data({seed})")

    def seeds(self, split: Split, order: int) -> Iterator[int]:
        seen: set[int] = set()
        last_new = 0
        for draw in count():
            if draw - last_new > _PATIENCE:
                return
            seed = keyed_seed(order, draw) % 2**31
            question = _question(self.row(seed))
            if split_of(question) == split and keyed_seed(question) not in seen:
                if _question(self.row(seed)) != question:  # the splits would leak into each other
                    raise TextEnvError(
                        f"data({seed}) gave two different questions. It must depend on its seed alone: "
                        "draw from random.Random(seed)."
                    )
                seen.add(keyed_seed(question))
                last_new = draw
                yield seed


@dataclass
class Question(Simulation):
    """An episode with no state: one question, and a reward for the answer."""

    row: Row
    reward: RewardFunction

    def start(self, seed: int) -> str:
        return str(self.row["question"])

    def finish(self, episode: Episode) -> Score:
        return self.reward(episode, self.row)

    def for_judge(self) -> str:
        return "" if self.row.get("answer") in (None, "") else f"The expected answer: {self.row['answer']}"


def _question(row: Row) -> str:
    return str(row["question"]).strip()


def _checked(row: Any, columns: Sequence[str], place: str) -> Row:
    if not isinstance(row, Mapping):
        raise TextEnvError(f"{place} must be a dict with {' and '.join(columns)}, but is {row!r:.80}.")
    for column in columns:
        if row.get(column) is None or not str(row[column]).strip():
            raise TextEnvError(f"{place} has no '{column}'. Its keys are: {', '.join(map(str, row))}.")
    return row
