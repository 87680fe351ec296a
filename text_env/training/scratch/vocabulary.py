"""Fits a byte-level BPE tokenizer to a task. It merges across words, so each common phrase is one token."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from string import digits

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

_EOS_TOKEN = "<|end|>"
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# A token holds up to three digits of a whole number, or two significant ones of a fraction.
_LEADING_DIGITS = re.compile(r"0\.0*\d\d?|\d\.\d|\d{1,3}")


def fit_tokenizer(texts: Sequence[str], vocabulary: int) -> PreTrainedTokenizerFast:
    """Digits are never merged, so that a model can copy and write any number."""
    return _wrapped(_fitted(texts, vocabulary))


def fit_tokenizer_with_quantities(
    texts: Sequence[str], vocabulary: int, limit: int
) -> PreTrainedTokenizerFast:
    """Add a token for each whole number below `limit`. Any other number is written digit by digit."""
    backend = _fitted(texts, vocabulary)
    model = json.loads(backend.to_str())["model"]
    tokens = model["vocab"]
    for number in range(limit):
        tokens.setdefault(str(number), len(tokens))
    backend.model = models.BPE(tokens, list(map(tuple, model["merges"])), ignore_merges=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=False), _BYTES])
    return _wrapped(backend)


def fit_tokenizer_with_numbers(texts: Sequence[str], vocabulary: int) -> PreTrainedTokenizerFast:
    """Also merge a common number into the text before it, so that `row 2` or `, -0.31` is one token."""
    paragraphs = pre_tokenizers.Split("\n\n", "merged_with_previous")  # The tokenizer caches short pieces.
    backend = _fitted(texts, max(vocabulary // 2, 257), paragraphs)
    counts = Counter(
        pair for encoding in backend.encode_batch(texts) for pair in _number_merges(encoding.tokens)
    )
    model = json.loads(backend.to_str())["model"]
    tokens, merges = model["vocab"], list(map(tuple, model["merges"]))
    pairs_of_digits = list(product(digits, repeat=2))
    room = max(vocabulary - len(tokens) - len(pairs_of_digits), 0)
    common = [pair for pair, _ in counts.most_common(room)]
    # A trained model meets values that scripted play never did, so fractions get a coarse grid of their own.
    grid = list(_grid(dict.fromkeys(first[:-1] for first, second in common if second == ".")))[: room // 2]
    for first, second in [*dict.fromkeys([*grid, *common][:room]), *pairs_of_digits]:
        if first in tokens and first + second not in tokens and len(tokens) < vocabulary:
            tokens[first + second] = len(tokens)
            merges.append((first, second))
    backend.model = models.BPE(tokens, merges)
    backend.pre_tokenizer = pre_tokenizers.Sequence([paragraphs, _BYTES])
    return _wrapped(backend)


def _grid(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the merges that append each number from 0.0 to 9.9 to each text."""
    for whole, text in product(digits, texts):
        yield from [(text, whole), (text + whole, "."), *((f"{text}{whole}.", digit) for digit in digits)]


def _number_merges(tokens: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the merges that append each number's first characters, one by one, to the token before it."""
    for index, token in enumerate(tokens):
        is_text = token not in digits and (token != "." or not index or tokens[index - 1] not in digits)
        rest = "".join(part if len(part) == 1 else " " for part in tokens[index + 1 : index + 9])
        for character in number[0] if is_text and (number := _LEADING_DIGITS.match(rest)) else "":
            yield token, character
            token += character


def _fitted(texts: Sequence[str], vocabulary: int, *splits: pre_tokenizers.PreTokenizer) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.Digits(individual_digits=True), _BYTES]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=[_EOS_TOKEN], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _wrapped(backend: Tokenizer) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS_TOKEN)
