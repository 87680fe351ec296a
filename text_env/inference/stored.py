"""Loads a trained model with the prompts and limits that its run stored, and without the task's code."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ..config.settings import PlaySettings
from ..errors import TextEnvError
from ..records.episode import Problem
from ..rollout.runner import Runner
from ..runs.base_model import is_adapter
from ..runs.folder import saved_model
from ..runs.readers import holding_checkpoints
from ..runs.stored_settings import portable
from ..runs.trained import SETTINGS_FILE, file_of
from ..tasks.data.rows import Row
from ..tasks.defaults import resolve
from ..tasks.questions import Question
from ..tasks.simulation import Simulation
from ..tasks.task import Task


class WordedTask(Task):
    """A task that combines a run's stored prompts with a simulation that the caller owns."""

    def __init__(self, wording: Mapping[str, Any], tools: Any) -> None:
        texts = {name: wording[name] for name in ("instructions", "prompt", "answer_keyword")}
        super().__init__(simulation=Simulation, tools=tools, **texts)
        self.keep_wording(wording)
        self.simulation = Simulation if wording["simulated"] else None
        self.lists_calls = bool(wording.get("lists_calls"))
        self.current_simulation: Simulation = Question({"question": "?"}, self.reward)
        self.opening: str | None = None
        self.current_row: Row | None = None

    def problems(self, split: Any, seed: int = 0, level: str | None = None) -> Any:
        return iter([Problem(split, 0)])

    def row(self, problem: Problem) -> Row | None:
        return self.current_row

    def new_simulation(self, problem: Problem, row: Row | None = None) -> Simulation:
        return self.current_simulation

    def start(self, simulation: Simulation, problem: Problem, row: Row | None = None) -> str:
        return super().start(simulation, problem, row) if self.opening is None else self.opening

    def close(self, simulation: Simulation) -> None:
        pass


@dataclass(frozen=True)
class StoredTask:
    folder: Path | str
    """The model's folder, or its name on the hub."""
    config: dict[str, Any]
    wording: Mapping[str, Any]
    _hold: ExitStack
    """It keeps a run that is still training from deleting the folder, until `load` has read it."""

    @classmethod
    def open(cls, run: Any, task_name: str | None) -> Self:
        with holding_checkpoints() as held:
            folder, config = saved_model(Path(getattr(run, "path", run)))
            wordings = config["wording"].get("tasks", {None: config["wording"]})
            if task_name not in wordings:
                raise TextEnvError(
                    "This run trained on one task, so it takes no task_name."
                    if None in wordings
                    else f"This run trained on several tasks. Pass one as task_name: {', '.join(wordings)}."
                )
            return cls(folder, config, wordings[task_name], held.pop_all())

    @classmethod
    def of_model(cls, name: str, task_name: str | None) -> Self:
        """Open a run or an export, also on the hub. Any other model is prompted as it is behind a program."""
        name = str(Path(name).expanduser()) if name.startswith("~") else name
        if Path(name).is_dir() and not (file_of(name, "config.json") or is_adapter(name)):
            return cls.open(name, task_name)
        if settings := file_of(name, SETTINGS_FILE):
            stored = cls.open(settings.parent, task_name)
            return stored if Path(name).is_dir() else replace(stored, folder=name)
        if task_name is not None:
            raise TextEnvError(f"{name} was not trained by text-env, so it takes no task_name.")
        return cls(
            name, {}, Task(rollout=lambda row, llm: None, data=[{"row": 0}, {"row": 1}]).wording, ExitStack()
        )

    def load(self, tools: Any, settings: Mapping[str, Any]) -> tuple[Runner, WordedTask, PlaySettings]:
        task = WordedTask(self.wording, tools)
        overrides: dict[str, Any] = {
            "judge_model": None,
            "tool_timeout": None,
            "tool_mode": "thread",
            "characters": {},
            "eval_characters": {},
        }
        _, resolved = resolve(
            PlaySettings, portable(self.config) | {"task": task, "task_args": {}}, overrides, settings
        )

        # This import loads torch, which is slow. It comes last, so that a mistake is reported at once.
        from ..rollout.setup import load_model_player

        with self._hold:
            player, _ = load_model_player(str(self.folder), task, resolved)
        return Runner.from_settings(task, resolved, player), task, resolved
