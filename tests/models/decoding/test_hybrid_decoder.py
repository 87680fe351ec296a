"""Hybrid models on the fast path, against their own eager forward pass."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.engines.test_local import count_tokens
from tests.models.decoding.test_padded_decoder import PROMPT, TAILS, assert_exact, play, policy_for
from tests.models.kernels.test_fused_layers import needs_compiler
from text_env.engines.engine import GenerationRequest
from text_env.engines.local import LocalEngine
from text_env.models.decoding import hybrid_decoder, tree_decoder
from text_env.models.decoding.hybrid_decoder import HybridDecoder
from text_env.models.policy import Context, Policy
from text_env.models.versions import activation_checkpointing_enable

MECHANISMS = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
FAMILIES = [*MECHANISMS, "qwen3_next", "falcon_h1", "nemotron_h", "gpt_oss"]
LONG = random.Random(0).choices(range(40), k=150)


def fast(family):
    policy = Policy(policy_for(family).model)
    assert policy.why_padded is None
    return policy


@pytest.mark.parametrize("family", FAMILIES)
def test_later_turns_are_exact_and_compute_each_token_once(family, monkeypatch):
    monkeypatch.setattr(tree_decoder, "_PREFILL_TOKENS", 12)
    fed = count_tokens(policy := fast(family))
    generations = play(policy)
    own = sum(len(g.context) - 1 - len(PROMPT) for g in generations[-len(TAILS) :])
    assert len(PROMPT) + own - 3 <= sum(fed) < len(PROMPT) + own  # Two rows begin alike.
    assert_exact(policy, generations)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", ["one pack", "shared prefix", "checkpointed LoRA"])
def test_a_tree_gives_the_models_own_gradients(family, variant):
    model = policy_for(family).model
    if variant == "checkpointed LoRA":
        model = get_peft_model(
            model, LoraConfig(target_modules=r".*\.(in_proj\w*|q_proj)", init_lora_weights=False)
        )
        activation_checkpointing_enable(model)
    policy, tails = Policy(model), [[1, 2], [1, 2, 3, 4], [1, 5, 6], [7, *LONG[:70]], [8, 9]]
    contexts = [Context(LONG + tail, [*range(len(LONG), len(LONG + tail))]) for tail in tails]

    def gradients():
        found = {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}
        policy.zero_grad()
        return found

    for context in contexts:
        logprobs = model(torch.tensor([context.token_ids]), use_cache=False).logits[0].log_softmax(-1)
        sum(logprobs[action - 1, context.token_ids[action]] / 80 for action in context.actions).backward()
    expected, fed = gradients(), count_tokens(policy)
    prefix, packs = policy.prefix_and_packs(contexts, 999 if variant == "one pack" else 8)
    assert (prefix is None) == (variant == "one pack")
    for pack in packs:
        (policy([contexts[index] for index in pack], 1, prefix).logprobs.sum() / 80).backward()
    if prefix:
        prefix.backward()
    assert sum(fed) < len(LONG) + 90
    torch.testing.assert_close(gradients(), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", MECHANISMS)
@pytest.mark.parametrize(("steps", "cache_tokens"), [(1, 9999), (1, 150), (4, 9999), (3, 150)])
def test_contexts_that_end_fork_and_are_edited_at_random_stay_exact(family, steps, cache_tokens, monkeypatch):
    monkeypatch.setattr(hybrid_decoder, "_MIN_SHARED_TOKENS", 4)
    draw, engine = random.Random(steps), LocalEngine(policy := fast(family), cache_tokens)
    engine.run_ahead_steps, contexts, generations = steps, [PROMPT], []
    with engine.session():
        for turn in range(6):
            picked = (
                context[: draw.choice([None, None, draw.randint(1, 30)])]
                for context in draw.choices(contexts, k=5)
            )
            prompts = [context + draw.choices(range(3), k=draw.choice([0, 0, 5])) for context in picked]
            requests = [
                GenerationRequest(ids, draw.randint(1, 9), seed=(turn, n % 3))
                for n, ids in enumerate(prompts)
            ]
            generations += (finished := engine.generate(requests))
            contexts = [generation.context for generation in finished]
    assert_exact(policy, generations)


@pytest.mark.long
@needs_compiler
@pytest.mark.parametrize("family", MECHANISMS[1:])  # The tests of the fused layers have the first.
def test_compiled_steps_are_exact(family, caplog):
    torch.compiler.reset()
    engine = LocalEngine(policy := fast(family), compiles=True)
    engine.run_ahead_steps = 3
    assert_exact(policy, engine.generate([GenerationRequest([*PROMPT, row], 8) for row in range(3)]))
    assert "torch.compile fails" not in caplog.text


@torch.no_grad()
@pytest.mark.parametrize("family", MECHANISMS)
def test_a_row_can_go_on_from_the_middle_of_passes_that_ran_ahead(family):
    policy = fast(family)
    decoder = HybridDecoder(policy.head, budget=999)
    decoder.start([PROMPT, [1, 2]], room=9)
    decoder.run_ahead([0, 1], [4, 5], 3, lambda step, *_: torch.tensor([6 + step, 9]))
    _, hidden = decoder.advance([2, 5], [[11], [12]])
    contexts = [Context([*tokens, 0], [len(tokens)]) for tokens in ([*PROMPT, 4, 6, 11], [1, 2, 5, 9, 9, 12])]
    torch.testing.assert_close(hidden, policy.states(contexts), atol=1e-4, rtol=0)


def test_a_prompt_is_not_computed_again_for_later_episodes_and_old_states_are_freed():
    engine = LocalEngine(policy := fast("qwen3_5_text"))
    with engine.session():
        for tail in 1, 2:
            engine.generate([GenerationRequest([*LONG, tail], 3)])
        fed = count_tokens(policy)
        for tail in range(3, 23):
            engine.generate([GenerationRequest([*LONG, tail], 3)])
        assert sum(fed) == 20 * 3
        assert engine._decoder._states.capacity == 2
