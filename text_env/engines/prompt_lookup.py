"""Prompt-lookup speculative decoding: draft tokens are copied from earlier in the same context.

A draft token is accepted only if the engine would have sampled it anyway, so drafts save forward passes and
never change the output. Nothing is remembered from one session to the next. A resumed run therefore makes
the same passes as an uninterrupted one, and rounds in the same way.
"""

from collections.abc import Sequence
from itertools import count, takewhile

from ..records.picture import is_picture_token

_MAX_NGRAM = 4
_LOOKBACK_TOKENS = 2048  # This limit keeps the cost of a request from growing with its prompt.
_MAX_DRAFT_TOKENS = 8


class HitRates:
    """How often the token that followed an n-gram before has followed it again, for each n."""

    def __init__(self) -> None:
        # The counts begin as a guess that a longer match is right more often.
        self._hits = list(range(_MAX_NGRAM + 1))
        self._trials = [_MAX_NGRAM + 1] * (_MAX_NGRAM + 1)

    def record(self, size: int, is_hit: bool) -> None:
        self._hits[size] += is_hit
        self._trials[size] += 1

    def __getitem__(self, size: int) -> float:
        size = min(size, _MAX_NGRAM)
        return self._hits[size] / self._trials[size]


class PromptLookup:
    """An index of the n-grams in one context, which proposes the tokens that followed them before."""

    def __init__(self, context: Sequence[int], rates: HitRates) -> None:
        self._rates = rates
        self._tokens = tokens = list(context[-_LOOKBACK_TOKENS:])
        self._ngram_ends: dict[tuple[int, ...], int] = {}  # The index after each n-gram's latest occurrence.
        for size in range(1, _MAX_NGRAM + 1):
            ngrams = zip(*(tokens[offset:-1] for offset in range(size)), strict=False)
            self._ngram_ends.update(zip(ngrams, count(size)))

    def add(self, token: int, forced: Sequence[int] = ()) -> None:
        """Append a sampled token and the forced ones after it. Record whether it would have been proposed."""
        if match := self._longest_match():
            self._rates.record(match[0], self._tokens[match[1]] == token)
        for new in token, *forced:
            self._index(new)

    def propose(self, limit: int, min_probability: float) -> list[int]:
        """Return at most `limit` draft tokens, each estimated to be at least that likely."""
        if not (match := self._longest_match()):
            return []
        (size, end), length, probability = match, 0, 1.0
        while length < min(limit, _MAX_DRAFT_TOKENS):
            if (probability := probability * self._rates[size + length]) < min_probability:
                break
            length += 1
        return list(takewhile(lambda token: not is_picture_token(token), self._tokens[end : end + length]))

    def _index(self, token: int) -> None:
        tokens = self._tokens
        for size in range(1, min(_MAX_NGRAM, len(tokens)) + 1):
            self._ngram_ends[tuple(tokens[-size:])] = len(tokens)
        tokens.append(token)

    def _longest_match(self) -> tuple[int, int] | None:
        """Return the size of the longest final n-gram that has occurred before, and the index after it."""
        for size in range(_MAX_NGRAM, 0, -1):
            if (end := self._ngram_ends.get(tuple(self._tokens[-size:]))) is not None:
                return size, end
        return None
