import math
import statistics

import pytest
import torch
from hypothesis import given, strategies as st

from text_env.algorithms import losses
from text_env.algorithms.advantages import RunningMoments, gae
from text_env.algorithms.kl import KLController, approximate_kl


def tensor(*numbers):
    return torch.tensor(numbers, dtype=torch.float64, requires_grad=True)


def test_gae_on_a_worked_example():
    # Deltas: 0 + 0.9*0.2 - 0.5 = -0.32;  1 + 0.9*0.4 - 0.2 = 1.16;  2 - 0.4 = 1.6. Each step back is * 0.45.
    advantages = gae(tensor(0, 1, 2), tensor(0.5, 0.2, 0.4), gamma=0.9, lam=0.5)
    assert advantages.tolist() == pytest.approx([0.526, 1.88, 1.6])


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-9, 9)), min_size=1), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_weighted_mean_of_n_step_advantages(steps, gamma, lam):
    rewards, values = zip(*steps, strict=True)

    def n_step(t, n):
        bootstrap = gamma**n * values[t + n] if t + n < len(steps) else 0
        return sum(gamma**k * rewards[t + k] for k in range(n)) + bootstrap - values[t]

    expected = [
        sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, left))
        + lam ** (left - 1) * n_step(t, left)
        for t, left in enumerate(range(len(steps), 0, -1))
    ]
    assert gae(tensor(*rewards), tensor(*values), gamma, lam).tolist() == pytest.approx(expected, abs=1e-9)


def test_the_policy_loss_stops_rewarding_a_move_past_the_clip_but_not_a_move_back():
    logprobs = tensor(*map(math.log, [1.5, 1.5, 0.5, 0.5, 1.1]))
    loss, clipped = losses.policy_loss(logprobs, torch.zeros(5), torch.tensor([2.0, -2, 2, -2, 1]), 0.2)
    assert loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]
    assert torch.autograd.grad(loss.sum(), logprobs)[0].tolist() == pytest.approx([0, 3, -1, 0, -1.1])


def test_the_value_loss_is_the_worse_of_clipped_and_plain():
    values = tensor(1.5, 0.5, 1.1)
    loss, clipped = losses.value_loss(values, torch.ones(3), torch.full((3,), 2.0), 0.2)
    assert loss.tolist() == pytest.approx([0.8**2 / 2, 1.5**2 / 2, 0.9**2 / 2])
    assert clipped.tolist() == [True, False, False]
    assert torch.autograd.grad(loss.sum(), values)[0].tolist() == pytest.approx([0, -1.5, -0.9])


def test_the_kl_estimate_averages_to_the_true_kl():
    old, new = tensor(0.2, 0.8), tensor(0.5, 0.5)
    estimate = (old * approximate_kl((new / old).log())).sum()
    assert estimate.item() == pytest.approx(0.2 * math.log(0.4) + 0.8 * math.log(1.6))


@pytest.mark.parametrize(
    ("target", "kl", "value"), [(None, 99, 0.5), (6, 6.6, 0.505), (6, 99, 0.51), (6, 0, 0.49)]
)
def test_the_kl_weight_is_fixed_or_moves_towards_its_target(target, kl, value):
    controller = KLController(0.5, target, horizon=1000)
    controller.update(kl, 100)
    assert controller.value == pytest.approx(value)


def test_running_moments_match_the_whole_sample():
    moments = RunningMoments()
    moments.update([1e9 + 10, 1e9 + 20])
    moments.update([1e9 + 60])
    assert (moments.mean, moments.scale) == pytest.approx((1e9 + 30, statistics.stdev([10, 20, 60])))
