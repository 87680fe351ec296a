"""Decodes several tokens for each row before the host sees any, so that it does not wait for a GPU at each.

Stop conditions run afterwards, and the tokens past a row's end are thrown away. In tensor names, K is the
steps and B the rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.decoding.tree_decoder import TreeDecoder
from ..models.policy import Policy
from .batching import Row, Sample
from .sampling import require_finite, sample_tokens


def run_ahead(decoder: TreeDecoder, policy: Policy, rows: Sequence[Row], steps: int) -> list[list[Sample]]:
    """Return the next `steps` samples of each row. They all have the same sampling parameters."""
    generations, outputs = [row.generation for row in rows], [row.output for row in rows]
    params, device = generations[0].request.sampling, policy.model.device
    uniforms_KB = torch.tensor(
        [[generation.next_uniform(step) for generation in generations] for step in range(steps)],
        dtype=torch.float64,
        device="cpu" if device.type == "mps" else device,  # MPS has no float64.
    )
    logprobs: list[Tensor] = []
    values: list[Tensor] = []

    def choose(step: int, logits: Tensor, hidden: Tensor) -> Tensor:
        tokens_B, logprobs_B = sample_tokens(logits, uniforms_KB[step], params)
        logprobs.append(logprobs_B)
        values.append(policy.values(hidden))
        return tokens_B

    tokens = decoder.run_ahead(outputs, [g.token_ids[-1] for g in generations], steps, choose)
    logprobs_BK, values_BK = (torch.stack(column, 1).tolist() for column in (logprobs, values))
    return [
        list(map(Sample, row_tokens, require_finite(row_logprobs), row_values))
        for row_tokens, row_logprobs, row_values in zip(tokens, logprobs_BK, values_BK, strict=True)
    ]
