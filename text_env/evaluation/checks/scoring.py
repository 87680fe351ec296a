"""Checks that the score means what the task's author expects: what it adds up, and what it compares."""

from collections.abc import Iterator, Sequence

from ...console.evaluation import sum_notice
from ...records.episode import Episode, Problem
from ...tasks.rewards.answers import BuiltinReward
from ...tasks.task import Task
from .trial import Result

_LONGEST_ANSWER = 200  # In characters.


def check_sum(episodes: Sequence[Episode]) -> Iterator[Result]:
    """Report that several rewards are added."""
    if notice := sum_notice(dict.fromkeys(name for episode in episodes for name in episode.components)):
        yield Result("rewards", "ok", notice)


def check_answers(task: Task, problems: Sequence[Problem]) -> Iterator[Result]:
    """Warn if a built-in reward would need the model to reproduce a whole worked solution."""
    if task.questions is None or not isinstance(task.reward, BuiltinReward):
        return
    answers = [task.reward.example(task.questions.row(problem)) for problem in problems]
    long = [answer for answer in answers if "\n" in answer or len(answer) > _LONGEST_ANSWER]
    if len(long) > len(answers) / 2:
        yield Result(
            "rewards",
            "warning",
            f"{len(long)} of {len(answers)} answers are long or have several lines, and the reward needs the "
            f"whole text, as in {long[0]!r:.80}. Keep only the final answer, end each solution with a line "
            'such as "#### 72", or pass reward="math" for answers in \\boxed{}.',
        )
