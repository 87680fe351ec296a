"""A Lark grammar as a constraint. llguidance computes the allowed tokens."""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ...errors import TextEnvError
from ...records.segment import TokenSet

_MAX_LISTED_TOKENS = 256  # A larger set is kept as a bit mask, and needs the logits of all tokens.
_MAX_TOKEN_CHARACTERS = 4096


def all_but(banned: Iterable[int], vocabulary_size: int) -> bytes:
    bits = np.ones(vocabulary_size, dtype=np.bool_)
    bits[[token for token in banned if token < vocabulary_size]] = False
    return np.packbits(bits, bitorder="little").tobytes()


def fault_of(lark: str) -> str | None:
    """Return why a grammar cannot be compiled, or None. llguidance limits the work that this takes."""
    from llguidance import LLMatcher

    has_failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return _first_line(messages[0]) if has_failed else None


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


class Vocabulary:
    """A tokenizer as llguidance needs it. Building one takes about a second."""

    def __init__(self, tokenizer: Any) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self.tokenizer = from_tokenizer(tokenizer)
        except ValueError as error:
            raise TextEnvError(f"A schema cannot be enforced with this model's tokenizer: {error}") from None
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: i for i, token in added if self.tokenizer.is_special_token(i)}
        """The tokens that a grammar must name by their ids, because they match no text."""

    @cached_property
    def texts(self) -> list[str]:
        return [self.tokenizer.decode_str([token]) for token in range(self.tokenizer.vocab_size)]


class Grammar:
    """Raises `ValueError` if the grammar cannot be compiled."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.vocabulary = vocabulary
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(
            vocabulary.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits
        )
        if self._start.is_error():
            raise ValueError(_first_line(self._start.get_error()))
        self._masks: dict[tuple[str, str], bytes | None] = {}

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._start.deep_copy())

    def matcher_after(self, text: str) -> "GrammarMatcher | None":
        """Return a matcher that has read `text`, or None if the grammar cannot begin so."""
        matcher, tokens = self._start.deep_copy(), self.vocabulary.tokenizer.greedy_tokenize(text)
        return GrammarMatcher(matcher) if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def allowed_before(self, opening: str, begun: str) -> bytes | None:
        """Rule out each token that completes `opening` after `begun`, and goes on against the grammar."""
        if (opening, begun) not in self._masks:
            texts = self.vocabulary.texts
            rests = ((token, (begun + text).partition(opening)[2]) for token, text in enumerate(texts))
            banned = [t for t, rest in rests if rest and ("\ufffd" in rest or not self.matcher_after(rest))]
            self._masks[opening, begun] = all_but(banned, len(texts)) if banned else None
        return self._masks[opening, begun]


class GrammarMatcher:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    @property
    def allowed(self) -> TokenSet:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise TextEnvError(
                f"A schema is too complex to enforce: {_first_line(self._matcher.get_error())}"
            )
        return _token_set(mask)

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        return self.is_complete


class AfterOpening:
    """Leaves the text free until it has `opening`. The grammar then describes the rest of the turn."""

    def __init__(self, grammar: Grammar, opening: str, text: Callable[[], str]) -> None:
        self._grammar, self._opening, self._text = grammar, opening, text
        self._call: GrammarMatcher | None = None

    @property
    def allowed(self) -> TokenSet | None:
        if self._call:
            return self._call.allowed
        text, opening = self._text(), self._opening
        begun = next(opening[:n] for n in reversed(range(len(opening))) if text.endswith(opening[:n]))
        return self._grammar.allowed_before(opening, begun)

    def advance(self, token: int) -> bool:
        if self._call:
            return self._call.advance(token)
        _, has_opened, rest = self._text()[-_MAX_TOKEN_CHARACTERS:].partition(self._opening)
        self._call = self._grammar.matcher_after(rest) if has_opened else None
        return bool(self._call and self._call.is_complete)


@lru_cache(1024)
def _token_set(mask: bytes) -> TokenSet:
    """Equal masks give one object, so that the episodes of a step share their memory."""
    if int.from_bytes(mask).bit_count() > _MAX_LISTED_TOKENS:
        return mask
    return tuple(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist())
