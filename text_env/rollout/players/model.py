"""A language model as a player. It turns a history into a request, and the result into segments."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from ...dialects.codec import Codec
from ...dialects.dialect import Dialect
from ...engines.engine import Engine, Generation, GenerationRequest, SamplingParams, StopCondition
from ...errors import TextEnvError
from ...records.segment import Segment
from ..scheduler import generate
from ..state import EpisodeState
from .player import Player, WrittenTurn


class ModelPlayer(Player):
    """Samples each turn from an engine. `max_length` limits contexts further than the context window does."""

    engine: Engine

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        sampling: SamplingParams,
        max_new_tokens: int | None,
        eos_ids: Iterable[int] = (),
        max_length: int | None = None,
    ) -> None:
        self.engine, self.tokenizer, self.sampling = engine, tokenizer, sampling
        self.max_new_tokens, self.eos_ids = max_new_tokens, frozenset(eos_ids)
        self.context_window, self._max_length = engine.context_window, max_length

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn:
        options = state.turn_options
        stop = options.stop_condition(dialect, codec, state.tools)
        request = self.request(state.history.token_ids, max_length, state.sampling_key, stop, dialect.end_ids)
        request = replace(
            request,
            max_new_tokens=min(options.token_limit or request.max_new_tokens, request.max_new_tokens),
            sampling=replace(request.sampling, **options.sampling),
        )
        return WrittenTurn(segments_of(await generate(request), codec))

    def request(
        self,
        prompt_ids: list[int],
        max_length: int | None = None,
        seed: tuple[int, ...] | None = None,
        stop: StopCondition | None = None,
        end_ids: Iterable[int] = (),
    ) -> GenerationRequest:
        """Build the request for one turn. Without a `seed`, one is drawn from torch's global generator."""
        limit = self.context_limit(max_length)
        limits = self.max_new_tokens, None if limit is None else limit - len(prompt_ids)
        max_new_tokens = min(count for count in limits if count is not None)
        if max_new_tokens < 1:
            raise TextEnvError(
                f"A context of {len(prompt_ids)} tokens leaves no room within the limit of {limit}."
            )
        seed = seed or (int(torch.randint(2**62, ())),)
        return GenerationRequest(
            prompt_ids, max_new_tokens, self.sampling, seed, self.eos_ids.union(end_ids), stop
        )

    def context_limit(self, max_length: int | None) -> int | None:
        limits = super().context_limit(max_length), self._max_length
        return min((limit for limit in limits if limit is not None), default=None)


def segments_of(generation: Generation, codec: Codec) -> list[Segment]:
    """Split a generation into the model's segments and forced ones. The sampled ids are kept as they are."""
    segments, texts = [], codec.token_texts(generation.token_ids)
    for is_forced, run in groupby(range(len(generation.token_ids)), generation.forced.__contains__):
        indices = list(run)
        span = slice(indices[0], indices[-1] + 1)
        ids = generation.token_ids[span]
        segment = Segment("forced" if is_forced else "model", codec.decode(ids), ids, texts[span])
        if not is_forced:
            segment.logprobs = generation.logprobs[span] or None
            segment.values = generation.values[span] or None
        segments.append(segment)
    return segments or [Segment("model", "", [], [])]
