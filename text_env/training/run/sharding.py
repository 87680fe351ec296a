"""Sets a run up for `--fsdp`, and refuses what cannot be sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import TextEnvError
from ...models.distributed.lockstep import Lockstep, ShardedProcesses
from ...models.distributed.processes import Processes
from ...models.distributed.sharded_saving import ShardedSaver
from ...models.loading.source import ModelSource
from ...models.policy import Policy
from .. import signals
from ..trainer import Trainer
from . import stored_tensors
from .checkpoints import SAVE_SHARDS
from .supplied import Supplied


def check_can_shard(source: ModelSource, use_lora: bool, supplied: Supplied, precision: str) -> None:
    if supplied.needs_copy:
        raise TextEnvError(
            "With fsdp, each process loads only its part of the model. Save the model and its tokenizer in a "
            "folder, and pass that folder."
        )
    if source.is_adapter and not use_lora:
        raise TextEnvError(
            f"--fsdp cannot merge the adapter in {source.name}. Run text-env export, and train its result."
        )
    if precision == "fp16":
        raise TextEnvError("--fsdp does not work with fp16 mixed precision. Use bf16.")


def sharded_processes(policy: Policy, processes: Processes, max_length: int | None) -> ShardedProcesses:
    """Return the processes for a sharded policy. They need one forward pass for each backward pass."""
    if not policy.head.is_known:
        raise TextEnvError("--fsdp does not work with a model that does more than scale and cap its logits.")
    if (limit := policy.longest_short_context) and (max_length or policy.window or 0) > limit:
        raise TextEnvError(
            f"This model uses longrope past {limit} tokens, which --fsdp does not support. "
            f"Pass --max_length {limit}."
        )
    lockstep = Lockstep(policy)
    policy.save_model = ShardedSaver(lockstep)
    return ShardedProcesses(processes.rank, processes.count, lockstep=lockstep)


@contextmanager
def saving_together(trainer: Trainer, folder: Path) -> Iterator[None]:
    """Inside this block, a sharded trainer can save checkpoints in the run's `folder`, also on a signal."""
    if not isinstance(processes := trainer.processes, ShardedProcesses):
        yield
        return
    if not all(processes.gather(lambda: [folder.is_dir()])):
        raise TextEnvError(
            f"With --fsdp, every machine writes to {folder}, but one does not see that folder."
        )
    engine = trainer.runner.player.engine
    assert engine is not None
    lockstep, postponed = processes.lockstep, signals.Postponed(engine.abort)
    lockstep.actions[SAVE_SHARDS] = lambda partial: stored_tensors.save_shards(partial, trainer.tensors())
    lockstep.signals = postponed
    with postponed.active():
        yield
