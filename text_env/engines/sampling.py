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
from .engine import Generation, SamplingParams

_BLOCK = 128  # Most large vocabularies are padded to a multiple of this.
_MIN_VOCABULARY_FOR_BLOCKS = 2**12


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
            for position, row in enumerate(batch):
                if row.generation.request.alternatives:
                    _note_alternatives(row.generation, logits[position], columns)
            for row, index, column, logprob in zip(
                batch, indices, drawn, require_finite(logprobs), strict=True
            ):
                yield row, Sample(columns[column] if columns else column, logprob, self._values[index])


def _note_alternatives(generation: Generation, logits_V: Tensor, columns: list[int] | None) -> None:
    request = generation.request
    logprobs_V = log_probabilities(logits_V, request.sampling.temperature or 1.0)
    logprobs, places = (part.tolist() for part in logprobs_V.topk(min(request.alternatives, len(logits_V))))
    generation.alternatives[len(generation.token_ids)] = {
        columns[place] if columns else place: logprob
        for place, logprob in zip(places, logprobs, strict=True)
        if logprob > -math.inf
    }


def sample_tokens(logits_BV: Tensor, uniform_B: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Return one token per row, and its log-probability.

    The log-probability is taken before top-k and top-p, which is also how the update computes it. Nothing
    here waits for the device, so the caller passes the log-probabilities to `require_finite` later.
    """
    logprobs_BV = log_probabilities(logits_BV, params.temperature or 1.0)
    tokens_B1 = _draw(logprobs_BV, uniform_B, params) if params.temperature else logits_BV.argmax(-1, True)
    tokens_B1 = tokens_B1.clamp(
        max=logits_BV.shape[-1] - 1
    )  # Logits that are NaN may draw a block's padding.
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
    if (vocabulary := probs_BV.shape[-1]) < _MIN_VOCABULARY_FOR_BLOCKS:
        return _inverse(probs_BV, uniform_B[:, None])[0]
    # Choosing a block, and then a token in it, gives the same token as one long sum, and is faster.
    if vocabulary % _BLOCK:
        probs_BV = torch.nn.functional.pad(probs_BV, (0, -vocabulary % _BLOCK))
    blocks_BNK = probs_BV.unflatten(-1, (-1, _BLOCK))
    block_B1, rest_B1 = _inverse(blocks_BNK.sum(-1), uniform_B[:, None])
    chosen_BK = blocks_BNK.take_along_dim(block_B1[..., None], 1)[:, 0]
    return block_B1 * _BLOCK + _inverse(chosen_BK, rest_B1)[0]


def _inverse(weights_BN: Tensor, uniform_B1: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry that each uniform number falls in, and how far into it, from 0 to 1."""
    # The sum is in float64, because float32 would round the rarest tokens away. MPS has no float64.
    on_mps = weights_BN.device.type == "mps"
    exact_BN = (weights_BN.cpu() if on_mps else weights_BN).double()
    cumulative_BN = exact_BN.cumsum(-1)
    target_B1 = uniform_B1.to(cumulative_BN) * cumulative_BN[:, -1:]
    # Weights that are NaN draw past the last entry.
    index_B1 = torch.searchsorted(cumulative_BN, target_B1, right=True).clamp(max=weights_BN.shape[-1] - 1)
    rest_B1 = 1 - (cumulative_BN.gather(-1, index_B1) - target_B1) / exact_BN.gather(-1, index_B1)
    return index_B1.to(weights_BN.device), rest_B1.clamp(0, 1 - 2**-50)
