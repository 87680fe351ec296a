"""Recognising a task's held-out problems in chat logs, which name no problem and so have only their text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from ...config.groups import RolloutSettings
from ...records.episode import Problem, Split
from ...rollout.runner import started
from ...tasks.data.chats.conversations import Conversation, Message
from ...tasks.data.identity import canonical, cells_of
from ...tasks.problems.listed import ListedQuestions
from ...tasks.task import EmptySplit, Task

Words = tuple[str, ...]
_WORD = re.compile(r"\d+(?:[.,]\d+)+|[\u3000-\u9fff]|[^\W\u3000-\u9fff]+|\S")
_FEWEST_PROBLEMS = 200  # A later `eval` plays this many by default, even if the run plays fewer.


class HeldOutTexts:
    """The text of each held-out row, and the opening that a simulation or a program makes of the problem."""

    def __init__(self, task: Task, settings: RolloutSettings, evaluated: Mapping[Split, int]) -> None:
        self._settings, self._evaluated = settings, evaluated
        self._texts = {
            words
            for member in task.members.values()
            for words in (*self._rows(member), *self._openings(member))
            if words
        }
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for words in self._texts:
            # A single word or number would turn up everywhere, so it counts only as a whole message.
            if len(words) > 1 or not (words[0].isalpha() or words[0].isdigit()):
                self._lengths[words[0]].add(len(words))

    def asked_in(self, messages: Sequence[Message]) -> bool:
        """A program may put its own words around a question, so any part of a message counts."""
        said = [_words(message["content"]) for message in messages if message["role"] == "user"]
        return not self._texts.isdisjoint(said) or any(
            words[start : start + length] in self._texts
            for words in (_said_by("user", messages), _said_by("system", messages))
            for start, word in enumerate(words)
            for length in self._lengths.get(word, ())
        )

    def _rows(self, task: Task) -> Iterator[Words]:
        if (questions := task.questions) is None:
            return
        if not questions.reader.shows_question and len(questions.columns) > 1:
            return  # No one cell says which problem a row is.
        if isinstance(questions, ListedQuestions):
            pairs = zip(questions.rows, questions.splits, strict=True)
            rows = (row for row, split in pairs if split != "train")
        else:
            rows = (questions.row(problem) for problem in self._first(task, "test", "validation"))
        column = "question" if questions.reader.shows_question else questions.columns[0]
        yield from (_words(cells_of(questions.reader.shown(row), [column]).get(column, "")) for row in rows)

    def _openings(self, task: Task) -> set[Words]:
        """An opening that training problems have too, such as "Your move.", gives nothing away."""
        if task.simulation is None:
            return set()
        problems = self._first(task, "test", "validation")
        if isinstance(rows := task.questions, ListedQuestions) and len(rows.columns) > 1:
            problems = [*rows.problems("test", 0, None), *rows.problems("validation", 0, None)]
        held_out = {self._opening(task, problem) for problem in problems}
        return held_out - {self._opening(task, problem) for problem in self._first(task, "train")}

    def _opening(self, task: Task, problem: Problem) -> Words:
        with started(task, problem, self._settings) as state:
            text = state.opening
        return _said_by("user", text.messages) if isinstance(text, Conversation) else _words(text)

    def _first(self, task: Task, *splits: Split) -> Iterable[Problem]:
        """Return the problems that an evaluation would play, each once."""
        problems = dict[Problem, None]()
        for split in splits:
            count = max(self._evaluated.get(split, 0), 0 if split == "validation" else _FEWEST_PROBLEMS)
            with suppress(EmptySplit):
                problems |= dict.fromkeys(islice(task.problems(split), count))
        return problems


def _words(text: str) -> Words:
    return tuple(_WORD.findall(canonical(text)))


def _said_by(role: str, messages: Sequence[Message]) -> Words:
    return _words("\n".join(message["content"] for message in messages if message["role"] == role))
