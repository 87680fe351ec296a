"""Speculative decoding and fused weights change the number and cost of passes, and nothing else."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from text_env.engines.engine import GenerationRequest, SamplingParams
from text_env.engines.local import LocalEngine
from text_env.engines.prompt_lookup import HitRates, PromptLookup
from text_env.models.kernels import onednn
from text_env.models.policy import Policy

CONTEXTS = [[1, 2, 3, 1, 2, 3, 1], [1, 2, 3, 1, 2, 3, 1], [1, 2, 0, 0], [3], [2, 2, 2, 1, 2]]


def written(policy, temperature=1.0, **switches):
    engine, passes, sampling = LocalEngine(policy), [], SamplingParams(temperature)
    vars(engine).update(switches)
    requests = [
        GenerationRequest(ids, 30, sampling, (row,), frozenset([4])) for row, ids in enumerate(CONTEXTS)
    ]
    with policy.model.register_forward_hook(lambda *_: passes.append(1)):
        generations = engine.generate(requests)
    numbers = [number for generation in generations for number in generation.logprobs + generation.values]
    return [generation.token_ids for generation in generations], numbers, len(passes)


def test_a_draft_is_what_followed_the_longest_match():
    assert PromptLookup([7, 1, 2, 8, 9, 5, 2, 6, 1, 2], HitRates()).propose(4, 0) == [8, 9, 5, 2]
    assert PromptLookup([1, 2, 3, 1], HitRates()).propose(1, 0) == [2]
    assert PromptLookup([1, 2, 3], HitRates()).propose(9, 0) == []


def test_drafts_grow_where_they_have_been_right_and_stop_where_they_have_been_wrong():
    def draft_after(generated):
        rates = HitRates()
        lookup = PromptLookup([0], rates)
        for token in generated:
            lookup.add(token)
        return PromptLookup([*range(20), 0, 1, 2, 3], rates).propose(9, 0.6)

    assert draft_after([]) == [4, 5]
    assert draft_after([1, 2, 3] * 50) == list(range(4, 12))
    assert draft_after([token for last in range(10, 20) for token in (1, 2, 3, 4, last)]) == []


@pytest.mark.parametrize("temperature", [0, 0.3, 1])
def test_speculative_decoding_changes_no_token_and_no_number(temperature):
    policy = Policy(tiny.model("gpt2", vocabulary=5).double())
    torch.nn.init.normal_(policy.value_head.weight)
    plain, speculative = (written(policy, temperature, speculative=on) for on in (False, True))
    assert speculative[0] == plain[0]
    assert speculative[1] == pytest.approx(plain[1], abs=1e-9)
    assert speculative[2] < plain[2]


@pytest.mark.skipif(not onednn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_fusing_merges_an_adapter_and_outlives_no_rollout(architecture, options):
    config = LoraConfig(
        target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=architecture == "gpt2", **options
    )
    policy = Policy(get_peft_model(tiny.model(architecture), config))
    for _ in range(2):
        plain, fused = (written(policy, fuse_weights=on) for on in (False, True))
        assert fused[0] == plain[0]
        assert fused[1] == pytest.approx(plain[1], abs=1e-4)
        assert options or fused[1] != plain[1]  # a merge rounds otherwise; DoRA is left as it is
        assert not any("forward" in vars(module) for module in policy.model.base_model.model.modules())
        with policy.model.disable_adapter():
            assert plain[0] != written(policy, fuse_weights=True)[0] == written(policy, fuse_weights=False)[0]
        with torch.no_grad():
            for weight in policy.model.parameters():
                weight.mul_(0.9)
