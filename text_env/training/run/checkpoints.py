"""Saving and loading checkpoints.

A checkpoint is a model folder that transformers or peft can load, plus everything that a run needs to
resume. That state is stored as JSON and safetensors, so that loading it runs no code.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ...errors import TextEnvError
from ...models.distributed.lockstep import ShardedProcesses
from ...models.loading.source import without_progress_bars
from ...models.pictures.processor import save_tokenizer
from ...models.weights import frozen_hash, load_into
from ...runs import atomic, readers
from ...runs.base_model import base_of
from ...runs.folder import CONFIG_FILE, METRICS_FILE, STATE_FILE, Run, read_state
from ...runs.migrations import upgraded_algorithm_state
from ...runs.trained import SETTINGS_FILE, config_of
from ..state import RunState
from ..trainer import Trainer
from . import stored_tensors

VALUE_HEAD_FILE = "value_head.safetensors"
SAVE_SHARDS = "save shards"


def save(folder: Path, trainer: Trainer, run: Run, with_state: bool) -> None:
    """Save the model, and optionally the state needed to resume. The folder is written atomically."""
    with atomic.writing(folder) as partial, without_progress_bars():
        trainer.policy.save_model(partial)
        save_tokenizer(trainer.runner.player.tokenizer, partial)
        save_file(trainer.policy.value_head.state_dict(), partial / VALUE_HEAD_FILE)
        shutil.copyfile(run.path / CONFIG_FILE, partial / SETTINGS_FILE)
        (partial / "README.md").unlink(missing_ok=True)  # peft writes a model card that is all placeholders.
        if with_state:
            atomic.flush(run.path / METRICS_FILE)
            if isinstance(processes := trainer.processes, ShardedProcesses):
                processes.lockstep.jointly(SAVE_SHARDS, partial)
            else:
                stored_tensors.save_whole(partial, trainer.tensors())
            trainer.state.trained_weights = _trained_weights(trainer)
            write_state(partial, trainer.state)


def _trained_weights(trainer: Trainer) -> list[str] | None:
    """A model folder does not say which weights the caller has frozen, so the state must."""
    if trainer.state.frozen_weights is None:
        return None
    return [name for name, weight in trainer.policy.model.named_parameters() if weight.requires_grad]


def write_state(folder: Path, state: RunState) -> None:
    with atomic.writing(folder / STATE_FILE) as file:
        file.write_text(json.dumps(state.model_dump()), encoding="utf-8")


def load_state(folder: Path) -> RunState:
    state = read_state(folder, RunState.model_validate)
    state.learning.algorithm = upgraded_algorithm_state(state.learning.algorithm, config_of(folder))
    return state


def restore(folder: Path, trainer: Trainer, state: RunState) -> None:
    """Restore a checkpoint into a trainer whose model was loaded from `folder`."""
    if trained := set(state.trained_weights or ()):
        for name, weight in trainer.policy.model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name in trained)
    try:
        trainer.policy.value_head.load_state_dict(load_file(folder / VALUE_HEAD_FILE))
        trainer.restore(state, stored_tensors.load(folder, trainer.policy))
    except (OSError, SafetensorError) as error:
        raise TextEnvError(
            f"The checkpoint {folder} is damaged: {error}. Delete it to resume from an earlier one, if there "
            "is one."
        ) from None


def load_weights(run: Run, step: int, trainer: Trainer) -> None:
    """Give the policy the weights of an earlier checkpoint. Unless it is sharded, one process reads them."""
    policy, folder = trainer.policy, run.checkpoint(step)

    def load() -> None:
        load_into(policy.model, folder)
        policy.value_head.load_state_dict(load_file(folder / VALUE_HEAD_FILE))

    trainer.weights_replaced(step)
    (trainer.processes.on_all if policy.is_sharded else trainer.processes.on_main)(load)
    trainer.processes.copy_from_main([weight for weight in policy.parameters() if weight.requires_grad])


def continue_loaded_model(folder: Path, trainer: Trainer, state: RunState) -> None:
    """Bring a model that the caller loaded up to a checkpoint, if it is the one that the run started from."""
    policy = trainer.policy
    if state.frozen_weights not in (None, frozen_hash(policy.model)):
        raise TextEnvError(
            "The model's frozen weights are not those that the run started from. Leave out `model`, and the "
            "run resumes from its own copy."
        )
    load_into(policy.model, folder)
    trainer.rollouts.note_new_weights()
    policy.base_name = base_of(str(folder)) or policy.base_name


def prune(run: Run, kept_steps: Sequence[int], limit: int | None, best_step: int | None) -> None:
    """Keep the latest, the best and the warm start's checkpoints, and `kept_steps` up to `limit`."""
    steps = run.checkpoints
    needed = {0, steps[-1], best_step}.intersection(steps)
    optional = [step for step in reversed(steps) if step not in needed and step in kept_steps]
    room = len(optional) if limit is None else max(limit - len(needed - {0}), 0)
    for step in set(steps) - needed - set(optional[:room]):
        readers.remove_unless_held(run.checkpoint(step))
