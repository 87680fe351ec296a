"""Getting a run folder ready for training: creating a new one, or rewinding one that is resumed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...config.settings import TrainSettings
from ...console.display import Display
from ...evaluation.stored_splits import task_config
from ...models.pictures.processor import save_tokenizer
from ...models.weights import save_base
from ...runs import atomic
from ...runs.base_model import fingerprint, kept_model, pin
from ...runs.folder import BASE_FOLDER, START_FOLDER, Run
from ...runs.rewind import Rewind
from ...runs.writer import RunWriter
from ...tasks.loading import file_hash
from ..callbacks.run_log import RunLog
from ..trainer import Trainer
from . import checkpoints, resuming
from .resuming import Resumption


@dataclass(frozen=True)
class FolderSetup:
    trainer: Trainer
    settings: TrainSettings
    log: RunLog
    home: Path
    """The working directory in which the command began."""
    needs_copy: bool
    """Whether the run must store its starting model, because no name or folder describes it."""

    def create(self) -> Run:
        """Call this after loading, so that a mistake in the settings leaves no folder behind."""
        config = self._config(_base_of(self.trainer))
        name = Path(self.settings.task or "task").stem
        self.log.open(lambda: RunWriter.create(self.settings.run.output_dir, name, config, self.home))
        self._pin_model()
        return self.log.write(lambda writer: writer.run)

    def rewind(self, resumption: Resumption, display: Display) -> bool:
        """Take the folder back to the checkpoint. Return whether the metrics of its step are logged."""
        run, state = self.log.write(lambda writer: writer.run), self.trainer.state
        # Checkpoints that an earlier command left, or that the user has put back, must not be pruned.
        steps = run.checkpoints
        state.kept_steps += [
            step
            for step in (steps if resumption.was_complete else steps[:-1])
            if step not in state.kept_steps
            and (resumption.scores_are_outdated or step != (state.best or (0, 0))[1])
        ]
        if resumption.scores_are_outdated:
            state.best = None
        ran_out_of_time, state.ran_out_of_time = state.ran_out_of_time, False

        def on_main(writer: RunWriter) -> bool:
            stored, rewinding = run.config, Rewind(run, resumption.step, ran_out_of_time)
            is_same_model = self.settings.model.name_or_path == kept_model(run) and not self.needs_copy
            if resumption.step is None and not is_same_model:
                weights = run.path / BASE_FOLDER if self.needs_copy else self.trainer.policy.base_name
                rewinding.set_aside_starting_model([self.settings.model.name_or_path, weights])
            outdated = resuming.EARLIER_EVALUATIONS if resumption.scores_are_outdated else ()
            rewinding.apply(partial(resuming.rebuilt_metrics, run, stored["batch_size"]), outdated)
            for note in rewinding.notes:
                display.say(note, "yellow")
            # A checkpoint's base is the starting model only if it is an adapter for that very model.
            base = _base_of(self.trainer)
            is_start = (
                self.settings.lora.enabled and self.trainer.policy.base_name == stored["model_name_or_path"]
            )
            if resumption.step is not None and not is_start:
                base = {key: stored.get(key) for key in base}
            name = {"model_name_or_path": stored["model_name_or_path"]} if is_same_model else {}
            writer.write_config(self._config(base) | name)
            writer.count_transcripts()
            return rewinding.last_step_is_logged

        last_step_is_logged = self.log.write(on_main)
        if resumption.step is None:
            self._pin_model()
        return last_step_is_logged

    def _pin_model(self) -> None:
        policy = self.trainer.policy
        if self.needs_copy:
            policy.base_name = self.log.write(self._save_starting_model)
        else:
            policy.base_name = self.log.write(
                lambda writer: pin(
                    writer.run, self.settings.model.name_or_path, policy.base_name, policy.base_revision
                )
            )

    def _save_starting_model(self, writer: RunWriter) -> str:
        """Store a model that came from Python, so that the run is complete without it. Return its place."""
        run, policy = writer.run, self.trainer.policy
        with atomic.writing(run.path / BASE_FOLDER) as folder:
            save_base(policy.model, folder)
            save_tokenizer(self.trainer.runner.player.tokenizer, folder)
        policy.base_name = base = str((run.path / BASE_FOLDER).resolve())
        writer.write_config(self._config({"base_fingerprint": fingerprint(base), "base_revision": None}))
        if self.settings.lora.enabled and not self.trainer.kl_penalty.adapter_is_new:
            checkpoints.save(run.path / START_FOLDER, self.trainer, run, with_state=False)
        return base

    def _config(self, base: dict[str, Any]) -> dict[str, Any]:
        return self.settings.to_stored() | {
            **task_config(self.trainer.task),
            "working_directory": str(self.home),
            "task_hash": file_hash(self.settings.task),
            **base,
        }


def _base_of(trainer: Trainer) -> dict[str, Any]:
    """Return what identifies the full weights that were loaded."""
    name, revision = trainer.policy.base_name, trainer.policy.base_revision
    return {"base_fingerprint": fingerprint(name, revision), "base_revision": revision}
