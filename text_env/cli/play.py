"""`text-env play`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from rich.text import Text

from ..config.settings import PlaySettings
from ..console.display import Display
from ..dialects.line import Line
from ..errors import unknown
from ..formatting import printable
from ..rollout.players.person import PersonPlayer
from ..rollout.runner import Runner
from ..tasks.defaults import resolve
from .flags import Parser


def run(arguments: Sequence[str], description: str) -> None:
    parser = Parser("play", description)
    parser.add_argument("--seed", metavar="N", help="The seed that selects a training problem. [0]")
    parser.add_argument("--level", metavar="NAME", help="One of the task's levels, if it has any.")
    parser.add_common(PlaySettings, "task", "task_args", "max_turns", "tool_timeout", "tool_mode")
    flags = parser.parse(arguments)
    level = flags.pop("level", None)
    task, settings = resolve(PlaySettings, flags)
    if level is not None and level not in task.levels:
        raise unknown("level", level, task.levels)
    with suppress(ImportError):  # readline adds line editing, but not every platform has it.
        import_module("readline")
    display = Display()

    def ask() -> str:
        line = input("> ")
        if not sys.stdin.isatty():  # Piped input is not echoed by the terminal.
            display.say(line)
        return line

    person = PersonPlayer(ask, display.say)
    person.dialect = Line(task.answer_keyword)
    problem = next(task.problems("train", settings.seed, level))
    (episode,) = Runner.from_settings(task, settings, person).play(task, [problem], 0)
    if episode.end != "stopped" and episode.turns:
        person.show_results(episode.turns[-1])
    score = printable(episode.score_text), episode.histories[-1].reward_color
    display.console.print(Text.assemble("\nScore: ", score, f"  ended: {episode.end}"))
