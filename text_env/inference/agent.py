"""Runs a trained model inside another program."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

from ..config.settings import PlaySettings, TrainSettings
from ..errors import TextEnvError
from ..records.episode import Episode, Problem
from ..rollout.runner import Runner
from ..runs.stored_settings import check_task, task_args_of
from ..tasks.characters import checked_characters
from ..tasks.data.rows import Row, RowReader
from ..tasks.loading import load_task
from ..tasks.questions import Question
from ..tasks.simulation import Simulation
from ..tasks.tools.tool import Function, by_name
from .stored import StoredTask, WordedTask

_ROLLOUT_SETTINGS = {
    name
    for name in PlaySettings.flat_fields()
    if not name.startswith(("task", "model", "eval", "judge", "endpoint", "tool_mode"))
}


class Agent:
    """A model from `load_agent`. It has its run's prompt and limits, and several threads may use it."""

    def __init__(self, runner: Runner, task: WordedTask) -> None:
        self._runner, self._task = runner, task
        self._episode_numbers, self._model_lock = count(1), Lock()

    def ask(self, question: str | Sequence[Any]) -> Episode:
        """Ask a text, a list of texts and pictures, or chat messages. The episode's `answer` is the reply."""
        row = RowReader(opens_files=False).read({"question": question}, "The question")
        return self.play(Question(row, self._task.reward))

    def play(
        self,
        simulation: Simulation,
        seed: int = 0,
        *,
        level: str | None = None,
        opening: Any = None,
        row: Row | None = None,
        characters: Mapping[str, Any] | None = None,
    ) -> Episode:
        """Act in a simulation until the episode ends. This calls its `finish`, but you must call its `close`.

        Args:
            simulation: An instance. After the episode, it keeps its final state.
            seed: The seed to pass to the simulation's `start`.
            level: The level to pass to `start`, if the task has levels.
            opening: The initial observation of a simulation that is already running. `start` is not called.
            row: The row to pass to `start`, if the task has `data`.
            characters: Who plays each character that the simulation asks, as in a `Task`.
        """
        if not isinstance(simulation, Simulation):
            raise TextEnvError(f"`play` takes an instance of a text_env.Simulation, not {simulation!r:.80}.")
        from ..engines.local import LocalEngine, SharedModelEngine

        task, player = copy(self._task), copy(self._runner.player)
        task.current_simulation, task.opening, task.current_row = simulation, opening, row
        task.characters = task.eval_characters = checked_characters("characters", characters)
        assert isinstance(player.engine, LocalEngine)
        player.engine = SharedModelEngine(player.engine, self._model_lock)
        problems, key = [Problem("test", seed, level)], next(self._episode_numbers)
        return next(self._runner.with_player(player).play(task, problems, key))


def load_agent(
    run: Any,
    tools: Mapping[str, Function] | Iterable[Function] | None = None,
    *,
    task_name: str | None = None,
    **settings: Any,
) -> Agent:
    """Load a trained model, to answer questions or act in simulations. Decoding is greedy by default.

    Args:
        run: A `Run`, or the folder of a run, a checkpoint or an exported model.
        tools: The task's shared tools, if it has any. By default, they are imported from the run's task file.
        task_name: If the run trained on a `TaskMix`, the task whose prompt and tools to use.
        **settings: Rollout settings, such as `temperature`, `max_turns` or `device`. Tools run on
            the caller's thread, unless a `tool_timeout` is given.

    Raises:
        TextEnvError: There is no such model, or a setting or a tool is invalid.
    """
    stored = StoredTask.open(run, task_name)
    folder, config, wording = Path(stored.folder), stored.config, stored.wording
    for name in settings.keys() - _ROLLOUT_SETTINGS:
        if name in TrainSettings.flat_fields():
            raise TextEnvError(f"load_agent takes no {name}: it only plays the run's model, without scoring.")
    if tools is None and wording["shared_tools"]:
        names = ", ".join(wording["shared_tools"])
        try:
            if config["task"] is None:
                raise TextEnvError("The run's settings name no task file.")
            check_task(config, folder, {})
            member = load_task(config["task"], task_args_of(config, folder)).members.get(task_name)
        except TextEnvError as error:
            raise TextEnvError(f"Pass the model's tools ({names}) as tools=. {error}") from None
        tools = {name: tool.function for name, tool in (member.shared_tools if member else {}).items()}
    tools = by_name(tools or ())
    if missing := [name for name in wording["shared_tools"] if name not in tools]:
        raise TextEnvError(f"The model was trained with a tool named '{missing[0]}', which `tools` lacks.")
    runner, task, _ = stored.load(tools, {"temperature": 0} | settings)
    return Agent(runner, task)
