"""The padded path's decoders, for models that cannot attend over a prefix tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..attention.prefix_tree import common_prefix_length
from ..forward import passes
from ..forward.passes import Model
from .padded_batch import CachedForward, PaddedBatch, join

PASS_TOKENS = 512  # This limit per forward pass bounds the activations of a prefill.
_ROWS_PER_PASS = 16  # Chunked scans pad each row to as many as 256 tokens, so short rows are costly too.
_MIN_SHARED_TOKENS = 16  # A shorter common prefix does not repay a forward pass of its own.


class PaddedDecoder:
    """Decodes a padded batch. A row's cache is set aside when its turn ends, and its next turn resumes it.

    A recurrent state cannot be rewound, so a context resumes only a row whose tokens are all a prefix of it.
    Unless the model `resumes_in_chunks`, a row that has a cache takes its new tokens one at a time.
    """

    def __init__(self, model: Model, budget: int, resumes_in_chunks: bool) -> None:
        self._forward = CachedForward(model)
        self._budget, self._resumes_in_chunks = budget, resumes_in_chunks
        self._running = PaddedBatch([])
        self._kept: list[PaddedBatch] = []  # Each of these has one row.
        self._shared = PaddedBatch([[]])  # This row holds the prompt that the contexts have in common.

    @property
    def cached_tokens(self) -> int:
        batches = (batch.tokens for batch in (self._running, *self._kept))
        return sum(len(rows) * max(map(len, rows), default=0) for rows in batches)

    def known_length(self, context: list[int]) -> int:
        rows = (row for batch in (self._running, self._shared, *self._kept) for row in batch.tokens)
        return max((len(row) for row in rows if context[: len(row)] == row), default=0)

    def start(
        self, contexts: list[list[int]], room: int, keep_cached: Sequence[list[int]] = ()
    ) -> tuple[Tensor, Tensor]:
        """Prefill the tokens of `contexts` that are not cached.

        The rows that `keep_cached` extends are kept if they fit the budget beside the new batch and its
        `room`. All other rows are dropped, so there is at most one recurrent state for each live episode.
        """
        self._keep_only_running([])
        distinct = [list(context) for context in dict.fromkeys(map(tuple, contexts))]
        if any(self._longest_prefix(context).cache is None for context in distinct):
            self._share_prefix(distinct)
        rows = [self._longest_prefix(context) for context in distinct]
        self._evict(keep_cached, self._budget - len(contexts) * max(map(len, contexts)) - room)
        outputs = self._prefill(rows, distinct)
        order = [distinct.index(context) for context in contexts]
        self._running = join([rows[index] for index in order])
        logits, hidden = (torch.stack([outputs[index][part] for index in order]) for part in (0, 1))
        return logits, hidden

    def advance(self, rows: Sequence[int], chains: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        self._keep_only_running(rows)
        return self._running.feed(self._forward, chains)

    def _keep_only_running(self, rows: Sequence[int]) -> None:
        """Reduce the running batch to `rows`, and set its other rows aside."""
        every_row = list(range(len(self._running.tokens)))
        if list(rows) != every_row:
            self._kept += [self._running.select([row]) for row in every_row if row not in rows]
            self._running = self._running.select(rows) if rows else PaddedBatch([])

    def _longest_prefix(self, context: list[int]) -> PaddedBatch:
        """Return the longest cached row that `context` extends by at least one token, or an empty row."""
        best = PaddedBatch([[]])
        for row in (self._shared, *self._kept):
            (tokens,) = row.tokens
            if len(best.tokens[0]) < len(tokens) < len(context) and context[: len(tokens)] == tokens:
                best = row
        return best

    def _share_prefix(self, contexts: list[list[int]]) -> None:
        length = min(common_prefix_length(min(contexts), max(contexts)), min(map(len, contexts)) - 1)
        # Without chunks, sharing would make each row take the rest of its first pass token by token.
        if len(contexts) > 1 and length >= (_MIN_SHARED_TOKENS if self._resumes_in_chunks else PASS_TOKENS):
            rows = [PaddedBatch([[]])]
            self._prefill(rows, [contexts[0][:length]])
            (self._shared,) = rows

    def _evict(self, keep_cached: Iterable[list[int]], spare_tokens: int) -> None:
        kept = []
        for row in map(self._longest_prefix, keep_cached):
            if row is not self._shared and 0 < len(row.tokens[0]) <= spare_tokens:
                kept.append(row)
                spare_tokens -= len(row.tokens[0])
        self._kept = kept

    def _prefill(
        self, rows: list[PaddedBatch], contexts: list[list[int]]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Replace each of `rows` with a row that holds its whole context. Return each row's last output."""
        outputs = {}
        while any(todo := [c[len(row.tokens[0]) :] for row, c in zip(rows, contexts, strict=True)]):
            for indices, size, per_pass in list(self._batches(rows, todo)):
                batch = join([rows[index] for index in indices])
                for start in range(0, size, per_pass):
                    chains = [todo[index][start : start + per_pass] for index in indices]
                    logits, hidden = batch.feed(self._forward, chains)
                for row, index in enumerate(indices):
                    # The copy frees the hidden states of the pass's other tokens.
                    rows[index], outputs[index] = batch.select([row]), (logits[row], hidden[row].clone())
        return outputs

    def _batches(
        self, rows: list[PaddedBatch], todo: list[list[int]]
    ) -> Iterator[tuple[list[int], int, int]]:
        """Yield rows that take equally many tokens next, that number, and how many of them a pass takes."""
        by_size, stepwise = defaultdict(list), []
        for index, (row, tokens) in enumerate(zip(rows, todo, strict=True)):
            if tokens and (row.cache is None or self._resumes_in_chunks):
                by_size[min(len(tokens), PASS_TOKENS), row.cache is None].append(index)
            elif tokens:
                stepwise.append(index)
        for (size, _), indices in by_size.items():
            count = min(PASS_TOKENS // size, _ROWS_PER_PASS)
            for first in range(0, len(indices), count):
                yield indices[first : first + count], size, size
        if stepwise := stepwise[:PASS_TOKENS]:
            yield stepwise, min(len(todo[index]) for index in stepwise), 1


class RestartingDecoder:
    """The fallback for a cache whose rows cannot be separated. It prefills every context at every turn.

    A pass of the prefill takes at most `pass_tokens` tokens. If that is None, it takes the whole batch.
    """

    def __init__(self, model: Model, pass_tokens: int | None) -> None:
        self._forward, self._pass_tokens = CachedForward(model), pass_tokens
        self._mask = torch.empty(0, 0)

    @property
    def cached_tokens(self) -> int:
        return self._mask.numel()

    def known_length(self, context: list[int]) -> int:
        return len(context)  # Nothing is resumed, so a context must be given whole.

    def start(
        self, contexts: list[list[int]], room: int, keep_cached: Sequence[list[int]] = ()
    ) -> tuple[Tensor, Tensor]:
        self._cache, self._rows = self._forward.new_cache(), list(range(len(contexts)))
        ids, self._mask = passes.padded(contexts, "left", self._forward.model.device)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)
        self._positions = positions[:, -1:].clone()
        width = max(1, (self._pass_tokens or ids.numel()) // len(contexts))
        for start in range(0, ids.shape[1], width):
            new = slice(start, start + width)
            outputs = self._forward(self._cache, ids[:, new], self._mask[:, : new.stop], positions[:, new])
        return outputs

    def advance(self, rows: Sequence[int], chains: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        # A finished row stays in the batch. Its position stops advancing, so it never exceeds the window.
        self._rows = [self._rows[row] for row in rows]
        ids = torch.zeros_like(self._positions)
        ids[self._rows] = torch.tensor(chains, device=ids.device)
        self._mask = torch.cat([self._mask, torch.ones_like(ids)], dim=1)
        self._positions[self._rows] += 1
        logits, hidden = self._forward(self._cache, ids, self._mask, self._positions)
        return logits[self._rows], hidden[self._rows]
