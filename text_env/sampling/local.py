"""Turns sampled from a model in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..codec import Codec
from ..dialects.request_call import RequestCall
from ..errors import TextEnvError
from ..history import Segment
from ..models.decoders import PaddedDecoder, TreeDecoder
from ..models.grouping import group
from ..models.policy import Policy
from ..seeds import keyed_uniform
from ..tasks.play import Play
from .choice import Choice
from .sampler import Sampler
from .stops import just_stopped


@dataclass
class _Draft:
    play: Play
    context: list[int]
    room: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def noise(self) -> float:
        """Keyed by the episode and the token's place in it, so that batching cannot change a draw."""
        position = len(self.context) + len(self.token_ids)
        return keyed_uniform(self.play.seed, len(self.play.episode.histories), position)


class LocalSampler(Sampler):
    max_new_tokens: int

    def __init__(
        self,
        policy: Policy,
        choice: Choice,
        max_new_tokens: int,
        eos_ids: frozenset[int],
        cache_tokens: int = 16384,
    ) -> None:
        self.policy = policy
        self.choice = choice
        self.max_new_tokens = max_new_tokens
        self.eos_ids = eos_ids
        self.cache_tokens = cache_tokens
        self.window = policy.window
        self._decoder: TreeDecoder | PaddedDecoder | None = None

    @contextmanager
    def rollout(self) -> Iterator[None]:
        outer = self._decoder
        if outer is None:
            self.policy.eval()
            model = self.policy.model
            self._decoder = (
                TreeDecoder(model, self.cache_tokens) if self.policy.fast else PaddedDecoder(model)
            )
        try:
            yield
        finally:
            self._decoder = outer

    def sample(
        self, plays: Sequence[Play], dialect: RequestCall, codec: Codec, max_length: int | None
    ) -> list[Segment]:
        drafts = []
        for play in plays:
            context = play.history.token_ids
            if not context:
                raise TextEnvError("A context is empty, so the model has nothing to continue.")
            room = self.max_new_tokens if max_length is None else max_length - len(context)
            drafts.append(_Draft(play, context, min(room, self.max_new_tokens)))
        contexts = [draft.context for draft in drafts]
        with self.rollout(), torch.no_grad():
            for wave in group(contexts, self.cache_tokens, self.policy.fast, growth=self.max_new_tokens):
                self._write([drafts[index] for index in wave], dialect.stop_strings, codec)
        return [
            Segment(
                "model",
                codec.decode(draft.token_ids),
                draft.token_ids,
                codec.token_texts(draft.token_ids),
                draft.logprobs,
                draft.values,
            )
            for draft in drafts
        ]

    def _write(self, drafts: list[_Draft], stops: Sequence[str], codec: Codec) -> None:
        assert self._decoder is not None
        room = sum(draft.room for draft in drafts)
        logits, hidden = self._decoder.start([draft.context for draft in drafts], room)
        while True:
            noise = torch.tensor([draft.noise() for draft in drafts], dtype=torch.float64)
            tokens, logprobs = self.choice(logits, noise)
            columns = tokens.tolist(), logprobs.tolist(), self.policy.values(hidden).tolist()
            rows = []
            for row, (draft, token, logprob, value) in enumerate(zip(drafts, *columns, strict=True)):
                draft.token_ids.append(token)
                draft.logprobs.append(logprob)
                draft.values.append(value)
                full = len(draft.token_ids) >= draft.room
                if not (full or token in self.eos_ids or just_stopped(draft.token_ids, stops, codec.decode)):
                    rows.append(row)
            if not rows:
                return
            drafts = [drafts[row] for row in rows]
            logits, hidden = self._decoder.advance(rows, [draft.token_ids[-1] for draft in drafts])
