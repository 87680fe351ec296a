import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from text_env import TextEnvError
from text_env.models import policy as policy_module
from text_env.models.policy import Context, Policy

PROMPT = [3, 9, 4, 1, 7, 7, 2, 8]
CONTEXTS = [
    Context([*PROMPT, 5, 6, 30, 31, 7, 8, 32], [8, 9, 12, 13]),
    Context([*PROMPT, 5, 11, 12], [8, 9, 10]),
    Context([*PROMPT, 5, 11, 12], [8, 9, 10]),
    Context([20, 21, 22], [1, 2]),
    Context([*PROMPT[:4], *range(10, 25)], [4, 11, 18]),
]


def policy_of(architecture, fast_path=True, lora=False):
    model = tiny.model(architecture)
    if lora:
        transposed = architecture == "gpt2"
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=transposed)
        model = get_peft_model(model, config)
    policy = Policy(model, fast_path)
    policy.value_head.weight.data = torch.linspace(-1, 1, 32)[None]
    return policy


def one_by_one(policy, temperature):
    """The oracle: each context alone through the model's own forward, with all its logits."""
    columns = []
    for context in CONTEXTS:
        output = policy.model(torch.tensor([context.token_ids]), output_hidden_states=True)
        before = [action - 1 for action in context.actions]
        distribution = torch.distributions.Categorical(logits=output.logits[0, before] / temperature)
        logprobs = distribution.log_prob(torch.tensor(context.token_ids)[context.actions])
        columns.append((logprobs, policy.values(output.hidden_states[-1][0, before]), distribution.entropy()))
    return [torch.cat(column) for column in zip(*columns, strict=True)]


def with_gradients(policy, scores):
    logprobs, values, entropies = scores
    loss = (logprobs * torch.linspace(-1, 2, len(logprobs)) + values**2 / 10).mean()
    gradients = torch.autograd.grad(loss, [p for p in policy.parameters() if p.requires_grad])
    return logprobs, values, entropies, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        *((architecture, None) for architecture in tiny.FAST),
        ("qwen3_5_text", None),
        ("mamba", "recurrent"),
        ("bloom", "custom mask"),
    ],
)
def test_each_architecture_takes_the_path_that_it_should(architecture, reason):
    why = policy_of(architecture).why_padded
    assert why is None if reason is None else reason in why


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_rounding_keeps_no_pretrained_model_off_the_fast_path(name):
    assert Policy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).why_padded is None


def test_a_soft_cap_is_noticed_while_the_logits_are_still_small():
    layers = ["full_attention"] * 2
    model = tiny.model("gemma2", spread=0.02, layer_types=layers, final_logit_softcapping=30.0)
    assert Policy(model).head.cap == pytest.approx(30)


@pytest.mark.parametrize(("kind", "reason"), [("eager", "own forward"), ("sdpa", "does not pass on")])
def test_a_model_that_drops_a_custom_mask_fails_the_probe(kind, reason):
    def drop(module, args, kwargs):
        kwargs.pop("tree_attention", None)
        custom = kwargs["attention_mask"] is not None and kwargs["attention_mask"].ndim == 4
        return args, kwargs | ({"attention_mask": None} if custom else {})

    model = tiny.model("llama")
    model.set_attn_implementation(kind)
    model.model.register_forward_pre_hook(drop, with_kwargs=True)
    assert reason in Policy(model).why_padded


def test_a_model_that_neither_path_samples_correctly_is_refused():
    model = tiny.model("granite")
    model.set_attn_implementation("eager")
    model.model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(TextEnvError, match="Cannot sample from granite models"):
        Policy(model)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("logit_rows", [1000, 4])
def test_both_paths_give_the_models_own_scores_and_gradients(
    architecture, fast_path, logit_rows, monkeypatch
):
    monkeypatch.setattr(policy_module, "LOGITS_AT_ONCE", 40 * logit_rows)
    policy = policy_of(architecture, fast_path)
    ours = with_gradients(policy, policy(CONTEXTS, temperature=0.7))
    torch.testing.assert_close(ours, with_gradients(policy, one_by_one(policy, 0.7)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", [*tiny.FAST, "qwen3_5_text"])
def test_lora_gives_the_models_own_scores_and_gradients(architecture):
    policy = policy_of(architecture, lora=True)
    assert policy.fast
    ours = with_gradients(policy, policy(CONTEXTS, temperature=1))
    torch.testing.assert_close(ours, with_gradients(policy, one_by_one(policy, 1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma2", "granite"])
def test_a_frozen_head_gives_the_gradients_without_computing_logits_twice(architecture, monkeypatch):
    monkeypatch.setattr(policy_module, "LOGITS_AT_ONCE", 40 * 4)
    policy, rows = policy_of(architecture, lora=True), []
    expected = with_gradients(policy, one_by_one(policy, 0.7))
    policy.model.lm_head.register_forward_pre_hook(lambda _, hidden: rows.append(hidden[0].shape[-2]))
    torch.testing.assert_close(with_gradients(policy, policy(CONTEXTS, 0.7)), expected, atol=1e-4, rtol=1e-4)
    assert rows[1:] == [4, 4, 4, 3]


@pytest.mark.parametrize("architecture", ["mamba"])
def test_the_fast_path_would_be_wrong_where_it_is_refused(architecture):
    policy = policy_of(architecture)
    right = policy(CONTEXTS, 1).logprobs
    policy.why_padded = None
    try:
        gap = (policy(CONTEXTS, 1).logprobs - right).abs().max()
    except RuntimeError:  # a recurrent layer cannot even take the mask
        gap = float("inf")
    assert gap > 0.01


@pytest.mark.parametrize("fast_path", [True, False])
def test_logits_are_made_only_at_actions_and_in_chunks(fast_path, monkeypatch):
    monkeypatch.setattr(policy_module, "LOGITS_AT_ONCE", 40 * 4)
    policy, rows = policy_of("llama", fast_path), []
    policy.model.lm_head.register_forward_hook(lambda head, args, logits: rows.append(logits.numel() // 40))
    policy(CONTEXTS, 1)
    assert rows == [0, 4, 4, 4, 3]


def test_the_fast_path_computes_each_distinct_token_once():
    policy, tokens = policy_of("llama"), []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, args, out: tokens.append(args[0].numel())
    )
    policy(CONTEXTS, 1)
    assert tokens == [13 + 1 + 0 + 2 + 14]
