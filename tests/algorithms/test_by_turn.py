import random

import pytest
import torch

from tests.tiny import Guess
from text_env import Episode, Reward, Segment, Task, TextHistory, Turn
from text_env.algorithms.by_turn import TurnGRPO, TurnPPO
from text_env.algorithms.decisions import Decisions
from text_env.algorithms.grpo import GRPO
from text_env.config.settings import TrainSettings
from text_env.errors import TextEnvError
from text_env.tasks.defaults import resolve
from text_env.training.update.minibatches import by_turns
from text_env.training.update.update import examples_for


def episode_of(*turns, final=0.0, end="done", truncated=False, value=0.0):
    """Each turn is its number of actions and its reward."""
    history = TextHistory.from_segments([Segment("prompt", "?", [1])])
    episode = Episode([history], end=end, rewards=[Reward("final", final)])
    for number, (actions, reward) in enumerate(turns):
        history.add(Segment("forced", "<", [2]))
        if actions:
            history.add(Segment("model", "a", [3] * actions, None, [-1.0] * actions, [value] * actions))
        episode.turns.append(Turn(0, len(history.segments) - 1, "a"))
        episode.rewards += [] if reward is None else [Reward("step", reward, number)]
        history.add(Segment("tool", "r", [4]))
    history.complete(truncated)
    return episode


def test_a_discount_counts_turns_and_not_tokens():
    decisions = Decisions.of(episode_of((3, 1), (1, 2), (2, 4), final=4), gamma=0.5)
    assert decisions.returns() == [1 + 0.5 * 2 + 0.25 * 8, 2 + 0.5 * 8, 8]
    assert decisions.per_action([7, 8, 9]).tolist() == [7, 7, 7, 8, 9, 9]


def test_a_forced_turn_takes_time_and_its_reward_goes_to_the_decision_before_it():
    decisions = Decisions.of(episode_of((0, 100), (1, 1), (0, 2), (1, 4)), gamma=0.5)
    assert decisions.returns() == [1 + 0.5 * 2 + 0.25 * 4, 4]


def test_gae_mixes_the_errors_of_later_turns():
    advantages = Decisions.of(episode_of((1, 1), (1, 2)), gamma=0.5).gae([3.0, 5.0], lam=0.25)
    assert advantages == [(1 + 0.5 * 5 - 3) + 0.5 * 0.25 * (2 - 5), 2 - 5]


@pytest.mark.parametrize(
    ("ending", "gamma", "is_bootstrapped"),
    [
        ({"end": "max_turns", "truncated": True}, 0.5, True),
        ({"truncated": True}, 0.5, True),
        ({}, 0.5, False),
        ({"end": "max_turns", "truncated": True}, 1.0, False),
        ({"end": "max_turns", "truncated": True, "final": -1.0}, 0.5, False),
        ({"end": "max_length", "truncated": True}, 0.5, False),
    ],
)
def test_only_a_time_limit_that_nothing_has_priced_is_bootstrapped(ending, gamma, is_bootstrapped):
    decisions = Decisions.of(episode_of((1, 1), **ending), gamma)
    assert decisions.gae([2.0], lam=1) == [1 + ending.get("final", 0) + is_bootstrapped * gamma * 2 - 2]


def test_the_advantages_and_targets_do_not_depend_on_the_rewards_unit():
    def estimates(unit):
        groups = [[episode_of((2, unit * a), (1, unit * b), value=0.3)] for a, b in ((1, 0), (0, 5), (2, 2))]
        results = TurnPPO(0.9, 0.8).advantages(groups, 0)
        return torch.cat([torch.stack([result.advantages, result.returns]) for result in results], 1)

    torch.testing.assert_close(estimates(1), estimates(1000))
    assert estimates(1)[0, 0] == estimates(1)[0, 1] != estimates(1)[0, 2]


def test_equal_rewards_give_no_advantage():
    results = TurnPPO(1.0, 1.0).advantages([[episode_of((1, 0), final=0.1)] for _ in range(3)], 0)
    assert [result.advantages.item() for result in results] == [0, 0, 0]


def test_grpo_by_turn_is_plain_grpo_for_a_final_reward_without_a_discount():
    group = [episode_of(*[(2, 0)] * length, final=final) for length, final in ((1, 1.0), (3, 0.0), (2, 0.5))]
    by_turn, plain = ([a.advantages for a in kind().advantages([group], 0)] for kind in (TurnGRPO, GRPO))
    torch.testing.assert_close(by_turn, plain)


def test_grpo_by_turn_prefers_an_equal_score_that_comes_sooner():
    group, algorithm = [episode_of((1, 0), final=1), episode_of((1, 0), (1, 0), final=1)], TurnGRPO(gamma=0.5)
    assert algorithm.select([group])[0] == [group]
    sooner, later = (result.advantages.tolist() for result in algorithm.advantages([group], 0))
    assert sooner[0] > 0 > later[0]
    assert later[1] == 0


def test_an_extra_turn_without_a_reward_does_not_shift_the_comparison_with_the_group():
    direct, after_a_look_up = episode_of((1, 5), (1, 1)), episode_of((1, None), (1, 5), (1, 3))
    results = TurnGRPO(scale_rewards="none").advantages([[direct, after_a_look_up]], 0)
    assert [result.advantages.tolist() for result in results] == [[-1, -1], [1, 1, 1]]


def test_groups_take_a_problems_luck_out_of_ppos_advantages_and_leave_it_to_the_critic():
    groups = [[episode_of((1, luck + skill)) for skill in (0, 1)] for luck in (0, 100)]
    results = TurnPPO(episodes_per_problem=2).advantages(groups, 0)
    assert [round(result.advantages.item(), 2) for result in results] == [-0.87, 0.87, -0.87, 0.87]
    assert [round(result.returns.item(), 2) for result in results] == [-0.87, -0.86, 0.86, 0.87]


@pytest.mark.parametrize("length", [3, 40, 400])
def test_a_minibatch_does_not_grow_with_the_episodes_and_each_action_is_trained_once(length):
    episodes = [episode_of(*[(1 + turn % 2, turn * number) for turn in range(length)]) for number in range(4)]
    examples = examples_for(TurnPPO(0.9, 0.9), [episodes], 0)
    minibatches = list(by_turns(examples, 8, random.Random(0)))
    assert max(sum(len(part.turn_ends) for part in minibatch) for minibatch in minibatches) <= 16

    def actions(parts):
        return sorted(
            pair for p in parts for pair in zip(p.context.actions, p.targets.returns.tolist(), strict=True)
        )

    assert actions(p for minibatch in minibatches for p in minibatch) == actions(e[0] for e in examples)


def settings_of(defaults, **flags):
    return resolve(TrainSettings, {"task": Task(simulation=Guess, defaults=defaults), **flags})[1].to_flat()


def test_credit_by_turn_brings_its_own_defaults_and_a_flag_wins_over_them():
    values = settings_of({}, turn_gamma=0.9, vf_coef=0.3)
    assert (values["vf_coef"], values["critic_hidden_size"], values["mini_batch_turns"]) == (0.3, 256, 64)
    assert settings_of({"turn_gamma": 0.9}, mini_batch_size=4)["mini_batch_turns"] is None
    assert settings_of({"turn_gamma": 0.9}, lam=0.95)["turn_gamma"] is None
    free, constrained = (settings_of(defaults, turn_lam=1) for defaults in ({}, {"constrain": "required"}))
    assert [(values["entropy_coef"], values["vf_coef"]) for values in (free, constrained)] == [
        (0, 0.1),
        (0.01, 0.1),
    ]
    with pytest.raises(TextEnvError, match="needs credit by turn"):
        settings_of({}, episodes_per_problem=4)
    with pytest.raises(TextEnvError, match="choose one pair"):
        settings_of({}, turn_gamma=0.9, gamma=0.9)
