"""A batch of contexts with its cache. Rows can leave one batch and join another.

The model is never given a padding token, because a recurrent or convolution state would absorb it. Only the
cached keys and values are padded, and only on the left, so sliding windows see no gaps.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..forward import passes
from ..forward.passes import Model

_STATES = ("conv_states", "recurrent_states")
# Sparse attention pools its keys in groups. The groups skip the padding, and the tail is the unfinished one.
_GROUPS = ("compressed_states", "compression_tails")
# These layers hold only keys, values and the fields above. Older transformers lacks some of the classes.
_SEPARABLE_LAYERS = {
    "DummyLayer",
    "DynamicCompressedLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class CachedForward:
    """Calls a model with a cache, and with the arguments that its `forward` takes."""

    def __init__(self, model: Model) -> None:
        self.model = model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(base.forward).parameters
        self._takes_positions = "position_ids" in parameters
        names = (name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
        self._cache_name = next(names, "cache")

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.model.config)

    def __call__(self, cache: Any, ids: Tensor, mask: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's last logits and hidden state. `mask` covers the cached tokens and `ids`."""
        if all(cache.is_linear):  # A model with no attention, such as Mamba, masks only the new tokens.
            mask = mask[:, -ids.shape[1] :]
        inputs = {self._cache_name: cache} | ({"position_ids": positions} if self._takes_positions else {})
        return passes.last_logits(self.model, input_ids=ids, attention_mask=mask, use_cache=True, **inputs)


@dataclass
class PaddedBatch:
    tokens: list[list[int]]
    """For each row, the tokens that the cache has seen."""
    cache: Any = None
    """It is None until the first tokens are fed."""

    def feed(self, forward: CachedForward, chains: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Append a chain to each row, in one forward pass. The chains have equal lengths."""
        if self.cache is None:
            self.cache = forward.new_cache()
        self.tokens = [row + chain for row, chain in zip(self.tokens, chains, strict=True)]
        device, lengths = forward.model.device, [len(row) for row in self.tokens]
        positions = torch.arange(-max(lengths), 0) + torch.tensor(lengths)[:, None]
        ids, positions = torch.tensor(chains, device=device), positions.to(device)
        return forward(self.cache, ids, (positions >= 0).long(), positions[:, -ids.shape[1] :])

    def select(self, rows: Sequence[int]) -> "PaddedBatch":
        """Return a copy of some rows, without the padding that only the others needed."""
        tokens, index = [self.tokens[row] for row in rows], list(rows)
        longest = max(map(len, tokens))
        cache = _combined(
            [self.cache], longest, lambda kv: kv[0][..., -longest:, :][index], lambda state: state[0][index]
        )
        return PaddedBatch(tokens, cache)


def join(batches: Sequence[PaddedBatch]) -> PaddedBatch:
    """Return a copy of all the rows in one batch. Either all the batches have a cache, or none has."""
    tokens = [row for batch in batches for row in batch.tokens]
    if batches[0].cache is None:
        return PaddedBatch(tokens)
    caches = [batch.cache for batch in batches]
    return PaddedBatch(tokens, _combined(caches, max(map(len, tokens)), _left_padded, _right_padded))


def has_separable_rows(model: Model, tokens: list[int]) -> bool:
    """Whether `select` and `join` know the layout of everything in the model's cache."""
    batch = PaddedBatch([[]])
    batch.feed(CachedForward(model), [tokens])
    # A compressed state with no tail has an entry for each token, and only some models skip padding there.
    return all(
        type(layer).__name__ in _SEPARABLE_LAYERS
        and len(getattr(layer, "compressed_states", ())) == len(getattr(layer, "compression_tails", ()))
        for layer in batch.cache.layers
    )


def resumes_in_chunks(model: Model, tokens: list[int]) -> bool:
    """Whether a pass over several tokens reads the cached states. Mamba's scan starts from zero instead.

    A lost state may change the logits by less than rounding does. So we fill each kind of state with NaN,
    and see whether that reaches the logits.
    """
    forward = CachedForward(model)
    for name in _STATES:
        batch = PaddedBatch([[]])
        batch.feed(forward, [tokens])
        states = [state for layer in batch.cache.layers for state in getattr(layer, name, {}).values()]
        poisoned = [
            state.fill_(torch.nan) for state in states if state is not None and state.is_floating_point()
        ]
        if poisoned and not batch.feed(forward, [tokens])[0].isnan().any():
            return False
    return True


def _left_padded(tensors: list[Tensor]) -> Tensor:
    longest = max(tensor.shape[-2] for tensor in tensors)
    return torch.cat([torch.nn.functional.pad(t, (0, 0, longest - t.shape[-2], 0)) for t in tensors])


def _right_padded(tensors: list[Tensor]) -> Tensor:
    rows = [row for tensor in tensors for row in tensor]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _combined(
    caches: Sequence[Any],
    length: int,
    combine_kv: Callable[[list[Tensor]], Tensor],
    combine_states: Callable[[list[Tensor]], Tensor],
) -> Any:
    """Return a cache of `length` padded tokens. Each of its tensors combines that tensor of all `caches`."""
    cache = copy.copy(caches[0])
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer, *sources in zip(cache.layers, *(source.layers for source in caches), strict=True):
        fields = vars(layer)
        for name, value in fields.items():
            if name in ("keys", "values") and value is not None:
                fields[name] = combine_kv([vars(source)[name] for source in sources])
            elif name in _STATES + _GROUPS:
                fields[name] = {
                    key: None if state is None else combine_states([vars(s)[name][key] for s in sources])
                    for key, state in value.items()
                }
            elif name.startswith("cumulative_length"):
                fields[name] = torch.full_like(value, length) if isinstance(value, Tensor) else length
            elif isinstance(value, dict):
                fields[name] = copy.copy(value)
    return cache
