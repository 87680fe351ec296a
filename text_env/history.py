"""One context window: who wrote each token, and so which tokens are trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

Source = Literal["prompt", "model", "tool", "forced"]


@dataclass
class Segment:
    """A run of tokens from one source. Each optional list has one entry a token."""

    source: Source
    """Only `model` tokens are actions. `forced` ones stand in a model's turn but were not its choice."""
    text: str
    token_ids: list[int]
    """The ids that the model saw or sampled; empty where an episode was played with no tokenizer."""
    token_texts: list[str] | None = None
    logprobs: list[float] | None = None
    """As sampled: after temperature, before top-k and top-p."""
    values: list[float] | None = None
    advantages: list[float] | None = None
    kls: list[float] | None = None
    """Log-probability under the policy, less that under the reference."""


class TextHistory:
    """An append-only list of segments. Text, tokens, spans and masks are all derived from it."""

    prompt_color = "black on grey85"
    model_color = "black on sky_blue1"
    system_color = "black on light_goldenrod1"
    forced_color = "white on purple4"
    reward_color = "black on plum1"

    completed = False
    truncated = False
    reward: Any = 0.0
    device: Any = "cpu"
    """Where `tokens` and `token_masks` are made: the device of the tokens first given."""

    def __init__(self, text: str, tokens: "Tensor | Sequence[int]", system: bool = True) -> None:
        self.segments: list[Segment] = []
        self.device = getattr(tokens, "device", "cpu")
        self.append_segment(text, tokens, system=system)

    @classmethod
    def from_segments(cls, segments: Iterable[Segment]) -> Self:
        history = cls.__new__(cls)
        history.segments = list(segments)
        return history

    def append_segment(self, text: str, tokens: "Tensor | Sequence[int]", system: bool = True) -> None:
        """Add the model's text or, with `system`, the prompt or a tool's result."""
        if len(text) == 0 or len(tokens) == 0:
            raise ValueError("A segment needs at least one character and one token.")
        source: Source = "model" if not system else "tool" if self.segments else "prompt"
        self.segments.append(Segment(source, text, [int(token) for token in tokens]))

    def complete(self, truncated: bool = False) -> None:
        self.completed = True
        self.truncated = truncated

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]

    @property
    def token_count(self) -> int:
        return sum(len(segment.token_ids) for segment in self.segments)

    @property
    def mask(self) -> list[bool]:
        """For each token, whether the model chose it."""
        return [segment.source == "model" for segment in self.segments for _ in segment.token_ids]

    @property
    def tokens(self) -> "Tensor":
        return self._tensor(self.token_ids)

    @property
    def token_masks(self) -> "Tensor":
        return self._tensor(self.mask)

    @property
    def text_spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate((len(segment.text) for segment in self.segments), initial=0)))

    @property
    def token_spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate((len(segment.token_ids) for segment in self.segments), initial=0)))

    @property
    def system_spans(self) -> list[bool]:
        return [segment.source != "model" for segment in self.segments]

    @property
    def last_text_segment(self) -> str:
        return self.segments[-1].text

    def split_query_response_tokens(self) -> "tuple[Tensor, Tensor, Tensor]":
        """The first segment's tokens, the rest, and the mask of the rest."""
        split, tokens = len(self.segments[0].token_ids), self.tokens
        return tokens[:split], tokens[split:], self.token_masks[split:]

    def show_text(self, show_legend: bool = False) -> None:
        """Print the text, coloured and labelled by source."""
        from . import transcript

        transcript.show(transcript.text_view(self), self, show_legend)

    def show_tokens(
        self, tokenizer: "PreTrainedTokenizerBase | None" = None, show_legend: bool = False
    ) -> None:
        """Print each token: by its name in `tokenizer`, or else by the text stored with it."""
        from . import transcript

        transcript.show(transcript.token_view(self, tokenizer), self, show_legend)

    def show_colour_legend(self) -> None:
        import rich

        from . import transcript

        rich.print(transcript.legend(self))

    def _tensor(self, numbers: Sequence[int]) -> "Tensor":
        import torch

        return torch.tensor(numbers, dtype=torch.long, device=self.device)
