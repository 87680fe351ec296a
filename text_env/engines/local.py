"""The default engine. It decodes in this process, with continuous batching and a shared prefix cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import Lock

import torch
from torch import Tensor

from ..models.attention.interface import supports_block_attention
from ..models.decoding.padded_decoder import PaddedDecoder, RestartingDecoder
from ..models.decoding.tree_decoder import TreeDecoder, prefill_tokens
from ..models.kernels import fused_weights
from ..models.kernels.fused_layers import FusedLayers
from ..models.kernels.lora_layer import adapters_cast_once
from ..models.path import padded_decoder, tree_decoder
from ..models.policy import Policy
from ..models.recurrence.mixers import recurrent_layers
from .batching import BatchScheduler, Row
from .engine import Engine, Generation, GenerationRequest
from .run_ahead import run_ahead
from .sampling import PassSampler

_MIN_ROWS_TO_FUSE = 16  # Fusing copies the weights, so a session waits until it has sampled this many rows.
_RUN_AHEAD_STEPS = 8
_MIN_CACHE_TOKENS, _MAX_CACHE_TOKENS = 2**14, 2**17

_Decoder = TreeDecoder | PaddedDecoder | RestartingDecoder


class LocalEngine(Engine):
    """Generates with a policy's own weights. `cache_tokens` bounds the KV cache; None sizes it by memory."""

    def __init__(
        self, policy: Policy, cache_tokens: int | None = _MIN_CACHE_TOKENS, compiles: bool = False
    ) -> None:
        self.policy = policy
        self.context_window = policy.window
        self.cache_tokens = cache_tokens or _default_cache_tokens(policy)
        # After a rejected draft, a recurrent state must be computed again.
        can_draft = policy.fast and not recurrent_layers(policy.model)
        self.speculative = can_draft and fused_weights.is_bound_by_weights(policy.model)
        # A sharded layer has its weights only during a pass, so nothing can be prepared from them.
        can_fuse, is_accelerator = policy.fast and not policy.is_sharded, policy.model.device.type != "cpu"
        self.fuse_weights = can_fuse and fused_weights.is_worthwhile(policy.model)
        self.fuse_layers = can_fuse and compiles
        can_run_ahead = policy.fast and is_accelerator and supports_block_attention(policy.model)
        self.run_ahead_steps = _RUN_AHEAD_STEPS if can_run_ahead else 1
        self._cleanup: ExitStack | None = None  # It is set during a session.
        self._reset()

    def set_weights(self, policy: Policy) -> None:
        self.policy = policy  # Nothing is copied: each session starts from the policy's own tensors.

    def how_many_fit(self, prompts: Sequence[list[int]], max_new_tokens: int) -> int:
        return self._scheduler.how_many_fit(prompts, max_new_tokens)

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._cleanup:
            yield
            return
        policy = self.policy.eval()
        self._reset()
        with ExitStack() as self._cleanup:
            self._cleanup.callback(self._end_session)
            if not policy.is_sharded:
                self._cleanup.enter_context(adapters_cast_once(policy.model))
            self._cleanup.enter_context(policy.fused_norms())
            yield

    def add(self, request: GenerationRequest) -> None:
        self._scheduler.add(request)

    def cancel(self, request: GenerationRequest) -> None:
        self._scheduler.cancel(request)

    @torch.no_grad()
    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        """Run one prefill or one decoding pass, and sample from it. A GPU takes several decoding passes."""
        scheduler, decoder = self._scheduler, self._decoder
        if finished := scheduler.take_wholly_forced():
            return finished
        self._fuse_when_due()
        if batch := scheduler.new_batch(decoder.cached_tokens):
            logits, hidden = self._prefill(batch, keep_cached)
        elif steps := scheduler.steps_to_run_ahead():
            assert isinstance(decoder, TreeDecoder)
            # Autocast would round the float32 outputs of the joined layers.
            if (
                self.fuse_layers
                and not decoder.fused
                and not torch.is_autocast_enabled(self.policy.model.device.type)
            ):
                decoder.fused = FusedLayers(self.policy.model)
            return scheduler.accept_ahead(run_ahead(decoder, self.policy, scheduler.running, steps))
        else:
            logits, hidden = decoder.advance(*scheduler.next_chains())
        return scheduler.accept(PassSampler(self.policy, scheduler.ready, logits, hidden))

    def _prefill(self, batch: list[Row], keep_cached: Sequence[list[int]]) -> tuple[Tensor | None, Tensor]:
        """Start a batch. Rows that were running are cache hits."""
        policy, length = self.policy, batch[0].length
        self._decoder = decoder = self._decoders[policy.length_limit(length)]
        part = prefill_tokens(policy.model)
        contexts, room = self._scheduler.start(batch, lambda context: decoder.known_length(context) + part)
        with policy.prefilling(length):
            return decoder.start(contexts, room, keep_cached)

    def _fuse_when_due(self) -> None:
        assert self._cleanup, "step() must be called inside a session"
        before = self._sampled_rows
        self._sampled_rows += len(self._scheduler.running) + len(self._scheduler.waiting)
        if self.fuse_weights and before < _MIN_ROWS_TO_FUSE <= self._sampled_rows:
            self._cleanup.enter_context(fused_weights.fused(self.policy.model))

    def _reset(self) -> None:
        """Forget all rows and caches."""
        policy, budget = self.policy, self.cache_tokens
        options = self.speculative, self.run_ahead_steps, self.serves_clients
        self._scheduler = BatchScheduler(budget, policy.fast, policy.length_limit, *options)
        self._decoders = defaultdict[float, _Decoder](
            lambda: tree_decoder(policy.head, budget) if policy.fast else padded_decoder(policy.model, budget)
        )
        self._decoder, self._sampled_rows = self._decoders[policy.length_limit(1)], 0

    def _end_session(self) -> None:
        self._cleanup = None
        self._reset()


class SharedModelEngine(LocalEngine):
    """Has the model of `engine`, and its own cache. Engines with the same `lock` take turns at each pass."""

    def __init__(self, engine: LocalEngine, lock: Lock) -> None:
        super().__init__(engine.policy, engine.cache_tokens)
        self._lock = lock

    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        with self._lock:
            return super().step(keep_cached)


@torch.no_grad()
def cache_bytes_per_token(policy: Policy) -> int:
    """Measure it, for a policy on the fast path."""
    decoder = tree_decoder(policy.head, budget=1)
    decoder.start([[0]], room=0)
    return decoder.slot_bytes


def _default_cache_tokens(policy: Policy) -> int:
    """Return how many tokens fit in 1 GB, or in a tenth of a GPU.

    It ignores how much memory is free, because that would make batches, and so rounding, differ between runs.
    """
    if not policy.fast:  # A recurrent state has no size per token.
        return _MIN_CACHE_TOKENS
    device = policy.model.device
    memory = torch.cuda.get_device_properties(device).total_memory // 10 if device.type == "cuda" else 10**9
    return min(max(int(memory) // cache_bytes_per_token(policy), _MIN_CACHE_TOKENS), _MAX_CACHE_TOKENS)
