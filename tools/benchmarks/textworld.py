"""The `textworld` task: text adventures that TextWorld (Côté et al. 2018) generates."""

import hashlib
import json
import re
import tempfile
from collections.abc import Generator
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Annotated, Any

from filelock import FileLock
from pydantic import Field

from text_env import BadArguments, Call, Episode, Outcome, Simulation, Task, tool

from ..extras import cache_folder, require

Count = Annotated[int, Field(ge=1, le=100)]
INSTRUCTIONS = "Play the text adventure, one command at a time, until you have done what it asks."
_VERBS = "go take open close lock unlock put insert drop eat look examine inventory"
# The game also knows commands that write files or print its state, and can run several in one line.
_COMMAND = re.compile(rf"(?!.*\bthen\b)(?:{_VERBS.replace(' ', '|')})(?: [\w '-]{{1,120}})?", re.ASCII)
_HELD_OUT_SEEDS = {"validation": range(10**6, 10**6 + 64), "test": range(2 * 10**6, 2 * 10**6 + 100)}
_LIBRARY = Lock()  # TextWorld's parsers are not thread-safe.


def task(
    rooms: Count = 2,
    objects: Count = 3,
    quest_length: Count = 4,
    games: Annotated[int, Field(ge=1, le=10**6)] = 500,
) -> Task:
    """Complete a quest in a text adventure. The score is 1 for a win.

    Args:
        rooms: The number of rooms.
        objects: The smallest number of objects.
        quest_length: The number of commands that the quest needs.
        games: The number of training games. Each is compiled when it is first played, and is then cached.
    """
    textworld = require("textworld", "textworld")
    folder = cache_folder(f"textworld-{version('textworld')}/w{rooms}-o{objects}-q{quest_length}")

    def compiled(seed: int) -> Path:
        with FileLock(folder / f"{seed}.lock"):
            if not (file := folder / f"{seed}.z8").exists():
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    options = textworld.GameOptions()
                    options.seeds, options.path = seed, str(Path(scratch, file.name))
                    options.nb_rooms, options.nb_objects, options.quest_length = rooms, objects, quest_length
                    made = Path(textworld.make(options)[0])
                    made.with_suffix(".json").replace(file.with_suffix(".json"))
                    made.replace(file)
        return file

    def solution_file(opening: str) -> Path:
        return folder / f"{hashlib.sha256(opening.encode()).hexdigest()[:32]}.solution"

    class Adventure(Simulation):
        game: Any = None
        has_won = False

        def start(self, seed: int) -> str:
            with _LIBRARY:
                wanted = textworld.EnvInfos(
                    won=True, objective=True, description=True, extras=["walkthrough"]
                )
                self.game = textworld.start(str(compiled(seed)), request_infos=wanted)
                state = self.game.reset()
            opening = f"{state.objective}\n{_tidied(state.description)}\n"
            if not (file := solution_file(opening)).exists():
                file.write_text(json.dumps(state["extra.walkthrough"]), encoding="utf-8")
            return opening

        @tool
        def command(self, text: str) -> Outcome:
            if not _COMMAND.fullmatch(text := text.strip().rstrip(".").lower()):
                raise BadArguments(f"Write one command that starts with one of: {_VERBS}.")
            with _LIBRARY:
                state, _, is_over = self.game.step(text)
            self.has_won = state.won
            return Outcome("You have won." if state.won else _tidied(state.feedback), done=is_over)

        command.__doc__ = f"Type one command, such as `take key from table`. The verbs are: {_VERBS}."

        def finish(self, episode: Episode) -> float:
            return float(self.has_won)

        def close(self) -> None:
            if self.game is not None:
                self.game.close()

    def walkthrough(opening: str) -> Generator[Call, str, None]:
        for text in json.loads(solution_file(opening).read_bytes()):
            yield Call("command", {"text": text})

    return Task(
        simulation=Adventure,
        instructions=INSTRUCTIONS,
        splits={"train": range(1, games + 1), **_HELD_OUT_SEEDS},
        policies={"walkthrough": walkthrough},
        # Episodes compile their games one after another, which would run into a time limit.
        defaults={"max_turns": 3 * quest_length, "tool_timeout": None, "eval_episodes": 100},
    )


def _tidied(text: str) -> str:
    """Remove the game's prompt, its status line and blank lines."""
    return re.sub(r"\n\s*\n", "\n", re.sub(r"\n?> {8,}.*\Z", "", text, flags=re.DOTALL)).strip()
