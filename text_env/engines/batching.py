"""Continuous batching for the local engine: which rows run in the next pass. It uses no tensors.

Most turns end long before their token limit, so a row is given room for its next few tokens only. When the
cache is full, the youngest rows pause. They are prefilled again once there is room.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import NamedTuple

from ..models.attention.grouping import how_many_fit, how_many_rows_fit
from ..models.attention.prefix_tree import common_prefix_length
from ..records.picture import outside_pictures
from .engine import Generation, GenerationRequest
from .prompt_lookup import HitRates, PromptLookup

_PASS_COST_TOKENS = 8  # On a CPU, a pass's fixed cost is that of computing this many tokens.
_HEADROOM_TOKENS = 64  # Each row of a new batch has room for this many more tokens.
_PASSES_BETWEEN_JOINS = 32  # Joining a padded batch copies its whole cache, so it must be rare.


class Sample(NamedTuple):
    token: int
    logprob: float
    value: float


@dataclass(eq=False)
class Row:
    """An unfinished generation."""

    generation: Generation
    lookup: PromptLookup | None
    arrival: int
    output: int = 0
    """The index, among the outputs of the last forward pass, of the logits for this row's next token."""
    draft: list[int] = field(default_factory=list)
    """The draft tokens in that pass. Each one that is accepted makes the following output valid."""
    unfed: list[int] = field(default_factory=list)
    """The generation's last tokens, which no pass has had yet. All but the first were forced."""

    def append(self, sample: Sample) -> bool:
        """Append a sampled token, and any forced ones after it. Return whether the generation has ended."""
        generation, count = self.generation, len(self.generation.token_ids)
        if generation.append(*sample) or generation.append_forced(0.0):
            return True
        self.unfed = generation.token_ids[count:]
        return False

    @property
    def length(self) -> int:
        return len(self.generation.request.prompt_ids) + len(self.generation.token_ids)

    @property
    def headroom(self) -> int:
        return min(self.generation.tokens_left, _HEADROOM_TOKENS)


@dataclass(eq=False)
class BatchScheduler:
    """The rows of one session, which are either running or waiting."""

    cache_tokens: int
    as_tree: bool
    """Whether the rows share a prefix tree, and not a padded batch."""
    length_limit: Callable[[int], float] = lambda _: math.inf
    """For a context's length, how long it may grow before it needs a new batch, with others of its limit."""
    speculative: bool = False
    run_ahead_steps: int = 1
    serves_clients: bool = False

    def __post_init__(self) -> None:
        self.running: list[Row] = []
        self.waiting: list[Row] = []
        self._wholly_forced: list[Generation] = []
        self._arrivals, self._hit_rates = count(), HitRates()
        self._may_admit = False  # A row has come or gone since the batch was chosen.
        self._passes_until_join = 0
        # The batch is chosen again before its cache or one of its rows outgrows these.
        self._max_cached = self._max_length = math.inf
        self._turn_count = self._turn_tokens = 0  # These describe the finished generations.

    def how_many_fit(self, prompts: Sequence[list[int]], max_new_tokens: int) -> int:
        # Contexts that overflow the cache together would evict each other, and be prefilled at every turn.
        usual_turn = self._turn_tokens // max(self._turn_count, 1)
        fitting = how_many_fit if self.as_tree else how_many_rows_fit
        return fitting(prompts, self.cache_tokens, min(max_new_tokens, usual_turn + _HEADROOM_TOKENS))

    def add(self, request: GenerationRequest) -> None:
        if (generation := Generation(request)).append_forced(0.0):
            self._wholly_forced.append(generation)
            return
        lookup = PromptLookup(generation.context, self._hit_rates) if self.speculative else None
        self.waiting.append(Row(generation, lookup, next(self._arrivals)))
        self._may_admit = True
        if self.as_tree:
            self._passes_until_join = 0

    def take_wholly_forced(self) -> list[Generation]:
        """Return the generations that have ended without needing a pass."""
        finished, self._wholly_forced = self._wholly_forced, []
        return finished

    def cancel(self, request: GenerationRequest) -> None:
        self.running = [row for row in self.running if row.generation.request is not request]
        self.waiting = [row for row in self.waiting if row.generation.request is not request]
        self._may_admit = True

    def new_batch(self, cached_tokens: int) -> list[Row]:
        """Return the rows that should be running, or nothing if the running batch can go on as it is."""
        coming = sum(
            max(min(self.run_ahead_steps, row.generation.tokens_left), len(row.unfed)) for row in self.running
        )
        longest = max((row.length for row in self.running), default=None)
        must_change = not longest or longest > self._max_length or cached_tokens + coming > self._max_cached
        if not (must_change or (self.waiting and self._may_admit and self._passes_until_join <= 0)):
            return []
        rows, self._may_admit = sorted(self.running + self.waiting, key=lambda row: row.arrival), False
        limit = self.length_limit(min(row.length for row in rows))
        rows = [row for row in rows if row.length <= limit]
        contexts, growths = [row.generation.context for row in rows], [row.headroom for row in rows]
        batch = [rows[i] for i in next_batch(contexts, growths, self._budget(rows), self.as_tree)]
        return batch if must_change or set(batch) != set(self.running) else []

    def start(self, batch: list[Row], reach: Callable[[list[int]], int]) -> tuple[list[list[int]], int]:
        """Make `batch` the running rows. Return the contexts to prefill, and the room that they need to grow.

        Among clients, a new prompt is read only up to its `reach` at each step, while the other rows go on.
        """
        rows, contexts = self.running + self.waiting, [row.generation.context for row in batch]
        for output, (row, context) in enumerate(zip(batch, contexts, strict=True)):
            row.output, row.draft, row.unfed = output, [], []
            if self.serves_clients and row not in self.running:
                del context[outside_pictures(context, reach(context)) :]
        self.running = [row for row in batch if len(contexts[row.output]) == row.length]
        running = set(self.running)
        self.waiting = [row for row in rows if row not in running]
        self._passes_until_join, self._max_length = _PASSES_BETWEEN_JOINS, self.length_limit(batch[0].length)
        room, budget = sum(row.headroom for row in batch), self._budget(rows)
        if len(running) < len(batch):
            self._max_cached = 0  # The next step must be a prefill too.
        else:  # Nothing can be freed for a row that exceeds the budget on its own.
            self._max_cached = math.inf if len(batch) == 1 and batch[0].length + room > budget else budget
        return contexts, room

    def next_chains(self) -> tuple[list[int], list[list[int]]]:
        """Plan one decoding pass. Return each row's last output, and its unfed and draft tokens."""
        rows, outputs = self.running, [row.output for row in self.running]
        # A draft token costs one token. If it is accepted, it saves that token and its row's share of a pass.
        break_even = len(rows) / (len(rows) + _PASS_COST_TOKENS)
        for row in rows:
            # A draft would need logits for tokens that a short list of allowed ones does without.
            lookup = None if isinstance(row.generation.next_allowed, tuple) else row.lookup
            draft = lookup.propose(row.generation.tokens_left - 1, break_even) if lookup else []
            row.draft = draft if row.length + len(draft) <= self._max_length else []
        chains = [[*row.unfed, *row.draft] if self.as_tree else row.unfed[:1] for row in rows]
        for row, chain, end in zip(rows, chains, accumulate(map(len, chains)), strict=True):
            row.output, row.unfed = end - len(row.draft) - 1, row.unfed[len(chain) :]
        self._passes_until_join -= 1
        return outputs, chains

    def steps_to_run_ahead(self) -> int:
        """Return how many passes may follow each other before the host needs to see a token.

        It is 0 if the next pass must be an ordinary one.
        """
        requests = [row.generation.request for row in self.running]
        if self.run_ahead_steps == 1 or any(
            r.alternatives or r.sampling != requests[0].sampling for r in requests
        ):
            return 0
        if any(len(row.unfed) > 1 or row.generation.next_allowed is not None for row in self.running):
            return 0
        steps = min(self.run_ahead_steps, *(row.generation.tokens_left for row in self.running))
        return steps if max(row.length for row in self.running) + steps - 1 <= self._max_length else 0

    @property
    def ready(self) -> list[Row]:
        """The running rows whose next token can be sampled from the last pass."""
        return [row for row in self.running if not row.unfed]

    def accept(self, sample: Callable[[list[Row]], Iterable[tuple[Row, Sample]]]) -> list[Generation]:
        """Give each ready row a token, and one more for each accepted draft token. Return what ended."""
        rows, self.running, finished = self.ready, [row for row in self.running if row.unfed], []
        while rows:
            sampled, rows = list(sample(rows)), []
            for row, next_sample in sampled:
                if row.append(next_sample):
                    finished.append(row.generation)
                    continue
                if row.lookup:
                    row.lookup.add(row.unfed[0], row.unfed[1:])
                drafted = common_prefix_length(row.draft, row.unfed)
                row.output += drafted
                row.draft, row.unfed = row.draft[drafted:], row.unfed[drafted:]
                (self.running if row.unfed else rows).append(row)
        self.running.sort(key=lambda row: row.output)
        return self._count(finished)

    def accept_ahead(self, samples_by_row: Sequence[Sequence[Sample]]) -> list[Generation]:
        """Like `accept`, for the samples of several passes, whose outputs are numbered pass by pass."""
        rows, self.running, finished = self.running, [], []
        for index, (row, samples) in enumerate(zip(rows, samples_by_row, strict=True)):
            for step, sample in enumerate(samples):
                row.output, has_ended = step * len(rows) + index, row.append(sample)
                # The later samples were drawn with no forced token before them, and with no constraint.
                if has_ended or len(row.unfed) > 1 or row.generation.next_allowed is not None:
                    break
            if has_ended:
                finished.append(row.generation)
            else:
                self.running.append(row)
        self._passes_until_join -= len(samples_by_row[0])
        return self._count(finished)

    def _count(self, finished: list[Generation]) -> list[Generation]:
        self._may_admit |= bool(finished)
        self._turn_count += len(finished)
        self._turn_tokens += sum(len(generation.token_ids) for generation in finished)
        return finished

    def _budget(self, rows: Sequence[Row]) -> int:
        """Among clients, the longest row never has more than half the cache, so that another fits too."""
        longest = max(row.length for row in rows) + _HEADROOM_TOKENS
        return max(self.cache_tokens, 2 * longest) if self.serves_clients else self.cache_tokens


def next_batch(
    contexts: Sequence[list[int]], growths: Sequence[int], budget: int, as_tree: bool
) -> list[int]:
    """Return the indices of the contexts that fit in `budget` tokens, each with room for its growth.

    The contexts come oldest first. The oldest is always taken, so that each gets its turn. One that does not
    fit is passed over, so that it does not hold up smaller ones. A prefix tree costs its number of nodes, and
    a padded batch costs its rows times its longest row. The result is sorted by tokens for a tree, so that
    shared prefixes are adjacent, and by length for a padded batch.
    """
    batch: list[int] = []
    taken: list[list[int]] = []  # For a tree, these are the batch's contexts in sorted order.
    tokens = room = longest = 0
    for index, (context, growth) in enumerate(zip(contexts, growths, strict=True)):
        position = bisect_left(taken, context)
        if as_tree:
            neighbours = taken[max(position - 1, 0) : position + 1]
            shared = max((common_prefix_length(context, other) for other in neighbours), default=0)
            with_context = tokens + len(context) - shared
        else:
            with_context = (len(batch) + 1) * max(longest, len(context))
        if not batch or with_context + room + growth <= budget:
            tokens, room, longest = with_context, room + growth, max(longest, len(context))
            batch.append(index)
            if as_tree:
                taken.insert(position, context)
    return sorted(batch, key=lambda index: contexts[index] if as_tree else [len(contexts[index])])
