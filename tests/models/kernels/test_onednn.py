import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from text_env.models.kernels import onednn
from text_env.models.kernels.onednn import use_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN stands in for MKL only")


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outputs_and_gradients_are_those_of_the_plain_layers(rows, frozen, dtype):
    torch.manual_seed(0)
    layers = torch.nn.Linear(300, 500), Conv1D(400, 500), torch.nn.Linear(400, 600, bias=False)
    plain = torch.nn.Sequential(*layers).requires_grad_(not frozen)
    fast = copy.deepcopy(plain)
    use_onednn(fast)
    assert all(type(ours) is not type(theirs) for ours, theirs in zip(fast, plain, strict=True))
    x = torch.randn(2, 300, rows, dtype=dtype, requires_grad=True)

    def results(model):
        output = model.to(dtype)(x.transpose(1, 2))
        wanted = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        return output, torch.autograd.grad(output.sin().sum(), wanted)

    torch.testing.assert_close(results(fast), results(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not onednn._HAS_BFLOAT16, reason="the processor has no bfloat16 instructions")
@pytest.mark.parametrize("layer", [torch.nn.Linear(512, 256), Conv1D(256, 512)])
def test_bfloat16_gradients_are_close_and_leave_the_forward_pass_exact(layer):
    use_onednn(layer)
    x, results = torch.randn(200, 512, requires_grad=True), []
    for is_wanted in False, True:
        with onednn.bfloat16_gradients(is_wanted):
            output = layer(x)
            results.append([output, *torch.autograd.grad(output.square().sum(), [x, layer.weight])])
    output_error, *errors = ((a - b).norm() / a.norm() for a, b in zip(*results, strict=True))
    assert output_error == 0
    assert all(1e-4 < error < 1e-2 for error in errors)
