import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.kernel_count import kernels_per_layer
from tests import tiny
from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.kernels import compiling, fused_layers
from text_env.models.kernels.joined_layers import JoinedLayers
from text_env.models.policy import Policy

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = tiny.ARCHITECTURES["qwen3_5_text"]
FAMILIES = {
    "Llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "Mistral": ("mistral", {"sliding_window": 5}),
    "Mixtral": ("mixtral", {}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "Qwen3Moe": ("qwen3_moe", EXPERTS),
    "Granite": ("granite", {"residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 4.0}),
    "Qwen3_5": ("qwen3_5_text", HYBRID),
    "Qwen3_5Moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "Qwen3Next": ("qwen3_next", HYBRID | EXPERTS),
}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")


def adapted(family, targets=("q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "_z", "_ba", "out_proj")):
    architecture, options = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, vocab_size=40, pad_token_id=None, **tiny.SIZES | options)
    model = AutoModelForCausalLM.from_config(config)
    paths = [
        name for name, layer in model.named_modules() if name.endswith(targets) and "experts" not in name
    ]
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=paths))
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def largest_gap(engine, reference):
    requests = [GenerationRequest([1, 2, 3, row], 12, seed=(row,)) for row in range(3)]
    gaps = []
    for generation in engine.generate(requests):
        ids = torch.tensor(generation.context)
        logprobs = reference(ids[None]).logits[0, 3:-1].log_softmax(-1).gather(1, ids[4:, None])[:, 0]
        gaps.append((logprobs - torch.tensor(generation.logprobs)).abs().max().item())
    return max(gaps)


def fusing_engine(model):
    engine = LocalEngine(Policy(model), compiles=True)
    engine.run_ahead_steps = 4
    return engine


@pytest.mark.parametrize("family", fused_layers.FAMILIES + fused_layers.HYBRID_FAMILIES)
@torch.compiler.set_stance("force_eager")
def test_fused_layers_give_the_familys_own_probabilities(family, monkeypatch):
    calls = set()
    for name in "_normalised", "_rotated", "_gated", "_normalised_and_gated":
        plain = getattr(fused_layers, name).__wrapped__
        monkeypatch.setattr(fused_layers, name, lambda *a, f=plain: calls.add(f.__name__) or f(*a))
    model = adapted(family)
    reference = copy.deepcopy(model)
    assert largest_gap(fusing_engine(model), reference) < 1e-4
    assert ("_rotated" in calls) == (family in fused_layers.FAMILIES)
    assert ("_normalised_and_gated" in calls) == (family in fused_layers.HYBRID_FAMILIES)
    assert ("_gated" in calls) == (family not in ("Mixtral", "Qwen3Moe"))


@torch.compiler.set_stance("force_eager")
def test_the_next_session_sees_trained_weights_and_the_model_still_saves(tmp_path):
    model = adapted("Qwen3")
    engine = fusing_engine(model)
    largest_gap(engine, model)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    for weight in model.parameters():
        weight.data.mul_(1.1)
    assert largest_gap(engine, model) < 1e-4
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    base = model.unload()
    base.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), base.state_dict())


@torch.no_grad()
def test_an_adapter_far_below_the_rounding_of_bfloat16_reaches_the_output():
    layer = adapted("Qwen3").bfloat16().base_model.model.model.layers[0].self_attn.q_proj
    x, up = torch.randn(64, 32).bfloat16(), layer.lora_B["default"].weight
    up.mul_(1e-3)
    expected = layer.scaling["default"] * x.float() @ layer.lora_A["default"].weight.float().T @ up.float().T
    with_adapter = JoinedLayers.of(layer)(x)
    up.zero_()
    assert (with_adapter - JoinedLayers.of(layer)(x) - expected).norm() < 0.01 * expected.norm()


def test_a_function_still_runs_if_it_cannot_be_compiled(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("There is no compiler.")

    monkeypatch.setattr(torch, "compile", lambda f, compile=torch.compile, **_: compile(f, backend=broken))
    doubled = compiling.compiled(lambda rows: 2 * rows[0])
    assert doubled((torch.ones(2),)).tolist() == [2, 2]
    assert "torch.compile fails" in caplog.text


@pytest.mark.long
@needs_compiler
@pytest.mark.parametrize("family", ["Qwen3", "Qwen3_5"])
def test_compiled_layers_are_right_for_any_number_of_rows_after_one_compilation(family, caplog):
    torch.compiler.reset()
    model = adapted(family)
    engine = fusing_engine(model)
    assert largest_gap(engine, model) < 1e-4
    assert "torch.compile fails" not in caplog.text
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(engine.generate([GenerationRequest([1, row], 6) for row in range(20)])) == 20


@pytest.mark.long
@pytest.mark.parametrize("kind", ["Qwen3", "Gated DeltaNet"])
def test_a_compiled_layer_takes_under_half_the_kernels(kind):
    assert (
        2 * kernels_per_layer(kind, compiles=True).total() <= kernels_per_layer(kind, compiles=False).total()
    )
