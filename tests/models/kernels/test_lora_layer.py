import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from text_env.models.kernels.lora_layer import adapters_cast_once, use_fast_lora


def pair_of(transposed=False, dtype=torch.float32, **options):
    torch.manual_seed(0)
    layer = Conv1D(400, 350) if transposed else torch.nn.Linear(350, 400)
    config = LoraConfig(
        target_modules=["0"], lora_alpha=24, init_lora_weights=False, fan_in_fan_out=transposed, **options
    )
    plain = get_peft_model(torch.nn.Sequential(layer).to(dtype), config).eval()
    use_fast_lora(fast := copy.deepcopy(plain))
    return plain, fast


def results(model, x):
    output = model(x)
    wanted = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    return output, torch.autograd.grad(output.sin().mean(), wanted)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": "all"}, {"use_rslora": True}, {"use_dora": True}])
def test_outputs_and_gradients_are_those_of_peft(transposed, options):
    plain, fast = pair_of(transposed, **options)
    x = torch.randn(2, 3, 350, requires_grad=True)
    torch.testing.assert_close(results(fast, x), results(plain, x), atol=1e-5, rtol=1e-4)


def test_a_bfloat16_layer_gives_its_float32_adapter_a_float32_gradient():
    plain, fast = pair_of(dtype=torch.bfloat16)
    x = torch.randn(5, 350, dtype=torch.bfloat16, requires_grad=True)
    for actual, expected in zip(results(fast, x)[1][1:], results(plain, x)[1][1:], strict=True):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() < 0.03 * expected.norm()


@torch.no_grad()
def test_a_cast_adapter_can_be_disabled_and_does_not_outlive_its_block():
    (plain, fast), x = pair_of(dtype=torch.bfloat16), torch.randn(5, 350, dtype=torch.bfloat16)
    expected = fast(x)
    with adapters_cast_once(fast):
        assert torch.equal(fast(x), expected)
        with fast.disable_adapter(), plain.disable_adapter():
            assert torch.equal(fast(x), plain(x))
    fast.base_model.model[0].lora_B["default"].weight.mul_(2)
    assert not torch.equal(fast(x), expected)


@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_a_bfloat16_layer_keeps_a_change_that_is_smaller_than_its_outputs_rounding(transposed):
    (plain, fast), x = pair_of(transposed, torch.bfloat16), torch.randn(64, 350, dtype=torch.bfloat16)
    for model in plain, fast:
        model.base_model.model[0].lora_B["default"].weight.mul_(2e-4)
    exact = copy.deepcopy(plain).float()
    with exact.disable_adapter():
        start = exact(x.float())
    change = exact(x.float()) - start
    by_peft, by_us = (((model(x) - start) * change).sum() / change.square().sum() for model in (plain, fast))
    assert by_peft < 0.7
    assert by_us.item() == pytest.approx(1, abs=0.1)
