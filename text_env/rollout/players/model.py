"""A language model as a player. It turns a history into a request, and the result into segments."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from ...config.groups import ConstraintMode
from ...dialects.codec import Codec
from ...dialects.constraints.turns import Constraints
from ...dialects.dialect import Dialect
from ...engines.engine import Engine, Generation, GenerationRequest, SamplingParams, StopCondition
from ...errors import TextEnvError
from ...records.segment import Segment
from ..scheduler import generate
from ..state import EpisodeState, NextTurn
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
        constrain: ConstraintMode = "legal",
    ) -> None:
        self.engine, self.tokenizer, self.sampling = engine, tokenizer, sampling
        self.max_new_tokens, self.eos_ids = max_new_tokens, frozenset(eos_ids)
        self.context_window, self._max_length = engine.context_window, max_length
        self.constraints = Constraints(constrain, tokenizer, self.eos_ids, engine.applies_constraints)

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn:
        request = state.request or self.request_for(state.next_turn, dialect, codec, max_length)
        return WrittenTurn(segments_of(await generate(request), codec))

    def request_for(
        self, turn: NextTurn, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> GenerationRequest:
        options = turn.options
        request = self.request(turn.token_ids, max_length, turn.sampling_key, end_ids=dialect.end_ids)
        room = min(options.token_limit or request.max_new_tokens, request.max_new_tokens)
        stop, constraint = self.constraints.for_request(
            options, dialect, codec, turn.tools, turn.legal_calls, self.max_new_tokens or sys.maxsize, room
        )
        sampling = replace(request.sampling, **options.sampling) if options.sampling else request.sampling
        return replace(request, max_new_tokens=room, sampling=sampling, stop=stop, constraint=constraint)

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
            segment.allowed = list(map(generation.allowed.get, indices)) if generation.allowed else None
        segments.append(segment)
    return segments or [Segment("model", "", [], [])]
