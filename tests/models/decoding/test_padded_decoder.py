"""The padded path over several turns, against the model's own eager forward pass."""

import copy
import gc

import pytest
import torch
from transformers import CONFIG_MAPPING

from tests import tiny
from tests.engines.test_local import Talk, count_tokens, player_of, policy_of
from tests.models.test_families import MIXED, model_of
from tests.scripts import play_seeded
from text_env import Task
from text_env.algorithms.actions import contexts_of
from text_env.engines.engine import GenerationRequest, SamplingParams
from text_env.engines.local import LocalEngine
from text_env.models import path
from text_env.models.decoding import padded_decoder
from text_env.models.decoding.padded_batch import PaddedBatch, resumes_in_chunks
from text_env.models.policy import Context, Policy
from text_env.records.episode import Problem

MAMBA2 = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 4,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 8,
}
DELTA_NET = tiny.ARCHITECTURES["qwen3_5_text"]
FAMILIES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
    "qwen4_text": DELTA_NET | {"indexer_budget": 8, "indexer_head_dim": 8, "hc_lowrank": 4},
    # With a bias, even a masked padding token would leave a trace in the convolution's state.
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "mamba_head_dim": 8}
    | {"ssm_state_size": 4, "n_groups": 1, "chunk_size": 8},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "bloom": {},
}
PROMPT = [*range(3, 23)]
TAILS = [[1], [1], [5] * 6, [7, 8, 9], [*range(39, 9, -1)]]


def policy_for(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {family}.")
    model = model_of(family, **FAMILIES.get(family, {}))
    for name, parameter in model.named_parameters():
        if name.endswith("bias") and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return Policy(model, fast_path=False)


def play(policy, turns=3):
    """Play rows whose prompts, turns and tool results all differ in length. Return each turn's generation."""
    engine, prompts, generations = LocalEngine(policy), [PROMPT + tail for tail in TAILS], []
    with engine.session():
        for turn in range(turns):
            requests = [
                GenerationRequest(ids, 1 + (n + turn) % 4, seed=(n,)) for n, ids in enumerate(prompts)
            ]
            generations += (finished := engine.generate(requests))
            prompts = [g.context + [2 + n] * [3, 3, 0, 9, 1][n] for n, g in enumerate(finished)][::-1]
    return generations


@torch.no_grad()
def assert_exact(policy, generations):
    eager = copy.deepcopy(policy.model)
    eager.set_attn_implementation("eager")
    contexts = [Context(g.context, [*range(len(g.request.prompt_ids), len(g.context))]) for g in generations]
    expected = []
    for context in contexts:
        logprobs = eager(torch.tensor([context.token_ids]), use_cache=False).logits[0].log_softmax(-1)
        expected += [logprobs[action - 1, context.token_ids[action]] for action in context.actions]
    sampled = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
    trained = policy(contexts, 1).logprobs
    torch.testing.assert_close((sampled, trained), (torch.stack(expected),) * 2, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_later_turns_are_exact_and_compute_each_token_once_in_bounded_passes(family, monkeypatch):
    monkeypatch.setattr(padded_decoder, "PASS_TOKENS", 12)
    policy = policy_for(family)
    fed = count_tokens(policy)
    generations = play(policy)
    assert max(fed) == 12
    # The common prompt is computed once, and so is the tail that two rows have. No last token is ever fed.
    rows = sum(len(g.context) - 1 - len(PROMPT) for g in generations[-len(TAILS) :])
    assert sum(fed) == len(PROMPT) + rows - 1
    assert_exact(policy, generations)


@pytest.mark.parametrize(("family", "passes"), [("qwen3_5_text", [20]), ("mamba", [1] * 20)])
def test_a_tool_result_takes_one_pass_unless_the_model_would_then_ignore_its_state(family, passes):
    engine = LocalEngine(policy := policy_for(family))
    with engine.session():
        engine.generate([GenerationRequest([4, 5, 6], 1)])
        fed = count_tokens(policy)
        engine.generate([GenerationRequest([4, 5, 6, *PROMPT], 1)])
    assert fed == passes


@torch.no_grad()
def test_an_ignored_state_is_detected_even_if_it_barely_changes_the_logits():
    model = model_of("mamba", **FAMILIES["mamba"]).bfloat16()
    for layer in model.backbone.layers:
        layer.mixer.out_proj.weight *= 1e-6
    assert not resumes_in_chunks(model, [3, 4, 5])


def test_an_edited_or_repeated_context_never_resumes_a_state_that_has_seen_other_tokens():
    engine = LocalEngine(policy := policy_for("qwen3_5_text"))
    contexts = [PROMPT, PROMPT, PROMPT[:9], [1, *PROMPT[1:]], [1]]
    with engine.session():
        generations = [engine.generate([GenerationRequest(context, 1)])[0] for context in contexts]
    assert_exact(policy, generations)


@pytest.mark.parametrize(("waiting", "cache_tokens", "tokens"), [(1, 99, 2), (0, 99, 32), (1, 35, 32)])
def test_a_context_that_is_waiting_for_its_tool_is_kept_within_the_budget(waiting, cache_tokens, tokens):
    engine = LocalEngine(policy := policy_for("lfm2"), cache_tokens)
    with engine.session():
        (first,) = engine.generate([GenerationRequest([4] * 30, 1)])
        engine.add(GenerationRequest([5] * 9, 1))
        engine.step([first.context] * waiting)
        fed = count_tokens(policy)
        engine.generate([GenerationRequest([*first.context, 7], 1)])
    assert sum(fed) == tokens


def test_the_states_of_finished_episodes_are_freed():
    engine = LocalEngine(policy_for("mamba"))
    with engine.session():
        for token in range(10):
            engine.generate([GenerationRequest([token, row], 1 + row) for row in range(3)])
        batches = [
            found for found in gc.get_objects() if type(found) is PaddedBatch and found.cache is not None
        ]
        assert sum(len(batch.tokens) for batch in batches) == 3


def test_episodes_that_outgrow_the_cache_together_are_not_prefilled_at_every_turn():
    policy = policy_of("llama", fast_path=False)
    player = player_of(policy, SamplingParams(), 1, cache_tokens=200)
    fed, problems = count_tokens(policy), [Problem("train", seed) for seed in range(8)]
    episodes = play_seeded(Task(simulation=Talk, prompt=""), player, problems, range(8), max_turns=15)
    total = sum(len(context.inputs) for episode in episodes for context in contexts_of(episode))
    assert 2 * 200 < total <= sum(fed) <= 2 * total


def test_a_cache_whose_rows_cannot_be_separated_is_prefilled_again_in_bounded_passes(monkeypatch):
    monkeypatch.setattr(path, "has_separable_rows", lambda *_: False)
    monkeypatch.setattr(path, "PASS_TOKENS", 40)
    policy = policy_for("gpt_oss")
    assert "cannot be kept" in policy.why_padded
    fed = count_tokens(policy)
    generations = play(policy, turns=2)
    assert max(fed) == 40
    assert_exact(policy, generations)
