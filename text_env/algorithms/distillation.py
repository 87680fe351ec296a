"""On-policy distillation (Agarwal et al. 2024): the student imitates a teacher on its own episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.forward.passes import log_probabilities
from ..models.policy import PolicyOutputs
from .algorithm import Algorithm, Group, Loss, Targets


def reverse_kl(student_TC: Tensor, teacher_TC: Tensor, temperature: float) -> Tensor:
    """Return KL(student, teacher) for each row of logits.

    A token that is ruled out has minus infinity in both.
    """
    student_TC, teacher_TC = (
        log_probabilities(x, temperature).clamp(min=-1e4) for x in (student_TC, teacher_TC)
    )
    return (student_TC.exp() * (student_TC - teacher_TC)).sum(-1)


@dataclass
class OnlyDistillation(Algorithm):
    """Ignores the reward. The update adds the teacher's term to any algorithm's loss, and this one's is 0."""

    entropy_coef: float = 0.0

    def advantages(self, groups: Sequence[Group], kl_coef: float) -> list[float]:
        return [0.0 for group in groups for _ in group]

    def loss(self, outputs: PolicyOutputs, targets: Targets) -> Loss:
        return Loss(torch.zeros_like(outputs.logprobs))
