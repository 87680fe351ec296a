import torch

from tests import tiny
from text_env.models.forward.head import Head


def test_the_logits_of_a_bfloat16_model_are_not_rounded_to_bfloat16():
    model = tiny.model("llama", spread=1.0).bfloat16()
    hidden, weight = torch.randn(5, 32).bfloat16().requires_grad_(), model.lm_head.weight
    actual, expected = Head.of(model)(hidden), hidden.float() @ weight.float().T
    assert (actual - expected).abs().max() < 1e-3 < 0.01 < (model.lm_head(hidden) - expected).abs().max()
    ours, right = (
        torch.autograd.grad(logits.square().sum(), [hidden, weight]) for logits in (actual, expected)
    )
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(ours, right, strict=True))
