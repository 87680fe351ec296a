from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator

from tests import tiny
from text_env import TextEnvError
from text_env.algorithms.algorithm import Targets
from text_env.algorithms.ppo import PPO
from text_env.models.policy import Context, Policy
from text_env.training.update.metrics import update_metrics
from text_env.training.update.minibatches import Example
from text_env.training.update.update import Update, UpdateOptions

OPTIONS = UpdateOptions(mini_batch_size=2, epochs=2, temperature=0.8, max_grad_norm=None, pack_tokens=1000)
OBJECTIVE = PPO(cliprange=0.2, cliprange_value=0.2, vf_coef=0.3)
CONTEXTS = [
    Context([1, 2, 3, 4, 5, 6, 7, 8, 9], [3, 4, 7, 8]),
    Context([1, 2, 3, 9], [3]),
    Context([1, 2, 3, 4, 8, 8, 8], [3, 4, 5, 6]),
    Context([7, 7, 2], [1, 2]),
]


def update_of(fast_path=True, **options):
    policy = Policy(tiny.model("gpt2").double(), fast_path)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    return Update(policy, optimizer, Accelerator(cpu=True), replace(OPTIONS, **options))


def examples():
    """Off-policy by enough for both clips to act."""
    outputs = update_of().policy.evaluate(CONTEXTS, OPTIONS.temperature, 1000)
    noise = [torch.randn(4, len(context.actions), dtype=torch.float64) for context in CONTEXTS]
    return [
        Example(context, Targets(now.logprobs + 0.3 * n[0], 0.3 * n[1], n[2], n[3]))
        for context, now, n in zip(CONTEXTS, outputs, noise, strict=True)
    ]


def weights(update):
    return torch.nn.utils.parameters_to_vector(update.policy.parameters()).detach()


def test_the_gradient_is_that_of_the_mean_loss_written_out_token_by_token():
    update, batch = update_of(pack_tokens=9), examples()
    metrics = update.backward(OBJECTIVE, batch).metrics
    assert metrics["clipped/policy"].any()
    assert metrics["clipped/value"].any()

    policy, terms = update.policy, []
    for example in batch:
        for k, at in enumerate(example.context.actions):
            ids, targets = example.context.token_ids, example.targets
            output = policy.model(torch.tensor([ids[:at]]), output_hidden_states=True)
            ratio = (output.logits[0, -1] / 0.8).softmax(-1)[ids[at]] / targets.old_logprobs[k].exp()
            gain = min(ratio * targets.advantages[k], min(max(ratio, 0.8), 1.2) * targets.advantages[k])
            value, old = policy.value_head(output.hidden_states[-1][0, -1])[0], targets.old_values[k]
            near = min(max(value, old - 0.2), old + 0.2)
            terms.append(-gain + 0.3 * max((v - targets.returns[k]) ** 2 for v in (value, near)) / 2)
    loss = sum(terms) / len(terms)
    assert (metrics["loss/policy"] + 0.3 * metrics["loss/value"]).mean().item() == pytest.approx(loss.item())
    parameters = list(policy.parameters())
    torch.testing.assert_close(tuple(p.grad for p in parameters), torch.autograd.grad(loss, parameters))


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("pack_tokens", [1, 10, 1000])
def test_packing_changes_neither_losses_nor_weights(fast_path, pack_tokens):
    one, two, three, four = examples()
    episodes = [[one, four], [two], [three]]
    oracle, packed = update_of(fast_path=False), update_of(fast_path, pack_tokens=pack_tokens)
    start = weights(oracle)
    packed.policy.train()  # dropout must be turned off again
    expected = update_metrics(oracle(OBJECTIVE, episodes, seed=1))
    assert update_metrics(packed(OBJECTIVE, episodes, seed=1)) == pytest.approx(expected, abs=1e-10)
    torch.testing.assert_close(weights(packed), weights(oracle), atol=1e-12, rtol=0)
    assert (weights(oracle) - start).abs().max() > 1e-3


def test_every_step_is_clipped_to_the_norm():
    update, moves = update_of(max_grad_norm=0.01), []
    update.optimizer.register_step_pre_hook(
        lambda *_: moves.append(torch.nn.utils.get_total_norm([p.grad for p in update.policy.parameters()]))
    )
    update(OBJECTIVE, [[example] for example in examples()], seed=0)
    assert [move.item() for move in moves] == pytest.approx([0.01] * 4, rel=1e-4)


def test_replay_gap_is_the_largest_difference_before_any_weight_moves():
    update = update_of(mini_batch_size=1)
    (outputs,) = update.policy.evaluate(CONTEXTS[:1], OPTIONS.temperature, 1000)
    shifted = outputs.logprobs + torch.tensor([0, -0.03, 0.01, 0])
    episode = [Example(CONTEXTS[0], Targets(shifted, outputs.values, torch.full((4,), 50.0), outputs.values))]
    assert update_metrics(update(OBJECTIVE, [episode], seed=0))["replay_gap"] == pytest.approx(0.03)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    good, bad, *_ = examples()
    bad = replace(bad, targets=bad.targets._replace(advantages=bad.targets.advantages * torch.nan))
    clean, mixed = update_of(mini_batch_size=1), update_of(mini_batch_size=1)
    clean(OBJECTIVE, [[good]], seed=0)
    assert update_metrics(mixed(OBJECTIVE, [[good], [bad]], seed=0))["skipped_updates"] == 2
    with pytest.raises(TextEnvError, match="No gradient of this step was finite"):
        mixed(OBJECTIVE, [[bad]], seed=0)
    assert torch.equal(weights(mixed), weights(clean))


def long_examples(length):
    contexts = [Context([first, *[2] * length], [length]) for first in range(12)]
    return [Example(context, Targets(*torch.ones(4, 1, dtype=torch.float64))) for context in contexts]


def run_out_of_memory(update, fits):
    """Fail late in a backward pass, when most weights have a part of their gradient already."""

    def watch(_layer, inputs, output):
        def check(_gradient):
            if not fits(inputs[0].numel()):
                raise torch.OutOfMemoryError

        output.register_hook(check)

    update.policy.model.get_input_embeddings().register_forward_hook(watch)


@pytest.mark.parametrize(("length", "pack_tokens", "checkpoints"), [(100, 1600, False), (250, 200, True)])
def test_running_out_of_memory_costs_a_retry_and_leaves_the_gradient_as_it_was(
    length, pack_tokens, checkpoints
):
    roomy, tight = update_of(), update_of(pack_tokens=pack_tokens)
    model = tight.policy.model
    run_out_of_memory(tight, lambda tokens: model.is_gradient_checkpointing if checkpoints else tokens <= 400)
    for update in roomy, tight:
        update.backward(OBJECTIVE, long_examples(length))
    torch.testing.assert_close(*([weight.grad for weight in u.policy.parameters()] for u in (tight, roomy)))
    assert (tight.memory.limit(pack_tokens), model.is_gradient_checkpointing) == (
        min(pack_tokens, 400),
        checkpoints,
    )


def test_an_update_that_fits_in_no_way_names_the_length_and_the_remedies():
    run_out_of_memory(update := update_of(), lambda _: False)
    with pytest.raises(TextEnvError, match=r"up to 100 tokens\. Lower --max_length"):
        update.backward(OBJECTIVE, long_examples(100))
