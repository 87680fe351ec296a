"""What the samplers over a local model share: from plays to drafts, and from drafts to segments."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..codec import Codec
from ..dialects.request_call import RequestCall
from ..errors import TextEnvError
from ..history import Segment
from ..seeds import keyed_uniform
from ..tasks.play import Play
from .sampler import Sampler


@dataclass
class Draft:
    """A turn to be written, and what has been written of it."""

    context: list[int]
    room: int
    key: tuple[int, ...]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def noise(self) -> float:
        """Keyed by the episode and the token's place in it, so that batching cannot change a draw."""
        return keyed_uniform(*self.key, len(self.context) + len(self.token_ids))


class ModelSampler(Sampler):
    def write(self, drafts: Sequence[Draft], stops: Sequence[str], codec: Codec) -> None:
        """Fill each draft, up to its room, an end-of-sequence token or a stop string."""
        raise NotImplementedError

    def draft(
        self, context: list[int], key: tuple[int, ...] | None = None, max_length: int | None = None
    ) -> Draft:
        """With no `key`, the noise comes from torch's global generator, which a script's seed decides."""
        if not context:
            raise TextEnvError("A context is empty, so the model has nothing to continue.")
        limits = [limit for limit in (max_length, self.window, self.max_total) if limit is not None]
        rooms = [limit - len(context) for limit in limits]
        room = min(rooms if self.max_new_tokens is None else [*rooms, self.max_new_tokens])
        if room < 1:
            raise TextEnvError(f"A context of {len(context)} tokens leaves no room in {min(limits)}.")
        return Draft(context, room, key or (int(torch.randint(2**62, ())),))

    def sample(
        self, plays: Sequence[Play], dialect: RequestCall, codec: Codec, max_length: int | None
    ) -> list[Segment]:
        drafts = [
            self.draft(
                play.history.token_ids,
                None if play.seed is None else (play.seed, len(play.episode.histories)),
                max_length,
            )
            for play in plays
        ]
        self.write(drafts, dialect.stop_strings, codec)
        return [
            Segment(
                "model",
                codec.decode(draft.token_ids),
                draft.token_ids,
                codec.token_texts(draft.token_ids),
                draft.logprobs or None,
                draft.values or None,
            )
            for draft in drafts
        ]
