"""A whole training run: check, load, evaluate, warm start, train, save, evaluate. Or the rest of one."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..display import Display
from ..episode import Episode
from ..errors import explained
from ..models import machine
from ..processes import joined
from ..runs.entries import step_name
from ..runs.folder import Run
from ..runs.stored_settings import changes
from ..runs.writer import RunWriter, check_free
from ..scoring import Tally
from ..settings import Settings
from ..tasks.task import Task
from . import checkpoints, signals, trackers, warm_start
from .building import build_trainer
from .curriculum import read_phases
from .demonstrations import Demonstrations, Lesson
from .undo import LARGEST, Undo

_MOMENTS = {"before": "before training", "warm": "after the warm start", "after": "after training"}


@dataclass
class State:
    """The run after its last whole step. With the trainer's tensors, it is a checkpoint."""

    trainer: dict[str, Any]
    line: dict[str, Any] = field(default_factory=dict)
    """That step's metrics, in case the run stops before it has validated and logged them."""
    seconds: float = 0.0
    warm_start: dict[str, Any] | None = None
    best: tuple[float, int] | None = None
    """The highest validation score, and its step."""
    machine: str = ""

    @property
    def step(self) -> int:
        return int(self.trainer["steps_done"])


def run_job(task: Task, settings: Settings, resumed: Run | None, started: float) -> Run:
    """`started` is when the command began, by `time.monotonic`."""
    trackers.check_installed(settings)
    if settings.eval_steps:
        next(task.problems("validation"))  # raises where the split is empty
    read_phases(settings.curriculum or (), task.levels)
    machine.set_up(settings.device, settings.num_threads)
    try:
        with ExitStack() as stack, signals.interruptible():
            return Job(task, settings, stack, started).run_from(resumed)
    except Exception as error:
        if (clear := explained(error)) is None or clear is error:
            raise
        raise clear from error


class Job:
    """Every process goes through the same steps. Only the first has a `writer`, and shows anything."""

    def __init__(self, task: Task, settings: Settings, stack: ExitStack, started: float) -> None:
        self.task, self.settings, self.processes = task, settings, joined()
        self.display = Display(quiet=not self.processes.is_main)
        self._stack, self._started, self._saved = stack, started, time.monotonic()
        self._evaluating = 0.0  # seconds that an evaluation takes
        self._whole = True  # whether the weights are those of `state`

    def run_from(self, resumed: Run | None) -> Run:
        step = self.processes.on_main(lambda: self._claim(resumed))
        done = step is not None and step >= self.settings.max_steps
        if resumed and done and self.processes.on_main(lambda: resumed.finished):
            self.display.say(f"{resumed.path} is finished. To train it further, raise --max_steps.")
            return resumed
        lesson = self._load(resumed, step)
        logged = self.processes.on_main(lambda: self._begin(resumed, step))
        self.run = self.processes.on_main(lambda: self.writer.run)
        self.display.begin(
            self.settings,
            self.run.path,
            self.state.machine,
            self.trainer.policy.why_padded,
            self.trainer.actor.dialect,
        )
        example = None
        if step is None:
            self._evaluate("before")
        if lesson:
            example = lesson.example
            self._imitate(lesson)
        if self.state.warm_start and not self.state.step and self.settings.max_steps:
            self._evaluate("warm")
        if self.settings.max_steps:
            with self._saving_on_failure():
                example = self._train(logged) or example
        self.processes.on_main(lambda: checkpoints.save(self.run.final, self.trainer, self.run))
        self._evaluate("after")
        self.processes.on_main(lambda: self._conclude(example))
        return self.run

    def _claim(self, resumed: Run | None) -> int | None:
        """Before the model is loaded, so that a refusal comes at once. Returns the step to go on from."""
        if resumed is None:
            check_free(self.settings.output_dir)
            return None
        self.writer = RunWriter(resumed.path)
        self._stack.callback(self.writer.close)
        for change in changes(resumed, self.settings):
            self.display.say(f"Changed since the run stopped: {change}.", "yellow")
        return max(resumed.checkpoints, default=None)

    def _load(self, resumed: Run | None, step: int | None) -> Lesson | None:
        settings, folder = (
            self.settings,
            None if resumed is None or step is None else resumed.checkpoint(step),
        )
        stored = folder and State(**checkpoints.read_state(folder))
        teacher = Demonstrations(self.task, settings) if settings.warm_start and not stored else None
        self.display.say(f"Loading {folder or settings.model_name_or_path} ...", "dim")
        self.trainer = trainer = build_trainer(self.task, settings, folder)
        self.settings = trainer.settings
        here = f"{trainer.accelerator.device.type}, {torch.get_num_threads()} threads"
        here += f" in each of {self.processes.count} processes" * (self.processes.count > 1)
        if self.processes.count == 1 and "MASTER_PORT" in os.environ and "WORLD_SIZE" not in os.environ:
            self.display.say("Only one process was started. For several on a CPU, use torchrun.", "yellow")
        if stored and folder:
            checkpoints.restore(folder, trainer, stored.trainer)
            self.display.say(f"Resuming after step {stored.step}.")
            if stored.machine != here:
                self.display.say(
                    f"It ran on {stored.machine}, so its results may differ by rounding.", "yellow"
                )
        self.state = stored or State(trainer.state())
        self.state.machine = here
        if teacher is None:
            return None
        # Before a new folder is claimed and the model evaluated, as it may yet be refused.
        played = teacher.play(trainer.actor.environment.tokenizer, trainer.policy.window)
        shown = self.display.track(played, len(teacher), "Playing", "episodes to imitate")
        return self.processes.on_main(lambda: teacher.lesson(shown))

    def _begin(self, resumed: Run | None, step: int | None) -> bool:
        """Returns whether the last step has its line of metrics."""
        config = self.settings.stored | {"tools": self.task.tool_names, "wording": self.task.wording}
        if resumed is None:
            self.writer = RunWriter.create(
                self.settings.output_dir, Path(self.settings.task or "task").stem, config
            )
            self._stack.callback(self.writer.close)
            return True
        self.writer.write_config(config)
        return self.writer.rewind(step) or not step

    def _imitate(self, lesson: Lesson) -> None:
        started, steps = time.perf_counter(), warm_start.steps_of(len(lesson.contexts), self.settings)
        training = warm_start.imitate(self.trainer.update, lesson.contexts, self.settings)
        self.state.warm_start = {
            "episodes": len(lesson.contexts),
            "left_out": lesson.left_out,
            "score": fmean(lesson.tally.scores),
            "ends": dict(lesson.tally.ends),
            "losses": list(self.display.track(training, steps, "Imitating", "batches")),
            "seconds": lesson.seconds + time.perf_counter() - started,
        }
        self.display.warm_start(self.state.warm_start)
        self.processes.on_main(self._checkpoint)

    def _train(self, logged: bool) -> Episode | None:
        """Returns an episode of the last step."""
        settings, episodes = self.settings, list[Episode]()
        if self.processes.is_main:
            self._report = self._stack.enter_context(trackers.reporting(settings, self.run))
        with self.display.training(settings.max_steps, self.state.step) as show:
            if not logged:
                show(self._log(episodes))
            while self.state.step < settings.max_steps and not self.processes.on_main(self._out_of_time):
                episodes = self._step()
                self.display.notice(episodes)
                show(self._log(episodes))
        self.processes.on_main(self._checkpoint)
        return episodes[0] if episodes else None

    def _step(self) -> list[Episode]:
        trainer, started = self.trainer, time.perf_counter()
        episodes = trainer.play()
        played = time.perf_counter()
        small = sum(own.numel() for own in trainer.trainable.values()) <= LARGEST
        undo = Undo(list(trainer.trainable.values()), trainer.optimizer) if small else None
        before = self.state
        with nullcontext() if undo else signals.deferred():  # an update that cannot be undone is finished
            try:
                self._whole = False
                line = trainer.finish_step(episodes, played - started)
                with signals.deferred():
                    limit = self.settings.max_transcript_mb * 1e6
                    kept = self.processes.on_main(lambda: self.writer.add_step(line["step"], episodes, limit))
                    line |= {"episodes/stored": kept} if kept < len(episodes) else {}
                    seconds = before.seconds + time.perf_counter() - started
                    self.state = State(
                        trainer.state(), line, seconds, before.warm_start, before.best, before.machine
                    )
                    self._whole = True
            finally:
                if not self._whole and undo:
                    undo()
                    self._whole = True
        if "episodes/stored" in line and "episodes/stored" not in before.line:
            self.display.say(
                "The transcripts have reached --max_transcript_mb. From here on, each step keeps its best, "
                "its worst and a sample.",
                "yellow",
            )
        return episodes

    def _log(self, episodes: list[Episode]) -> dict[str, Any]:
        """Validate the last step, write its line, and save if that is due."""
        settings, state, step = self.settings, self.state, self.state.step
        line = dict(state.line)
        if settings.eval_steps and (step % settings.eval_steps == 0 or step == settings.max_steps):
            line |= self._validate(step)
        score = line.get("validation/mean")
        due = settings.save_steps and step % settings.save_steps == 0

        def write() -> None:
            late = time.monotonic() - self._saved >= 60 * settings.save_minutes
            best = score is not None and (state.best is None or score > state.best[0])
            state.best = (line["validation/mean"], step) if best else state.best
            if due or late or best:  # before the line, so that a step that is logged has its checkpoint
                self._checkpoint(anew=best)
            self.writer.add_metrics(line)
            self._report(line, episodes)

        with signals.deferred():
            self.processes.on_main(write)
        return line

    def _validate(self, step: int) -> dict[str, float | None]:
        with self.trainer.accelerator.autocast():
            episodes = list(self.trainer.actor.evaluate("validation", self.settings.validation_episodes))
        self.processes.on_main(lambda: self.writer.add_episodes(step_name(step, "validation"), episodes))
        if not (tally := Tally.of(episodes)).scores:
            return {}
        summary = tally.summary()
        low, high = summary["ci95"] or (None, None)
        return {"validation/mean": summary["mean"], "validation/low": low, "validation/high": high}

    def _evaluate(self, name: str) -> None:
        if not (count := self.settings.eval_episodes):
            return
        started, tally = time.monotonic(), Tally(statistics=self.task.statistics)
        with self.trainer.accelerator.autocast():
            for episode in self.display.track(
                self.trainer.actor.evaluate(), count, f"Evaluating {_MOMENTS[name]}"
            ):
                tally.add(episode)
                if self.processes.is_main:
                    self.writer.add_episodes(name, [episode])
        self._evaluating = time.monotonic() - started
        if name != "after":
            self.display.score(_MOMENTS[name].capitalize(), tally.summary())

    def _out_of_time(self) -> bool:
        """Whether another step, and the evaluation after it, would pass max_time."""
        step = sum(self.state.line.get(key, 0) for key in ("time/rollout", "time/update"))
        limit = self.settings.max_seconds
        if over := limit is not None and time.monotonic() - self._started + step + self._evaluating > limit:
            self.display.say(
                f"Stopping after step {self.state.step}, for --max_time. The run can be resumed."
            )
        return over

    def _checkpoint(self, anew: bool = False) -> None:
        """In the first process, which needs no other for it."""
        run, state = self.writer.run, self.state
        if not (state.step or state.warm_start):
            return
        with signals.deferred():
            if not run.checkpoint(state.step).exists():
                checkpoints.save(run.checkpoint(state.step), self.trainer, run, asdict(state))
            elif anew:
                checkpoints.write_state(run.checkpoint(state.step), asdict(state))
            best = state.best[1] if state.best else None
            checkpoints.prune(run, self.settings.save_steps, self.settings.save_total_limit, best)
        self._saved = time.monotonic()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.processes.is_main:
                try:
                    if self._whole:
                        self._checkpoint()
                except Exception as error:  # the first failure is the one to raise
                    self.display.say(f"No checkpoint could be saved. {explained(error) or error}", "yellow")
                if self.run.checkpoints:
                    self.display.stopped(self.run)
            raise

    def _conclude(self, example: Episode | None) -> None:
        run, state = self.run, self.state
        summary: dict[str, Any] = {"steps": state.step, "seconds": state.seconds}
        summary |= {"warm_start": state.warm_start} if state.warm_start else {}
        summary |= {"best_step": state.best[1]} if state.best else {}
        tallies = {
            name: Tally.of(run.episodes(name), self.task.statistics) for name in _MOMENTS if name in run.names
        }
        summary |= {name: tally.summary() for name, tally in tallies.items()}
        for key, name in ("difference", "before"), ("rl_difference", "warm"):
            if tallies.keys() >= {name, "after"} and tallies["after"].pairs_with(tallies[name]):
                summary[key] = tallies["after"].difference(tallies[name])
        self.writer.write_summary(summary)
        self.display.end(
            self.settings, run, summary, next(run.episodes("after")) if "after" in tallies else example
        )
