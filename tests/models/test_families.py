"""Each mechanism on the fast path, against the model's own eager forward pass over one context at a time."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.decoding import tree_decoder
from text_env.models.policy import Context, Policy

MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
FAMILIES = {
    "granite": {"logits_scaling": 3.0},
    "gemma2": MIXED
    | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 8},
    "gemma4_text": MIXED
    | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"final_logit_softcapping": 3.0, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 8},
    "ministral": MIXED,
    "mistral": {"sliding_window": 6},
    "olmo3": MIXED,
    "cohere2": MIXED | {"logit_scale": 0.3},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "phi3": {"sliding_window": 20, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
}
PROMPTS = [
    [3, 9, 4, 1, 7, 7, 2, 8, *tail] for tail in ([], [], [5] * 6, range(10, 40), [*range(39, 9, -1)] * 2)
]


def model_of(family, **options):
    torch.manual_seed(0)
    ids = {"vocab_size": 40, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = copy.deepcopy(
        tiny.SIZES | ids | {"initializer_range": 0.2} | FAMILIES.get(family, {}) | options
    )
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()


def eager_logprobs(model, contexts):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    logprobs = [
        eager(torch.tensor([c.token_ids[:action]]), use_cache=False)
        .logits[0, -1]
        .log_softmax(-1)[c.token_ids[action]]
        for c in contexts
        for action in c.actions
    ]
    return torch.stack(logprobs), eager


def gradient(logprobs, model):
    loss = (logprobs * torch.linspace(-1, 2, len(logprobs))).mean()
    parts = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(("family", "fast_path"), [*((family, True) for family in FAMILIES), ("phi3", False)])
def test_sampling_and_the_update_match_the_eager_model_past_its_window(family, fast_path, monkeypatch):
    monkeypatch.setattr(tree_decoder, "_PREFILL_TOKENS", 12 if family == "phi3" else 50)
    model = model_of(family)
    policy = Policy(copy.deepcopy(model), fast_path)
    assert policy.why_padded == (None if fast_path else "fast_path is off")
    engine = LocalEngine(policy)
    engine.speculative = fast_path
    generations = engine.generate([GenerationRequest(ids, 11, seed=(n,)) for n, ids in enumerate(PROMPTS)])
    generations += engine.generate([GenerationRequest(PROMPTS[3], 3)])
    contexts = [
        Context(g.context, list(range(len(g.request.prompt_ids), len(g.context)))) for g in generations
    ]
    expected, eager = eager_logprobs(model, contexts)
    sampled = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
    trained = policy(contexts, 1).logprobs
    torch.testing.assert_close((sampled, trained), (expected, expected), atol=2e-4, rtol=0)
    if fast_path:  # This is how a GPU decodes.
        engine.speculative, engine.run_ahead_steps, engine.policy.fuses_norms = False, 4, True
        ahead = engine.generate([generation.request for generation in generations])
        sampled = torch.tensor([logprob for generation in ahead for logprob in generation.logprobs])
        torch.testing.assert_close(sampled, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        gradient(trained, policy.model), gradient(expected, eager), atol=2e-4, rtol=1e-3
    )


def test_chunked_attention_is_not_mistaken_for_a_sliding_window():
    model = model_of("llama4_text", attention_chunk_size=64, num_local_experts=2, intermediate_size_mlp=64)
    assert not Policy(model).fast


def test_a_window_that_a_layer_does_not_pass_to_its_attention_keeps_the_model_off_the_fast_path():
    model = model_of("ministral", sliding_window=64)
    model.model.layers[0].self_attn.sliding_window = None
    assert "sliding window" in Policy(model).why_padded


def test_another_change_to_the_logits_takes_the_padded_path_and_stays_exact():
    def favour_later_tokens(_model, _inputs, output):
        output.logits = output.logits + torch.arange(40) / 10

    model, contexts = model_of("llama"), [Context(PROMPTS[2], [8, 9, 12])]
    model.register_forward_hook(favour_later_tokens)
    policy = Policy(model)
    assert "changes its logits" in policy.why_padded
    torch.testing.assert_close(policy(contexts, 1).logprobs, eager_logprobs(model, contexts)[0])


def test_the_padded_update_runs_the_model_once_however_many_chunks_of_logits_it_has(monkeypatch):
    monkeypatch.setattr("text_env.models.policy.LOGITS_AT_ONCE", 40)
    policy, passes = Policy(model_of("gemma2"), fast_path=False), []
    policy.model.model.register_forward_hook(lambda *_: passes.append(1))
    policy([Context(PROMPTS[3], list(range(8, 30)))], 1).logprobs.sum().backward()
    assert passes == [1]
