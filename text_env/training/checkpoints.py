"""A model as a folder that plain transformers or peft loads, and beside it all that a run needs to go on.

State is kept in JSON and safetensors, so that loading it runs no code.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..errors import TextEnvError
from ..runs import atomic
from ..runs.folder import CONFIG_FILE, METRICS_FILE, SETTINGS_FILE, Run
from .trainer import Trainer

VALUE_HEAD_FILE = "value_head.safetensors"
_STATE, _TENSORS = "state.json", "state.safetensors"


def save(folder: Path, trainer: Trainer, run: Run, state: Mapping[str, Any] | None = None) -> None:
    """With `state` it is a checkpoint, and else the model alone. The folder appears whole or not at all."""
    with atomic.writing(folder) as partial:
        trainer.policy.model.save_pretrained(partial)
        assert trainer.actor.environment.tokenizer is not None
        trainer.actor.environment.tokenizer.save_pretrained(partial)
        save_file(trainer.policy.value_head.state_dict(), partial / VALUE_HEAD_FILE)
        shutil.copyfile(run.path / CONFIG_FILE, partial / SETTINGS_FILE)
        (partial / "README.md").unlink(missing_ok=True)  # peft's model card, all placeholders
        if state is not None:
            atomic.flush(run.path / METRICS_FILE)
            save_file({name: own.contiguous() for name, own in trainer.tensors().items()}, partial / _TENSORS)
            write_state(partial, state)


def write_state(folder: Path, state: Mapping[str, Any]) -> None:
    with atomic.writing(folder / _STATE) as file:
        file.write_text(json.dumps(state), encoding="utf-8")


def read_state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _STATE).read_bytes()))
    except (OSError, ValueError) as error:
        raise TextEnvError(
            f"Cannot read the checkpoint {folder}: {error}. Every process needs to see it. If it is damaged, "
            "delete it to go on from an earlier one, if there is any."
        ) from None


def restore(folder: Path, trainer: Trainer, state: Mapping[str, Any]) -> None:
    """Into a trainer whose model was loaded from `folder`."""
    try:
        trainer.policy.value_head.load_state_dict(load_file(folder / VALUE_HEAD_FILE))
        trainer.restore(state, load_file(folder / _TENSORS))
    except (OSError, SafetensorError) as error:
        raise TextEnvError(
            f"The checkpoint {folder} is damaged: {error}. Delete it to go on from an earlier one, if there "
            "is any."
        ) from None


def prune(run: Run, asked_for: Sequence[int], limit: int | None, best: int | None) -> None:
    """The latest, the best and the warm start's stay. Of the rest, only those that save_steps asked for."""
    steps = run.checkpoints
    needed = {0, steps[-1], best}.intersection(steps)
    asked = [step for step in steps if step not in needed and step in asked_for]
    room = len(asked) if limit is None else max(limit - len(needed - {0}), 0)
    for step in set(steps) - needed - set(asked[::-1][:room]):
        atomic.remove(run.checkpoint(step))
