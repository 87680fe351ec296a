"""Data parallelism across processes.

Every process keeps all the episodes and the whole state of the run. Only the rollouts and the passes through
the model are divided. So no process waits for a batch that another lacks, and the main one can save alone.
`lockstep.py` extends this to processes that each hold a part of the model.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ...errors import TextEnvError, explained
from . import collectives
from .collectives import gloo_group

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Parameter

Item = TypeVar("Item")
_BUCKET_ELEMENTS = 2**22  # This is the size of one all-reduce or broadcast.


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    channel: str = "main"
    """Two threads can gather at the same time if they use different channels."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's slice of `items`. It is contiguous, as neighbours often share a prefix."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def gather(self, work: Callable[[], Iterable[Item]]) -> list[Item]:
        """Run `work` in every process, and concatenate the results in rank order.

        If `work` fails in one process, every process raises an error.
        """
        if self.count == 1:
            return list(work())
        try:
            result = list(work())
        except Exception as error:
            return self._exchange(error)
        return self._exchange(result)

    def _exchange(self, outcome: list[Item] | Exception) -> list[Item]:
        sent = str(explained(outcome) or repr(outcome)) if isinstance(outcome, Exception) else outcome
        parts = collectives.gather_objects(sent, gloo_group(self.channel))
        if isinstance(outcome, Exception):
            raise outcome
        for rank, part in enumerate(parts):
            if isinstance(part, str):
                raise TextEnvError(f"In process {rank}: {part}")
        return [item for part in parts for item in part]

    def on_main(self, work: Callable[[], Item]) -> Item:
        """Run `work` in the main process, and return its result in every process."""
        return self.gather(lambda: [work()] if self.is_main else [])[0]

    def on_all(self, work: Callable[[], object]) -> None:
        """Run `work` in every process. If it fails in one, every process raises an error."""

        def without_result() -> list[None]:
            work()
            return []

        self.gather(without_result)

    def barrier(self) -> None:
        """Wait until every process has come here."""
        self.gather(list)

    def on_channel(self, channel: str) -> "Processes":
        """Return the same processes, for work on another thread that does not use the model."""
        if self.count > 1:
            gloo_group(channel)  # All processes must create it together.
        return Processes(self.rank, self.count, channel)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Surround each backward pass with this."""
        yield

    def gradient_norm(self, gradients: Sequence["Tensor"]) -> "Tensor":
        from torch.nn.utils import get_total_norm

        return get_total_norm(gradients)

    def sum_gradients(self, parameters: Sequence["Parameter"]) -> None:
        """Sum the gradients over the processes. A gradient that is None in all of them stays None."""
        if self.count == 1:
            return
        import torch

        with_gradient = set(self.gather(lambda: (i for i, p in enumerate(parameters) if p.grad is not None)))
        for i in with_gradient:
            if parameters[i].grad is None:
                parameters[i].grad = torch.zeros_like(parameters[i])
        _in_buckets([p.grad for p in parameters if p.grad is not None], torch.distributed.all_reduce)

    def copy_from_main(self, parameters: Iterable["Parameter"]) -> None:
        if self.count > 1:
            import torch

            _in_buckets([p.data for p in parameters], torch.distributed.broadcast, 0)


SINGLE_PROCESS = Processes()


def launched() -> int:
    """Return the number of processes that the launcher has started, on all machines."""
    names = "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


def launcher_settings() -> dict[str, Any]:
    """Return the settings that follow from accelerate's FSDP config. Raise for options that cannot be met."""
    if not is_set("ACCELERATE_USE_FSDP"):
        return {}
    for option in "OFFLOAD_PARAMS", "ACTIVATION_CHECKPOINTING_OFFLOAD":
        if is_set(f"FSDP_{option}"):
            raise TextEnvError(f"text-env does not offload to the CPU. Set fsdp_{option.lower()} to false.")
    for option in "RESHARD_AFTER_FORWARD", "SHARDING_STRATEGY":
        value = os.environ.get(f"FSDP_{option}", "true")
        if value.lower() not in ("true", "1", "full_shard", "none"):
            raise TextEnvError(
                f"text-env shards every layer fully, so fsdp_{option.lower()} cannot be {value}."
            )
    checkpointing = {"gradient_checkpointing": True} if is_set("FSDP_ACTIVATION_CHECKPOINTING") else {}
    return {"fsdp": True} | checkpointing


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def current_processes() -> Processes:
    """Return the processes of this run. The `Accelerator` must have been created first."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
        return SINGLE_PROCESS
    gloo_group()  # All processes must create it together.
    return Processes(distributed.get_rank(), distributed.get_world_size())


def _in_buckets(tensors: Sequence["Tensor"], collective: Callable[..., Any], *arguments: Any) -> None:
    import torch

    buckets: list[list[Tensor]] = []
    size = 0
    for tensor in tensors:
        if not buckets or size + tensor.numel() > _BUCKET_ELEMENTS or tensor.dtype != buckets[-1][0].dtype:
            buckets, size = [*buckets, []], 0
        buckets[-1].append(tensor)
        size += tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collectives.run(collective, flat, *arguments)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
