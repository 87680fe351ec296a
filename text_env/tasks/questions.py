"""The simulation that asks one question, and the sources of a task's rows."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import TextEnvError
from ..records.episode import Episode
from .data.cells import BadCell, as_text, as_text_or_json, is_blank
from .data.formats.arrow import rows_of_batch
from .data.rows import Row, RowReader
from .data.tables import locate, read_files, rows_of_frame
from .problems.generated import GeneratedQuestions
from .problems.listed import ListedQuestions
from .simulation import Score, Simulation

RewardFunction = Callable[[Episode, Row], Score]


@dataclass
class Question(Simulation):
    """A simulation without state, which asks one question and rewards the answer."""

    row: Row
    reward: RewardFunction

    def start(self, seed: int) -> str:
        return as_text(self.row["question"])

    def finish(self, episode: Episode) -> Score:
        return self.reward(episode, self.row)

    def for_judge(self) -> str:
        if is_blank(answer := self.row.get("answer")):
            return ""
        try:
            return f"The expected answer: {as_text_or_json(answer)}"
        except BadCell as error:
            raise TextEnvError(
                f"A judge cannot read the answer {answer!r:.80}, because it {error}."
            ) from None


def questions_from(
    data: Any, reader: RowReader, levels: Sequence[str], task_folder: Path
) -> ListedQuestions | GeneratedQuestions:
    """Return the questions for a task's `data` argument.

    A relative path is looked up in `task_folder` first, so that a task file works from any working directory.
    """
    if isinstance(data, str | os.PathLike):
        data = read_files(locate(data, task_folder), reader.names)
    elif isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        data = rows_of_frame(data)
    elif hasattr(data, "features") and hasattr(data, "__len__"):
        # This is a datasets.Dataset. It is read in batches, because reading single rows is slow.
        data = [row for batch in data.with_format("arrow").iter(10_000) for row in rows_of_batch(batch)]
    elif callable(data):
        return GeneratedQuestions(data, reader, levels)
    if not isinstance(data, Sequence):
        hint = (
            f" Choose one split, as in data[{next(iter(data))!r}]."
            if isinstance(data, Mapping) and data
            else ""
        )
        raise TextEnvError(
            "`data` must be a path, a datasets.Dataset, a pandas DataFrame, a list of rows, or a function "
            f"from a seed to a row, but is a {type(data).__name__}.{hint}"
        )
    return ListedQuestions(data, reader, levels)
