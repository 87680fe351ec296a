"""Sampling tokens from logits by inverse transform, so that the caller supplies the randomness.

In tensor names, B is the batch and V is the vocabulary.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..errors import TextEnvError
from ..models.forward.allowed import needed_columns, restricted
from ..models.forward.passes import log_probabilities
from ..models.policy import Policy
from .batching import Row, Sample
from .engine import SamplingParams


class PassSampler:
    """Samples from the outputs of one forward pass, at each row's own output and at those of its draft."""

    def __init__(self, policy: Policy, rows: Sequence[Row], logits: Tensor | None, hidden: Tensor) -> None:
        outputs = [row.output + offset for row in rows for offset in range(len(row.draft) + 1)]
        self._indices = {output: index for index, output in enumerate(outputs)}
        self._columns = None
        if not outputs:
            return
        hidden = hidden[outputs]
        if logits is None:
            self._columns = needed_columns([row.generation.next_allowed for row in rows])
        self._logits = policy.head(hidden, self._columns) if logits is None else logits[outputs]
        self._values = policy.values(hidden).tolist()

    def __call__(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Sample]]:
        by_params, columns = defaultdict(list), self._columns
        for row in rows:
            by_params[row.generation.request.sampling].append(row)
        for params, batch in by_params.items():
            indices = [self._indices[row.output] for row in batch]
            logits = restricted(
                self._logits[indices], [row.generation.next_allowed for row in batch], columns
            )
            uniforms = torch.tensor([row.generation.next_uniform() for row in batch], dtype=torch.float64)
            drawn, logprobs = (column.tolist() for column in sample_tokens(logits, uniforms, params))
            for row, index, column, logprob in zip(
                batch, indices, drawn, require_finite(logprobs), strict=True
            ):
                yield row, Sample(columns[column] if columns else column, logprob, self._values[index])


def sample_tokens(logits_BV: Tensor, uniform_B: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Return one token per row, and its log-probability.

    The log-probability is taken before top-k and top-p, which is also how the update computes it. Nothing
    here waits for the device, so the caller passes the log-probabilities to `require_finite` later.
    """
    logprobs_BV = log_probabilities(logits_BV, params.temperature or 1.0)
    tokens_B1 = _draw(logprobs_BV, uniform_B, params) if params.temperature else logits_BV.argmax(-1, True)
    tokens_B1 = tokens_B1.clamp(max=logits_BV.shape[-1] - 1)  # Logits that are NaN draw past the last token.
    return tokens_B1[:, 0], logprobs_BV.gather(-1, tokens_B1)[:, 0]


def require_finite(logprobs: list[float]) -> list[float]:
    if not all(map(math.isfinite, logprobs)):
        raise TextEnvError(
            "The model's logits are not finite. Its weights are damaged, or training has diverged: "
            "try a lower learning rate."
        )
    return logprobs


def _draw(logprobs_BV: Tensor, uniform_B: Tensor, params: SamplingParams) -> Tensor:
    probs_BV = logprobs_BV.exp()
    if 0 < params.top_k < probs_BV.shape[-1]:
        probs_BV = probs_BV * (probs_BV >= probs_BV.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        ranked_BV = probs_BV.sort(descending=True).values
        mass_BV = ranked_BV.cumsum(-1)
        last_B1 = (mass_BV < params.top_p * mass_BV[:, -1:]).sum(-1, keepdim=True)
        probs_BV = probs_BV * (probs_BV >= ranked_BV.gather(-1, last_B1))
    # The sum is in float64, because float32 would round the rarest tokens away. MPS has no float64.
    on_mps = probs_BV.device.type == "mps"
    cumulative_BV = (probs_BV.cpu() if on_mps else probs_BV).cumsum(-1, dtype=torch.float64)
    target_B1 = uniform_B.to(cumulative_BV)[:, None] * cumulative_BV[:, -1:]
    return torch.searchsorted(cumulative_BV, target_B1, right=True).to(probs_BV.device)
