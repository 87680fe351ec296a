"""Mixture-of-experts models."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests import eager, tiny
from text_env import load_agent, train
from text_env.cli.main import main
from text_env.config.groups import LoraSettings
from text_env.models.loading.lora import adapter_settings, add_lora
from text_env.models.loading.source import ModelSource
from text_env.models.policy import Policy

pytestmark = pytest.mark.usefixtures("in_tmp")
TOKENIZER = tiny.tokenizer_of(["a", *(f"<{n}>" for n in range(39))])
SMALL = {"num_experts": 4, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_moe": SMALL,
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 6},
    "qwen2_moe": SMALL | {"shared_expert_intermediate_size": 16, "num_hidden_layers": 4},
    "afmoe": SMALL | {"num_dense_layers": 1},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 16, "num_hidden_layers": 4},
}


def save(family, tokenizer=TOKENIZER):
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    options = tiny.SIZES | ids | {"initializer_range": 0.2, "num_experts_per_tok": 2} | FAMILIES[family]
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model"


def load(folder, **options):
    return ModelSource.open(folder).load("float32", torch.device("cpu"), **options)


def adapter_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def reloaded(model):
    """Save and load twice, as a run that is resumed twice does. Every weight of the adapter must survive."""
    for weight in (expected := adapter_weights(model)).values():
        weight.data.normal_(std=0.1)
    for folder in "first", "second":
        model.save_pretrained(folder)
        model = load(folder, keep_adapter=True)
        torch.testing.assert_close(adapter_weights(model), expected)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_default_lora_stays_off_experts_and_routers_and_matches_the_eager_pass(family):
    policy = Policy(add_lora(load(save(family)), LoraSettings()))
    assert policy.fast
    eager.assert_matches(policy, AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager"))
    layers = eager.adapted(reloaded(policy.model))
    assert all(path.endswith("_proj") and ".experts" not in path for path in layers)
    assert any("shared_expert" in path for path in layers) == (family in ("qwen2_moe", "afmoe", "glm4_moe"))


def test_the_experts_are_adapted_if_they_are_named():
    settings = LoraSettings(lora_target_modules=["all-linear", "experts"])
    model = reloaded(add_lora(load(save("glm4_moe")), settings))
    assert "model.layers.1.mlp.experts" in eager.adapted(model)
    assert adapter_settings(model, settings, "second", is_resumed=False)["lora_r"] == 8


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_a_stored_adapter_keeps_its_experts(family):
    stored = get_peft_model(
        load(save(family)), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    assert "model.layers.1.mlp.experts" in eager.adapted(reloaded(stored))


def test_4_bit_loading_says_how_much_it_leaves_unquantised(caplog):
    load(tiny.save("dense", "llama", TOKENIZER), in_4bit=True)
    load(save("mixtral"))
    assert "unquantised" not in caplog.text
    load("model", in_4bit=True)
    megabytes = 2 * 4 * 3 * 32 * 64 * 4 / 1e6  # Layers, experts, matrices, rows, columns and bytes.
    assert "leaves the experts of model unquantised" in caplog.text
    assert f"They take {megabytes:.3g} MB" in caplog.text


def test_a_qlora_run_resumes_and_exports():
    model = save("qwen3_moe", tiny.toy_tokenizer())
    train(tiny.__file__, model_name_or_path=model, output_dir="run", use_peft=True, load_in_4bit=True)
    train(resume_from_checkpoint="run", max_steps=3)
    assert main(["export", "run", "export"]) == 0
    assert load_agent("export").play(tiny.Guess()).end
