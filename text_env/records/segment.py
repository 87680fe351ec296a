"""A run of tokens that all have the same source."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from .picture import holding_pictures

Source = Literal["prompt", "model", "tool", "forced"]
TokenSet = tuple[int, ...] | bytes
"""A few token ids in rising order, or a bit for each token of the vocabulary, with the lowest bit first."""
_MIN_FOLDED_LINES = 3


@dataclass
class Segment:
    """A run of tokens from one source. Each optional list has one entry per token."""

    source: Source
    """Only `model` tokens are actions. `forced` tokens were inserted into the model's turn by the harness."""
    text: str
    token_ids: list[int]
    """The ids that the model saw or sampled. It is empty if the episode was played without a tokenizer.

    A picture's tokens have ids beyond any vocabulary, as `picture.py` explains.
    """
    token_texts: list[str] | None = None
    logprobs: list[float] | None = None
    """The log-probabilities at sampling time: after temperature, and before top-k and top-p."""
    values: list[float] | None = None
    """The critic's estimates at sampling time."""
    advantages: list[float] | None = None
    kls: list[float] | None = None
    """The log-probability under the policy, minus the log-probability under the reference model."""
    sampler_logprobs: list[float] | None = None
    """vLLM's log-probabilities, in a trained episode. `logprobs` and `values` are then the trainer's."""
    allowed: list[TokenSet | None] | None = field(default=None, compare=False, repr=False)
    """The tokens that a constraint let the model choose from. A run folder does not store them."""
    teacher_kls: list[float] | None = None
    """The log-probability under the policy, minus the log-probability under the teacher."""

    def shared_lines(self, other: str) -> str:
        """Return the first lines that this text shares with `other`, if there are enough to fold."""
        pairs = zip(self.text[:-1].split("\n")[:-1], other.split("\n"), strict=False)
        lines = [f"{line}\n" for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        return "".join(lines) if len(lines) >= _MIN_FOLDED_LINES else ""


def joined(source: Source, segments: Sequence[Segment]) -> Segment:
    """Return one segment with the tokens of several, and without their numbers."""
    ids = [token for segment in segments for token in segment.token_ids]
    texts = [text for segment in segments for text in segment.token_texts or ()]
    text = holding_pictures("".join(segment.text for segment in segments))
    return Segment(source, text, ids, texts if ids else None)
