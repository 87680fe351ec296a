"""A training run from start to finish: load, evaluate, warm start, RL, save, evaluate again.

Every process runs these functions. Only the main process writes files and shows output.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...config.groups import HeldOutSettings
from ...config.seeds import HELD_OUT_KEY
from ...config.settings import TrainSettings
from ...console.display import Display
from ...console.evaluation import show_score
from ...console.training import show_header, show_results
from ...engines.vllm.weights import WeightFiles
from ...errors import TextEnvError, explaining
from ...evaluation.statistics import Tally
from ...evaluation.stored_splits import share_splits, store_splits
from ...models import machine
from ...models.distributed.processes import Processes, current_processes
from ...models.weights import frozen_hash
from ...rollout.players.scripted import ScriptedPlayer, ScriptFactory
from ...rollout.runner import Runner
from ...rollout.vllm_setup import weight_files
from ...runs.base_model import is_adapter, starting_model
from ...runs.folder import Run, warn_if_stale
from ...runs.readers import hold, holding_checkpoints
from ...runs.writer import RunWriter, check_free
from ...tasks.task import Task, held_out_problems
from .. import signals
from ..callbacks.callback import Callback
from ..callbacks.checkpointing import Checkpointing
from ..callbacks.progress import ProgressDisplay
from ..callbacks.run_log import RunLog
from ..callbacks.stopping import EarlyStopping, TimeLimit
from ..callbacks.trackers import Trackers, check_installed
from ..callbacks.user_callbacks import UserCallbacks
from ..callbacks.validation import Validation
from ..sampling.curriculum import read_phases
from ..sft.chat_logs import ChatLogs, has_chat_logs
from ..sft.demonstrations import Demonstrations, DemonstrationSource, PlayedDemonstrations, Student
from ..state import RunState
from ..trainer import Trainer
from ..update.optimiser import scheduled_rate
from . import checkpoints, resuming, sharding
from .resuming import Resumption
from .run_folder import FolderSetup
from .setup import build_algorithm, build_trainer
from .supplied import Supplied

_EVALUATIONS = {"before": "before training", "warm": "after the warm start", "after": "after training"}


def run_training(
    task: Task, settings: TrainSettings, resumed: Run | None, started: float, home: Path, supplied: Supplied
) -> Run:
    """Start a new run, or continue `resumed`. The command began in `home`, at monotonic time `started`."""
    _check_before_loading(task, settings, supplied)
    machine.set_up(settings.model.device, settings.model.num_threads)
    processes = current_processes()
    display = Display(quiet=not processes.is_main, home=home)
    log = RunLog(processes, display, settings.run.max_transcript_mb)
    with explaining(), closing(log), signals.interruptible(), ExitStack() as cleanup:
        if resumed is None:  # It may start from a checkpoint of a run that is still training.
            cleanup.enter_context(holding_checkpoints())
            hold(Path(settings.model.name_or_path))
        resumption = _claim_folder(task, settings, resumed, log, processes, display)
        if resumed and resumption.is_finished:
            display.say(f"{display.path(resumed.path)} is finished. To train it further, raise --max_steps.")
            return _as_typed(resumed, display, home)
        checkpoint = (
            None if resumed is None or resumption.step is None else resumed.checkpoint(resumption.step)
        )
        is_same_model = resumed and settings.model.name_or_path == resumed.config["model_name_or_path"]
        if resumed and not checkpoint and is_same_model and not supplied.needs_copy:
            model = starting_model(resumed, base := settings.model.base_model)
            settings = settings.replace(
                model_name_or_path=model, base_model=base if is_adapter(model) else None
            )
        files = weight_files(
            settings.off_policy.weights_dir, settings.run.output_dir, resumed.path if resumed else None
        )
        cleanup.callback(files.close)
        trainer, settings, demonstrations = _load(task, settings, checkpoint, display, home, supplied, files)
        cleanup.callback(trainer.close)
        cleanup.enter_context(machine.old_objects_frozen())
        folder = FolderSetup(trainer, settings, log, home, supplied.needs_copy)
        run = resumed or folder.create()
        last_step_is_logged = resumed is None or folder.rewind(resumption, display)
        log.write(lambda writer: store_splits(task, writer.run.path))
        if not settings.off_policy.weights_dir:
            files.parent = run.path
        cleanup.enter_context(sharding.saving_together(trainer, run.path))
        state, max_steps = trainer.state, settings.steps.max_steps
        details = trainer.runner.dialect.description, trainer.algorithm.episodes_per_problem
        show_header(display, settings, run.path, state.machine, trainer.policy.why_padded, *details)
        trainer.callbacks = _callbacks(
            settings, run, state, last_step_is_logged, log, display, started, supplied.callbacks
        )

        example = None
        if checkpoint is None:
            _evaluate("before", trainer, settings.held_out, log, display)
        if demonstrations:
            example = demonstrations.example
            trainer.warm_start(demonstrations, settings.warm_start)
        if state.warm_start and not state.step and max_steps:
            _evaluate("warm", trainer, settings.held_out, log, display)
        if max_steps and (state.warm_start or not demonstrations):
            example = next(iter(trainer.train(last_step_is_logged)), example)
        final_step = (
            state.best[1] if settings.validation.load_best_model_at_end and state.best else state.step
        )
        if final_step != state.step:
            checkpoints.load_weights(run, final_step, trainer)
        trainer.processes.on_main(lambda: checkpoints.save(run.final, trainer, run, with_state=False))
        log.write(lambda writer: share_splits(writer.run))
        _evaluate("after", trainer, settings.held_out, log, display)

        def conclude(writer: RunWriter) -> None:
            writer.write_summary(summary := _summarise(run, state, task, final_step))
            show_results(display, settings, run, summary, example)

        log.write(conclude)
    return _as_typed(run, display, home)


def _as_typed(run: Run, display: Display, home: Path) -> Run:
    """Return the run with a relative path, unless the task has changed the working directory."""
    return Run(display.path(run.path)) if Path.cwd() == home else run


def _check_before_loading(task: Task, settings: TrainSettings, supplied: Supplied) -> None:
    """Raise now for mistakes that would otherwise show only after the model has loaded."""
    build_algorithm(settings, supplied.algorithm)
    for steps_done in 0, max(settings.steps.max_steps - 1, 0):
        scheduled_rate(settings.steps, settings.learning_rate, steps_done)
    check_installed(settings.run.report_to or ())
    read_phases(settings.curriculum.phases or (), task.levels)
    if settings.validation.steps:
        next(task.problems("validation"))  # This raises if the split is empty.


def _claim_folder(
    task: Task,
    settings: TrainSettings,
    resumed: Run | None,
    log: RunLog,
    processes: Processes,
    display: Display,
) -> Resumption:
    """Lock a resumed run's folder, or check that a new run's is free."""
    if not processes.on_main(lambda: resumed is not None):
        processes.on_main(lambda: check_free(settings.run.output_dir))
        return Resumption(None)
    if not all(processes.gather(lambda: [resumed is not None])):
        raise TextEnvError("To resume, every machine must see the run folder, and one does not.")
    assert resumed is not None
    log.open(lambda: RunWriter(resumed.path))

    return processes.on_main(lambda: resuming.inspect(resumed, task, settings, display))


def _load(
    task: Task,
    settings: TrainSettings,
    checkpoint: Path | None,
    display: Display,
    home: Path,
    supplied: Supplied,
    files: WeightFiles,
) -> tuple[Trainer, TrainSettings, Demonstrations | None]:
    """Build and restore the trainer, and play the demonstrations if the warm start is still to be done."""
    state = checkpoint and checkpoints.load_state(checkpoint)
    source = None
    if settings.warm_start.source and not (state and state.warm_start):
        source = _demonstration_source(task, settings, home)
        if isinstance(source, ChatLogs):  # A resumed run must use as many.
            settings = settings.replace(warm_start_episodes=source.limit)
    if not checkpoint:
        warn_if_stale(Path(settings.model.name_or_path))
    display.say(
        f"Loading {display.path(checkpoint) if checkpoint else settings.model.name_or_path} ...", "dim"
    )
    trainer, settings = build_trainer(task, settings, checkpoint, supplied, files)
    processes = trainer.processes
    hardware = f"{trainer.update.accelerator.device.type}, {torch.get_num_threads()} threads"
    hardware += f" in each of {processes.count} processes" * (processes.count > 1)
    hardware += " that share the weights (FSDP2)" * trainer.policy.is_sharded
    if settings.sharding.enabled and not trainer.policy.is_sharded:
        display.say("There is only one process, so --fsdp shards nothing.", "yellow")
    if processes.count == 1 and "MASTER_PORT" in os.environ and "WORLD_SIZE" not in os.environ:
        display.say("Only one process was started. For several on a CPU, use torchrun.", "yellow")
    if state and checkpoint:
        if supplied.model is not None:
            checkpoints.continue_loaded_model(checkpoint, trainer, state)
        checkpoints.restore(checkpoint, trainer, state)
        position = f"batch {len(state.sft_losses)} of the warm start" if source else f"step {state.step}"
        display.say(f"Resuming after {position}.")
        if state.machine != hardware:
            display.say(f"It ran on {state.machine}, so its results may differ by rounding.", "yellow")
    trainer.state.machine = hardware
    if supplied.model is not None:
        trainer.state.frozen_weights = frozen_hash(trainer.policy.model)
    if source is None:
        return trainer, settings, None

    def runner_for(script: ScriptFactory) -> Runner:
        model = trainer.runner.player
        player = ScriptedPlayer(script, model.tokenizer, model.context_window)
        return Runner.from_settings(task, settings, player, cast=trainer.runner.cast)

    student = Student(runner_for, settings.dialect, settings.sampling.max_new_tokens)
    played = display.track(source.play(student), len(source), "Playing", "demonstrations")
    return trainer, settings, processes.on_main(lambda: source.collect(played))


def _demonstration_source(task: Task, settings: TrainSettings, home: Path) -> DemonstrationSource:
    name = str(settings.warm_start.source)
    if name not in task.policies and has_chat_logs(home / name):
        return ChatLogs(task, settings.warm_start, settings.seed, home / name, settings.evaluated)
    return PlayedDemonstrations(task, settings.warm_start, settings.seed, home)


def _callbacks(
    settings: TrainSettings,
    run: Run,
    state: RunState,
    last_step_is_logged: bool,
    log: RunLog,
    display: Display,
    started: float,
    supplied: Sequence[Callback],
) -> list[Callback]:
    """The order matters: if a run stops before `log` has written a step, these all repeat that step."""
    callbacks = [
        Validation(settings.validation, log),
        *([UserCallbacks(supplied, run, state)] if supplied else []),
        Checkpointing(settings.checkpoints, run, display, state),
        Trackers(settings.run.report_to or (), run, first_step=state.step + last_step_is_logged),
        log,
        ProgressDisplay(display, settings.rollout.tool_mode == "process"),
    ]
    if patience := settings.validation.early_stopping_patience:
        callbacks.append(EarlyStopping(patience, settings.validation.steps, last_step_is_logged, display))
    if settings.run.max_seconds is not None:
        callbacks.append(TimeLimit(started + settings.run.max_seconds, settings.validation, display))
    return callbacks


def _evaluate(name: str, trainer: Trainer, held_out: HeldOutSettings, log: RunLog, display: Display) -> None:
    """Play the held-out problems, and store the episodes under `name`."""
    if not (count := held_out.episodes):
        return
    started, tally = time.monotonic(), Tally(statistics=trainer.task.statistics)
    episodes = trainer.play(
        held_out_problems(trainer.task, held_out.split, count, trainer.seed), HELD_OUT_KEY
    )
    for episode in display.track(episodes, count, f"Evaluating {_EVALUATIONS[name]}", "held-out episodes"):
        tally.add(episode)
        log.write(partial(RunWriter.add_episodes, name=name, episodes=[episode]))
    trainer.state.evaluation_seconds = time.monotonic() - started
    if name != "after":
        show_score(display, _EVALUATIONS[name].capitalize(), tally.summary())


def _summarise(run: Run, state: RunState, task: Task, final_step: int) -> dict[str, Any]:
    """Return the contents of summary.json. Evaluations come from the folder, for the sake of resumed runs."""
    summary: dict[str, Any] = {"steps": state.step, "seconds": state.seconds}
    summary |= {"warm_start": state.warm_start} if state.warm_start else {}
    summary |= {"best_step": state.best[1]} if state.best else {}
    summary |= {"final_step": final_step} if final_step != state.step else {}
    tallies = {
        name: Tally.of(run.episodes(name), task.statistics) for name in _EVALUATIONS if name in run.names
    }
    summary |= {name: tally.summary() for name, tally in tallies.items()}
    for key, name in ("difference", "before"), ("rl_difference", "warm"):
        if tallies.keys() >= {name, "after"} and tallies["after"].pairs_with(tallies[name]):
            summary[key] = tallies["after"].difference(tallies[name])
    return summary
