"""The log-probabilities of chosen tokens, computed without holding the logits of a whole pack.

In tensor names, T is the tokens, D the model's width and C the tokens that need a logit.
"""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .allowed import Allowed, needed_columns, restricted
from .head import Head
from .passes import log_probabilities


class Choices(NamedTuple):
    """The tokens that the model chose, and those that it could choose from."""

    tokens: list[int]
    allowed: Allowed


def logprobs_and_entropies(
    head: Head,
    hidden_TD: Tensor,
    choices: Choices,
    temperature: float,
    chunk_size: int,
    entropy_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute logits for `chunk_size` tokens at a time. A gradient for the entropies costs extra time."""
    directly = _with_entropy_gradient if entropy_gradient else _directly
    if len(hidden_TD) <= chunk_size:
        return directly(head, hidden_TD, choices, temperature)
    # Each chunk's logits are freed at once. A head that is trained must recompute them in the backward pass.
    is_frozen = head.is_known and not any(
        w.requires_grad for w in head.model.get_output_embeddings().parameters()
    )
    if not torch.is_grad_enabled():
        compute = _directly
    elif is_frozen and hidden_TD.requires_grad and not entropy_gradient:
        compute = _with_jacobian
    else:
        compute = partial(checkpoint, directly, use_reentrant=False)
    spans = (slice(start, start + chunk_size) for start in range(0, len(hidden_TD), chunk_size))
    chunks = [
        compute(head, hidden, Choices(choices.tokens[span], choices.allowed[span]), temperature)
        for hidden, span in zip(hidden_TD.split(chunk_size), spans, strict=True)
    ]
    logprobs_T, entropies_T = (torch.cat(column) for column in zip(*chunks, strict=True))
    return logprobs_T, entropies_T


def _distribution(
    head: Head, hidden_TD: Tensor, choices: Choices, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of the chosen tokens, and of all tokens that need a logit."""
    columns = needed_columns(choices.allowed)
    logits_TC = restricted(head(hidden_TD, columns), choices.allowed, columns)
    logprobs_TC = log_probabilities(logits_TC, temperature)
    chosen = choices.tokens if columns is None else [bisect_left(columns, token) for token in choices.tokens]
    return logprobs_TC.gather(-1, torch.tensor(chosen, device=logits_TC.device)[:, None])[:, 0], logprobs_TC


def _directly(head: Head, hidden_TD: Tensor, choices: Choices, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs_T, logprobs_TC = _distribution(head, hidden_TD, choices, temperature)
    with torch.no_grad():
        return logprobs_T, -logprobs_TC.exp().mul_(logprobs_TC).nansum(-1)


def _with_entropy_gradient(
    head: Head, hidden_TD: Tensor, choices: Choices, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs_T, logprobs_TC = _distribution(head, hidden_TD, choices, temperature)
    finite_TC = logprobs_TC.clamp(min=-1e4)  # A token that is ruled out would give 0 times infinity.
    return logprobs_T, -(finite_TC.exp() * finite_TC).sum(-1)


def _with_jacobian(
    head: Head, hidden_TD: Tensor, choices: Choices, temperature: float
) -> tuple[Tensor, Tensor]:
    """Take the gradient at once, so that nothing is recomputed.

    Each log-probability depends on one hidden state only, so the gradient of their sum holds every
    derivative. The term that is added to them is zero, and has those derivatives.
    """
    detached_TD = hidden_TD.detach().requires_grad_()
    logprobs_T, entropies_T = _directly(head, detached_TD, choices, temperature)
    (jacobian_TD,) = torch.autograd.grad(logprobs_T.sum(), detached_TD)
    zero_T = ((hidden_TD - hidden_TD.detach()) * jacobian_TD).sum(-1)
    return logprobs_T.detach() + zero_T, entropies_T
