import pytest
import torch

from tests import tiny
from text_env.models.kernels.fused_norms import fused_norms


@pytest.mark.parametrize(("architecture", "fused"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("gpt2", 0)])
def test_only_plain_rms_norms_are_fused_and_only_inside_the_block(architecture, fused):
    model, ids = tiny.model(architecture), torch.tensor([[3, 1, 4, 1, 5]])
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight)
    expected = model(ids).logits
    with fused_norms(model):
        assert sum("forward" in vars(module) for module in model.modules()) == fused
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.modules())
