"""The default engine. It decodes in this process, with continuous batching and a shared prefix cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ..models import attention, fused_weights
from ..models.decoders import TreeDecoder
from ..models.fused_norms import fused_norms
from ..models.grouping import group, how_many_fit
from ..models.longrope import long_frequencies
from ..models.lora_layer import adapters_cast_once
from ..models.padded_decoder import PaddedDecoder, RestartingDecoder, how_many_rows_fit
from ..models.path import padded_decoder
from ..models.policy import Policy
from .engine import Engine, Generation, GenerationRequest
from .prompt_lookup import HitRates, PromptLookup
from .run_ahead import run_ahead
from .sampling import require_finite, sample_tokens

_PASS_COST_TOKENS = 8  # On a CPU, a pass's fixed cost is that of computing this many tokens.
_MIN_ROWS_TO_FUSE = 16  # Fusing copies the weights, so a session waits until it has sampled this many rows.
_RUN_AHEAD_STEPS = 8
_MIN_CACHE_TOKENS, _MAX_CACHE_TOKENS = 2**14, 2**17


@dataclass(eq=False)
class _Row:
    """An unfinished generation."""

    generation: Generation
    lookup: PromptLookup | None
    output: int = 0
    """The index, among the outputs of the last forward pass, of the logits for this row's next token."""
    draft: list[int] = field(default_factory=list)
    """The draft tokens in that pass. Each one that is accepted makes the following output valid."""

    @property
    def length(self) -> int:
        return len(self.generation.request.prompt_ids) + len(self.generation.token_ids)


class LocalEngine(Engine):
    """Generates with a policy's own weights. `cache_tokens` bounds the KV cache; None sizes it by memory."""

    def __init__(self, policy: Policy, cache_tokens: int | None = _MIN_CACHE_TOKENS) -> None:
        self.policy = policy
        self.context_window = policy.window
        self.cache_tokens = cache_tokens or _default_cache_tokens(policy)
        self.speculative = policy.fast and fused_weights.is_bound_by_weights(policy.model)
        # A sharded layer has its weights only during a pass, so nothing can be prepared from them.
        self.fuse_weights = (
            policy.fast and not policy.is_sharded and fused_weights.is_worthwhile(policy.model)
        )
        can_run_ahead = policy.fast and attention.supports_block_attention(policy.model)
        is_accelerator = policy.model.device.type != "cpu"
        self.run_ahead_steps = _RUN_AHEAD_STEPS if can_run_ahead and is_accelerator else 1
        self.fuse_norms = policy.fast and not policy.is_sharded and is_accelerator
        # Longrope's short and long contexts have a decoder each. `_is_long` says which one is running.
        self._decoders: dict[bool, TreeDecoder | PaddedDecoder | RestartingDecoder] = {}
        self._is_long = False
        self._session_cleanup, self._sampled_rows, self._hit_rates = ExitStack(), 0, HitRates()
        self._running: list[_Row] = []
        self._waiting: list[_Row] = []
        self._has_new_requests = False

    def set_weights(self, policy: Policy) -> None:
        self.policy = policy  # Nothing is copied: each session starts from the policy's own tensors.

    def how_many_fit(self, prompts: Sequence[list[int]], max_new_tokens: int) -> int:
        # Contexts that overflow the cache together would evict each other, and be prefilled at every turn.
        count = how_many_fit if self.policy.fast else how_many_rows_fit
        return count(prompts, self.cache_tokens, max_new_tokens)

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._decoders:
            yield
            return
        policy = self.policy.eval()
        self._decoders = {
            is_long: TreeDecoder(policy.head, self.cache_tokens)
            if policy.fast
            else padded_decoder(policy.model, self.cache_tokens)
            for is_long in {False, policy.longest_short_context is not None}
        }
        self._sampled_rows, self._hit_rates = 0, HitRates()
        try:
            with self._session_cleanup:
                if not policy.is_sharded:
                    self._session_cleanup.enter_context(adapters_cast_once(policy.model))
                if self.fuse_norms:
                    self._session_cleanup.enter_context(fused_norms(policy.model))
                yield
        finally:
            self._decoders, self._running, self._waiting = {}, [], []

    def add(self, request: GenerationRequest) -> None:
        lookup = PromptLookup(request.prompt_ids, self._hit_rates) if self.speculative else None
        self._waiting.append(_Row(Generation(request), lookup))
        self._has_new_requests = True

    @torch.no_grad()
    def step(self, keep_cached: Sequence[list[int]] = ()) -> list[Generation]:
        """Run one prefill or one decoding pass, and sample from it. A GPU takes several decoding passes."""
        assert self._decoders, "step() must be called inside a session"
        self._fuse_when_due()
        # On the padded path a new request waits, because joining would copy the whole batch's cache.
        has_grown_long = any(self.policy.is_long(row.length) != self._is_long for row in self._running)
        if not self._running or has_grown_long or (self._has_new_requests and self.policy.fast):
            logits, hidden = self._prefill(keep_cached)
        elif steps := self._steps_to_run_ahead():
            return self._run_ahead(steps)
        else:
            logits, hidden = self._decode(self._decoders[self._is_long])
        return self._sample(logits, self.policy.values(hidden).tolist())

    def _fuse_when_due(self) -> None:
        before = self._sampled_rows
        self._sampled_rows += len(self._running) + len(self._waiting)
        if self.fuse_weights and before < _MIN_ROWS_TO_FUSE <= self._sampled_rows:
            self._session_cleanup.enter_context(fused_weights.fused(self.policy.model))

    def _prefill(self, keep_cached: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Start a batch with as many rows as fit the cache. Rows that were running are cache hits."""
        rows, self._has_new_requests = self._running + self._waiting, False
        self._is_long = all(self.policy.is_long(row.length) for row in rows)
        postponed = [row for row in rows if self.policy.is_long(row.length) != self._is_long]
        rows = [row for row in rows if self.policy.is_long(row.length) == self._is_long]
        contexts = [row.generation.context for row in rows]
        growth = max(row.generation.tokens_left for row in rows)
        batch = group(contexts, self.cache_tokens, self.policy.fast, growth)[0]
        self._running = [rows[index] for index in batch]
        self._waiting = [rows[index] for index in sorted(set(range(len(rows))).difference(batch))] + postponed
        for output, row in enumerate(self._running):
            row.output, row.draft = output, []
        room = sum(row.generation.tokens_left for row in self._running)
        with long_frequencies(self.policy.model) if self._is_long else nullcontext():
            return self._decoders[self._is_long].start(
                [contexts[index] for index in batch], room, keep_cached
            )

    def _decode(self, decoder: TreeDecoder | PaddedDecoder | RestartingDecoder) -> tuple[Tensor, Tensor]:
        """Feed each running row its last token, followed by its draft tokens."""
        rows = self._running
        # A draft token costs one token. If it is accepted, it saves that token and its row's share of a pass.
        break_even = len(rows) / (len(rows) + _PASS_COST_TOKENS)
        for row in rows:
            row.draft = row.lookup.propose(row.generation.tokens_left - 1, break_even) if row.lookup else []
            if self.policy.is_long(row.length + len(row.draft)) != self._is_long:
                row.draft = []
        chains = [[row.generation.token_ids[-1], *row.draft] for row in rows]
        outputs = decoder.advance([row.output for row in rows], chains)
        for row, first_output in zip(rows, accumulate(map(len, chains), initial=0), strict=False):
            row.output = first_output
        return outputs

    def _steps_to_run_ahead(self) -> int:
        """Return how many passes may follow each other before the host needs to see a token.

        It is 0 if the next pass must be an ordinary one.
        """
        requests = [row.generation.request for row in self._running]
        if self.run_ahead_steps == 1 or any(r.sampling != requests[0].sampling for r in requests):
            return 0
        if any(r.stop is not None and r.stop.forced for r in requests):
            return 1
        steps = min(self.run_ahead_steps, *(row.generation.tokens_left for row in self._running))
        longest = max(row.length for row in self._running) + steps - 1
        return steps if self.policy.is_long(longest) == self._is_long else 0

    def _run_ahead(self, steps: int) -> list[Generation]:
        rows, self._running, finished = self._running, [], []
        decoder = self._decoders[self._is_long]
        assert isinstance(decoder, TreeDecoder)
        generations, outputs = [row.generation for row in rows], [row.output for row in rows]
        for index, samples in enumerate(run_ahead(decoder, self.policy, generations, outputs, steps)):
            row, has_ended = rows[index], False
            for step, sample in enumerate(samples):
                row.output, has_ended = step * len(rows) + index, row.generation.append(*sample)
                # If a forced token has replaced the sampled one, the later samples follow the wrong token.
                if has_ended or row.generation.token_ids[-1] != sample.token:
                    break
            if has_ended:
                finished.append(row.generation)
            else:
                self._running.append(row)
        return finished

    def _sample(self, logits: Tensor, values: list[float]) -> list[Generation]:
        """Sample one token for each running row, and one more for each draft token that is accepted."""
        rows, self._running, finished = self._running, [], []
        while rows:
            sampled, rows = list(_next_tokens(rows, logits)), []
            for row, token, logprob in sampled:
                if row.generation.append(token, logprob, values[row.output]):
                    finished.append(row.generation)
                    continue
                token = row.generation.token_ids[-1]  # A forced token may have replaced the sampled one.
                if row.lookup:
                    row.lookup.add(token)
                if row.draft and row.draft.pop(0) == token:
                    row.output += 1
                    rows.append(row)
                else:
                    self._running.append(row)
        self._running.sort(key=lambda row: row.output)
        return finished


def _next_tokens(rows: Sequence[_Row], logits: Tensor) -> Iterator[tuple[_Row, int, float]]:
    """Yield each row with its next token and that token's log-probability."""
    by_params = defaultdict(list)
    for row in rows:
        by_params[row.generation.request.sampling].append(row)
    for params, batch in by_params.items():
        uniforms = torch.tensor([row.generation.next_uniform() for row in batch], dtype=torch.float64)
        tokens, logprobs = sample_tokens(logits[[row.output for row in batch]], uniforms, params)
        yield from zip(batch, tokens.tolist(), require_finite(logprobs.tolist()), strict=True)


@torch.no_grad()
def _default_cache_tokens(policy: Policy) -> int:
    """Return how many tokens fit in 1 GB, or in a tenth of a GPU.

    It ignores how much memory is free, because that would make batches, and so rounding, differ between runs.
    """
    if not policy.fast:  # A recurrent state has no size per token.
        return _MIN_CACHE_TOKENS
    decoder, device = TreeDecoder(policy.head, budget=1), policy.model.device
    decoder.start([[0]], room=0)
    memory = torch.cuda.get_device_properties(device).total_memory // 10 if device.type == "cuda" else 10**9
    return min(max(int(memory) // decoder.slot_bytes, _MIN_CACHE_TOKENS), _MAX_CACHE_TOKENS)
