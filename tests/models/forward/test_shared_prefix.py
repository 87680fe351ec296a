import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.models.test_families import FAMILIES, model_of
from text_env.models.policy import Context, Policy
from text_env.models.versions import activation_checkpointing_enable

_draw = random.Random(0)
PROMPT = _draw.choices(range(40), k=30)
CONTEXTS = [Context(PROMPT + _draw.choices(range(40), k=9), [30 + n, 36, 38]) for n in range(5)]


def scores_and_gradients(policy, pack_tokens):
    policy.zero_grad()
    prefix, packs = policy.prefix_and_packs(CONTEXTS, pack_tokens)
    scores = {}
    for pack in packs:
        logprobs = policy([CONTEXTS[index] for index in pack], 1.0, prefix).logprobs
        logprobs.exp().sum().backward()
        scores |= zip(pack, logprobs.detach().split(3), strict=True)
    if prefix:
        prefix.backward()
    return scores, {
        name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None
    }


def assert_sharing_changes_nothing(policy):
    actual, expected = (scores_and_gradients(policy, pack_tokens) for pack_tokens in (48, 1000))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_prefix_gives_the_scores_and_gradients_of_one_pack(family):
    assert_sharing_changes_nothing(Policy(model_of(family)))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("modules", ["all-linear", ["q_proj"]])
def test_a_shared_prefix_works_with_lora_and_gradient_checkpointing(checkpointed, modules):
    model = tiny.model("llama")
    if checkpointed:
        activation_checkpointing_enable(model)
    config = LoraConfig(target_modules=modules, init_lora_weights=False)
    assert_sharing_changes_nothing(Policy(get_peft_model(model, config)))


@pytest.mark.parametrize("pack_tokens", [8, 48])
def test_the_prompt_is_computed_once_even_if_it_is_longer_than_a_pack(pack_tokens):
    policy, fed = Policy(tiny.model("llama")), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    scores, _ = scores_and_gradients(policy, pack_tokens)
    assert fed[0] == len(PROMPT) - 1 > max(fed[1:])
    assert len(fed) > 2
    evaluated = policy.evaluate(CONTEXTS, 1.0, pack_tokens)
    torch.testing.assert_close(dict(enumerate(outputs.logprobs for outputs in evaluated)), scores)
