"""Converts between text and tokens. Data, such as a tool result, is never encoded as a control token."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

from ..errors import TextEnvError
from ..models.pictures.processor import processor_of
from ..records.picture import (
    holding_pictures,
    is_picture_token,
    pictures_in,
)
from ..records.segment import Segment, Source
from .picture_tokens import PictureTokens, label_at

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REPLACEMENT_CHARACTER = "\ufffd"  # A character decodes to this while some of its bytes are missing.
_MAX_TOKENS_PER_CHARACTER = 4  # A UTF-8 character has at most four bytes.
_CACHED_TEXTS, _MAX_CACHED_CHARACTERS, _MAX_CACHED_TOKENS = 4096, 2048, 32
_SPLIT_MARK = "\udfff"  # This is a lone surrogate, so valid text never contains it.


class FarTooLong(TextEnvError):
    """A text is far longer than the context."""


class Codec:
    """Builds segments. Without a tokenizer they hold only text, which is all that a scripted policy needs."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | None",
        markers: Iterable[str] = (),
        limit: int | None = None,
    ) -> None:
        """With a `limit`, a text of far more tokens than that is refused without being tokenised whole."""
        self.tokenizer, self._limit = tokenizer, limit
        self._piece_cache: dict[tuple[int, ...], str] = {}
        # A simulation's observations and calls repeat.
        self._recently_tokenised = lru_cache(_CACHED_TEXTS)(self._tokenised)
        self._recently_decoded = lru_cache(_CACHED_TEXTS)(self._decoded)
        is_plain = type(tokenizer).__name__ in ("TokenizersBackend", "PreTrainedTokenizerFast")
        self._plain_backend = getattr(tokenizer, "backend_tokenizer", None) if is_plain else None
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        controls = [token.content for token in added if token.special or token.content in markers]
        longest_first = sorted(controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"(?=({'|'.join(map(re.escape, longest_first)) or '(?!)'}))")

    def segment(self, source: Source, before: str = "", data: str = "", after: str = "") -> Segment:
        """Tokenise `before + data + after`. A control token's string in `data` is encoded as ordinary text.

        Only a prompt gets the special tokens that the tokenizer adds, such as BOS, unless it has them.
        """
        text = holding_pictures(_replace_surrogates(before + data + after))
        if self.tokenizer is None:
            return Segment(source, text, [])
        is_cached = len(text) <= _MAX_CACHED_CHARACTERS and not hasattr(text, "pictures")
        tokenised = self._recently_tokenised if is_cached else self._tokenised
        ids, texts = tokenised(text, len(before), len(before) + len(data), source == "prompt")
        return Segment(source, text, list(ids), list(texts))

    def _tokenised(
        self, text: str, data_start: int, data_end: int, is_prompt: bool
    ) -> tuple[list[int], list[str]]:
        self._refuse_if_far_too_long(text)
        # The text is cut inside each control string, because a tokenizer cannot match one across two calls.
        cuts = [
            match.start() + 1
            for match in self._control_pattern.finditer(text)
            if data_start < data_end and match.start() < data_end and match.end(1) > data_start
        ]
        ids = self._encode_pieces([text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])])
        if is_prompt:
            first, last = self._around_a_prompt
            ids = ids if ids[: len(first)] == first else first + ids
            ids = ids if ids[len(ids) - len(last) :] == last else ids + last
        return ids, self.token_texts(ids)

    @cached_property
    def _around_a_prompt(self) -> tuple[list[int], list[int]]:
        without_special, with_special = self._encode("a"), self._encode("a", special=True)
        start = with_special.index(without_special[0])
        return with_special[:start], with_special[start + len(without_special) :]

    def quote(self, data: str) -> str:
        """Put a mark inside each control string. The result goes through a template and then to `quoted`."""
        text = data.replace(_SPLIT_MARK, "?")
        cuts = [match.start() + 1 for match in self._control_pattern.finditer(text)]
        return _SPLIT_MARK.join(text[start:stop] for start, stop in pairwise([0, *cuts, len(text)]))

    def quoted(self, source: Source, rendered: str) -> Segment:
        """Tokenise a template's output, which already has its BOS. Data from `quote` stays ordinary text."""
        pieces = [_replace_surrogates(piece) for piece in rendered.split(_SPLIT_MARK)]
        self._refuse_if_far_too_long("".join(pieces))
        ids = self._encode_pieces(pieces, is_from_template=True)
        return Segment(source, holding_pictures("".join(pieces)), ids, self.token_texts(ids))

    def _encode_pieces(self, pieces: Sequence[str], is_from_template: bool = False) -> list[int]:
        """Encode each piece on its own. A template has already written the tokens around a picture."""
        if not (pictures := [picture for piece in pieces for picture in pictures_in(piece)]):
            return [token for piece in pieces for token in self._encode(piece)]
        tokens, ids = PictureTokens(processor_of(self.tokenizer), self._encode, is_from_template), list[int]()
        for picture in pictures:
            ids += tokens.of(picture)
            if self._limit and len(ids) > self._limit:  # The others are not even decoded.
                raise FarTooLong(
                    f"The pictures of a prompt leave no room in a context of {self._limit} tokens."
                )
        return tokens.encode(pieces, ids)

    def without_bos(self, text: str) -> str:
        """Remove the BOS from a text that goes after the one that begins the context."""
        bos = getattr(self.tokenizer, "bos_token", None)
        return text.lstrip().removeprefix(bos) if bos and text.lstrip().startswith(bos) else text

    def decode(self, ids: Sequence[int]) -> str:
        return self._decoded(ids) if len(ids) > _MAX_CACHED_TOKENS else self._recently_decoded(tuple(ids))

    def _decoded(self, ids: Sequence[int]) -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token. A character that spans several tokens is assigned to the last."""
        if ids and is_picture_token(max(ids)):
            runs = groupby(ids, is_picture_token)
            return [
                text
                for is_picture, run in runs
                for text in (map(label_at, run) if is_picture else self.token_texts(list(run)))
            ]
        pieces = {token: self.piece([token]) for token in set(ids)}
        if not any(piece.endswith(_REPLACEMENT_CHARACTER) for piece in pieces.values()):
            return [pieces[token] for token in ids]
        texts, start = [""] * len(ids), 0
        while start < len(ids):
            stops = range(start + 1, min(start + _MAX_TOKENS_PER_CHARACTER, len(ids)) + 1)
            complete = (
                stop for stop in stops if not self.piece(ids[start:stop]).endswith(_REPLACEMENT_CHARACTER)
            )
            stop = next(complete, start + 1)
            texts[stop - 1] = self.piece(ids[start:stop])
            start = stop
        return texts

    def piece(self, ids: Sequence[int]) -> str:
        """Return the text of a few tokens, as it would appear in the middle of a longer sequence."""
        key = tuple(ids)
        if key not in self._piece_cache:
            # The tokens are decoded after an anchor token, because SentencePiece drops a leading space.
            anchor = self._encode("a")
            self._piece_cache[key] = self.decode([*anchor, *ids]).removeprefix(self.decode(anchor))
        return self._piece_cache[key]

    def _refuse_if_far_too_long(self, text: str) -> None:
        length = 16 * (self._limit or len(text))
        while self._limit and length < len(text):
            if len(self._encode(text[:length])) > 2 * self._limit:
                raise FarTooLong(
                    f"A prompt of {len(text):,} characters leaves no room in a context of {self._limit} "
                    f"tokens. It ends: {text[-60:]!r}"
                )
            length *= 4

    def _encode(self, text: str, special: bool = False) -> list[int]:
        assert self.tokenizer is not None
        # The wrapper takes as long as the encoding of a short text. A subclass may need it, though.
        backend = self._plain_backend
        if backend and not (backend.truncation or backend.padding or backend.encode_special_tokens):
            return list(backend.encode(text, add_special_tokens=special).ids)
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))


def is_unfinished(piece: str, token_count: int) -> bool:
    """Return whether `piece` ends in a partial character that another token may complete."""
    return piece.endswith(_REPLACEMENT_CHARACTER) and token_count < _MAX_TOKENS_PER_CHARACTER


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates with `?`, because tokenizers refuse them."""
    return text.encode(errors="replace").decode()
