"""The arithmetic of the defaults, for real shapes whose weights take no memory."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from text_env.config.settings import TrainSettings
from text_env.engines.local import cache_bytes_per_token
from text_env.models.distributed.processes import SINGLE_PROCESS
from text_env.models.policy import Policy
from text_env.training.run import gpu_defaults as module

SHAPES = {
    "1.7B": {
        "num_hidden_layers": 28,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
    },
    "8B": {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
    },
}


def defaults_for(name, gigabytes, monkeypatch, trained=False):
    config = AutoConfig.for_model("qwen3", num_key_value_heads=8, **SHAPES[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(trained)
    monkeypatch.setattr(module, "cache_bytes_per_token", lambda _: config.num_hidden_layers * 2 * 8 * 128 * 2)
    policy = SimpleNamespace(model=model, parameters=model.parameters, fast=True, is_sharded=False)
    found = module.gpu_defaults(policy, gigabytes * 2**30)
    return (
        found["pack_tokens"],
        found["rollout_batch_size"],
        found["cache_tokens"],
        found["gradient_checkpointing"],
    )


@pytest.mark.parametrize(
    ("name", "gigabytes", "expected"),
    [
        ("1.7B", 80, (2**14, 128, 2**17, False)),
        ("8B", 80, (4096, 128, 2**17, False)),
        ("8B", 24, (4096, 32, 2**13, True)),
        ("8B", 8, (256, 32, 2**13, True)),
    ],
)
def test_the_defaults_grow_with_the_memory_that_the_weights_leave(name, gigabytes, expected, monkeypatch):
    assert defaults_for(name, gigabytes, monkeypatch) == expected


def test_trained_weights_leave_less_room(monkeypatch):
    assert defaults_for("8B", 80, monkeypatch, trained=True)[1:3] < defaults_for("8B", 80, monkeypatch)[1:3]


@pytest.mark.parametrize(("architecture", "attention_layers"), [("llama", 2), ("qwen3_5_text", 1)])
def test_a_token_in_the_cache_takes_its_keys_its_values_and_its_hidden_state(architecture, attention_layers):
    assert cache_bytes_per_token(Policy(tiny.model(architecture))) == 4 * (attention_layers * 2 * 2 * 8 + 32)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, (True, 2**14)),
        ({"max_steps": 2}, (False, 2**14)),
        ({"max_new_tokens": 8}, (False, 2**14)),
        ({"torch_compile": False, "pack_tokens": 99}, (False, 99)),
    ],
)
def test_only_a_long_run_compiles_and_the_users_choices_stay(chosen, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**35))
    settings = TrainSettings.from_flat(chosen)
    steps = module.with_gpu_defaults(settings, Policy(tiny.model("llama")), SINGLE_PROCESS).steps
    assert (steps.torch_compile, steps.pack_tokens) == expected
