"""The log-probabilities of chosen tokens, computed without holding the logits of a whole pack.

In tensor names, T is the tokens, D the model's width and V the vocabulary.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .head import Head
from .passes import log_probabilities


def logprobs_and_entropies(
    head: Head,
    hidden_TD: Tensor,
    targets_T: Tensor,
    temperature: float,
    chunk_size: int,
    entropy_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute logits for `chunk_size` tokens at a time. A gradient for the entropies costs extra time."""
    directly = _with_entropy_gradient if entropy_gradient else _directly
    if len(targets_T) <= chunk_size:
        return directly(head, hidden_TD, targets_T, temperature)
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
    chunks = [
        compute(head, hidden, targets, temperature)
        for hidden, targets in zip(hidden_TD.split(chunk_size), targets_T.split(chunk_size), strict=True)
    ]
    logprobs_T, entropies_T = (torch.cat(column) for column in zip(*chunks, strict=True))
    return logprobs_T, entropies_T


def _directly(head: Head, hidden_TD: Tensor, targets_T: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs_TV = log_probabilities(head(hidden_TD), temperature)
    with torch.no_grad():
        entropies_T = -logprobs_TV.exp().mul_(logprobs_TV).nansum(-1)
    return logprobs_TV.gather(-1, targets_T[:, None])[:, 0], entropies_T


def _with_entropy_gradient(
    head: Head, hidden_TD: Tensor, targets_T: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs_TV = log_probabilities(head(hidden_TD), temperature)
    finite_TV = logprobs_TV.clamp(min=-1e4)  # A token that is ruled out would give 0 times infinity.
    return logprobs_TV.gather(-1, targets_T[:, None])[:, 0], -(finite_TV.exp() * finite_TV).sum(-1)


def _with_jacobian(
    head: Head, hidden_TD: Tensor, targets_T: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Take the gradient at once, so that nothing is recomputed.

    Each log-probability depends on one hidden state only, so the gradient of their sum holds every
    derivative. The term that is added to them is zero, and has those derivatives.
    """
    detached_TD = hidden_TD.detach().requires_grad_()
    logprobs_T, entropies_T = _directly(head, detached_TD, targets_T, temperature)
    (jacobian_TD,) = torch.autograd.grad(logprobs_T.sum(), detached_TD)
    zero_T = ((hidden_TD - hidden_TD.detach()) * jacobian_TD).sum(-1)
    return logprobs_T.detach() + zero_T, entropies_T
