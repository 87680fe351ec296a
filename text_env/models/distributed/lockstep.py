"""Keeps the processes of a sharded model in step, although each has other work.

With FSDP2, every process must take part in every pass. So a process announces each pass before it runs it.
One that has run out of work joins the others' passes with a single token, and with a gradient of zero, until
all have finished. Errors and signals travel with the announcements, so no process is left waiting.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import Parameter
from torch.nn.utils import get_total_norm

from ...errors import TextEnvError
from ..policy import Context, Policy
from ..shards import is_sharded, local
from . import collectives
from .collectives import STOPPED, gloo_group
from .processes import Processes

Item = TypeVar("Item")


class _Move(IntEnum):
    FORWARD = 0
    FORWARD_WITH_GRADIENT = 1
    BACKWARD = 2
    JOINT_ACTION = 3
    FAILED = 4


class _Abandoned(Exception):
    """Ends this process's work, because that of another process has failed."""


class Signals(Protocol):
    """How a process reports a signal that it has received."""

    def pending(self) -> tuple[int, bool]:
        """Return the number of a signal, or 0, and whether the process is in work that has to finish."""

    def deliver(self, number: int) -> None:
        """Raise the signal's exception. All processes are asked to at the same point."""


class Lockstep:
    """Attaches to a sharded policy. From then on, each of its passes is announced."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.signals: Signals | None = None
        self.actions: dict[str, Callable[..., Any]] = {}
        """What the main process can ask all processes to do together, by name."""
        self.is_broken = False
        """A pass has failed halfway, so the processes can never agree again."""
        self._is_in_pass = self._is_helping = False
        policy.model.register_forward_pre_hook(self._before_forward, prepend=True)
        policy.model.register_forward_hook(self._after_forward)

    def run(self, work: Callable[[], Iterable[Item]]) -> list[Item]:
        """Do this process's work, and then help the others until they have done theirs."""
        self.policy.model.reshard()
        try:
            try:
                result = list(work())
            except _Abandoned:
                return []
            except Exception:
                if not (self._is_in_pass or self.is_broken):
                    self._announce(_Move.FAILED)
                raise
            self._help()
            return result
        finally:
            self.is_broken |= self._is_in_pass
            if not self.is_broken:
                self.policy.model.reshard()  # Weights that stayed gathered would miss the next change.

    def jointly(self, action: str, *arguments: Any) -> Any:
        """Run one of `actions` in all processes. Only the main process calls this, inside `on_main`."""
        self._announce_or_abandon(_Move.JOINT_ACTION)
        return self._act([action, arguments])

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._announce_or_abandon(_Move.BACKWARD)
        self._is_in_pass = True
        yield
        self._is_in_pass = False

    def _before_forward(self, *_: Any) -> None:
        self._announce_or_abandon(_Move.FORWARD_WITH_GRADIENT if torch.is_grad_enabled() else _Move.FORWARD)
        self._is_in_pass = True

    def _after_forward(self, *_: Any) -> None:
        self._is_in_pass = False

    def _help(self) -> None:
        logprobs = torch.zeros(())
        self._is_helping = True
        try:
            while (move := self._announce(None)) not in (None, _Move.FAILED):
                if move is _Move.JOINT_ACTION:
                    with suppress(OSError):  # The main process gets the same error, and reports it.
                        self._act([None, None])
                elif move is _Move.BACKWARD:
                    with self.backward_pass():
                        torch.autograd.backward(logprobs, torch.zeros_like(logprobs))
                else:
                    with torch.set_grad_enabled(move is _Move.FORWARD_WITH_GRADIENT):
                        logprobs = self.policy([Context([0, 0], [1])], 1.0).logprobs
        finally:
            self._is_helping = False

    def _act(self, call: list[Any]) -> Any:
        distributed.broadcast_object_list(call, 0, gloo_group())
        self._is_in_pass = True
        try:
            result = self.actions[call[0]](*call[1])
        except OSError:  # An action raises this in all processes together.
            self._is_in_pass = False
            raise
        self._is_in_pass = False
        return result

    def _announce_or_abandon(self, move: _Move) -> None:
        if not self._is_helping and self._announce(move) is _Move.FAILED:
            raise _Abandoned

    def _announce(self, move: _Move | None) -> _Move | None:
        """Return the move that all processes make next, or None if all have finished."""
        pending = self.signals.pending() if self.signals else (0, False)
        numbers = torch.tensor([*(kind is move for kind in _Move), *pending], dtype=torch.long)
        was_broken, self.is_broken = self.is_broken, True
        if was_broken:
            raise TextEnvError(STOPPED)
        collectives.run(distributed.all_reduce, numbers, distributed.ReduceOp.MAX, group=gloo_group())
        *wanted, signal, must_finish = numbers.tolist()
        moves = [kind for kind in _Move if wanted[kind]]
        if len(moves) > 1 and _Move.FAILED not in moves:
            raise TextEnvError("Under --fsdp, the processes cannot run different kinds of pass at once.")
        self.is_broken = False
        if signal and self.signals and not must_finish:
            self.signals.deliver(signal)
        return max(moves, default=None)


@dataclass(frozen=True, kw_only=True)
class ShardedProcesses(Processes):
    """Processes that each hold a part of the model. Only the small value head is whole in all of them."""

    lockstep: Lockstep

    def gather(self, work: Callable[[], Iterable[Item]]) -> list[Item]:
        try:
            result = self.lockstep.run(work)
        except Exception as error:
            if self.lockstep.is_broken:  # The others are inside a pass, and learn of it when this one exits.
                if isinstance(error, RuntimeError) and "connection" in str(error).lower():
                    raise TextEnvError(STOPPED) from error
                raise
            return self._exchange(error)
        return self._exchange(result)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        with self.lockstep.backward_pass():
            yield

    def sum_gradients(self, parameters: Sequence[Parameter]) -> None:
        super().sum_gradients([weight for weight in parameters if not is_sharded(weight)])

    def copy_from_main(self, parameters: Iterable[Parameter]) -> None:
        super().copy_from_main([weight for weight in parameters if not is_sharded(weight)])

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        parts = [local(gradient) for gradient in gradients if is_sharded(gradient) or self.is_main]
        norm = get_total_norm(parts)
        return norm.new_tensor(math.hypot(*self.gather(lambda: [norm.item()])))
