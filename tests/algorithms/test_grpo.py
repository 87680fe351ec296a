import pytest
import torch

from tests import tiny
from tests.trainers import sampled, scored_by, trainer_of
from text_env import TextEnvError, Unscored, train

pytestmark = pytest.mark.usefixtures("in_tmp")


def by_place(*scores):
    """A task whose episodes get these scores in turn, however they are played."""
    queue = iter(scores)
    task = scored_by(lambda self, episode: next(queue))
    task.defaults["tool_concurrency"] = 1
    return task


@pytest.mark.long
def test_a_tiny_model_learns_to_call_a_tool_and_use_its_result(toy_model):
    settings = {"max_steps": 60, "batch_size": 64, "mini_batch_size": 32, "num_generations": 8}
    run = train(tiny.task, model_name_or_path=toy_model, algorithm="grpo", eval_episodes=200, **settings)
    assert run.summary["before"]["mean"] < 0.4 < 0.95 < run.summary["after"]["mean"]
    assert "loss/value" not in run.metrics[0]


def test_a_group_shares_a_problem_and_no_simulation(toy_model):
    seen = []
    task = scored_by(lambda self, episode: seen.append(self) or 0)
    episodes, _ = trainer_of(toy_model, task, algorithm="grpo").step()
    problems = [episode.problem for episode in episodes]
    assert problems == [problem for problem in dict.fromkeys(problems) for _ in range(4)]
    assert (len(set(problems)), len(set(map(id, seen)))) == (4, 16)
    assert len({episode.histories[0].text for episode in episodes[:4]}) > 1


def test_an_episode_has_one_advantage_within_its_group_and_equal_groups_are_left_out(toy_model):
    task = by_place(
        0, 0, 0, 4, 100, 300, Unscored("?"), Unscored("?"), 0.3, 0.1 + 0.2, 0.3, 0.3, *[Unscored("?")] * 4
    )
    trainer = trainer_of(toy_model, task, algorithm="grpo", batch_size=16)
    episodes, metrics = trainer.step()
    expected = [*[-(3**-0.5)] * 3, 3**0.5, -1, 1]
    for episode, advantage in zip(episodes, expected, strict=False):
        advantages = sampled(episode, "advantages")
        assert advantages == pytest.approx([advantage] * len(advantages))
    assert all(s.advantages is None for episode in episodes[6:] for s in episode.model_segments)
    assert (metrics["groups"], metrics["groups/equal"]) == (4, 1)
    assert not trainer.policy.value_head.weight.any()


def test_a_batch_of_equal_groups_costs_no_pass_and_stops_no_run(toy_model):
    trainer = trainer_of(toy_model, scored_by(lambda self, episode: 1), algorithm="grpo")
    trainer.policy.forward = None
    assert [trainer.step()[1]["groups/equal"] for _ in range(6)] == [4] * 6


def test_the_kl_penalty_is_charged_to_the_whole_episode(toy_model):
    trainer = trainer_of(toy_model, by_place(*[0, 1] * 4), algorithm="grpo", batch_size=4, kl_coef=2)
    trainer.step()
    episodes, _ = trainer.step()
    kls = torch.tensor([sum(sampled(episode, "kls")) for episode in episodes])
    assert kls.std() > 1e-3
    expected = torch.tensor([-1, 1, -1, 1]) - 2 * (kls - kls.mean())
    assert [sampled(e, "advantages")[0] for e in episodes] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("applies", [True, False])
def test_a_group_with_equal_scores_still_gets_its_kl_penalty(toy_model, applies):
    task = by_place(0, 1, 0, 1, *[3] * 4)
    trainer = trainer_of(
        toy_model, task, algorithm="grpo", batch_size=4, kl_coef=2, kl_on_equal_groups=applies
    )
    trainer.step()
    episodes, metrics = trainer.step()
    assert (metrics["groups/equal"], "kl/reference" in metrics) == (1, applies)
    if applies:
        kls = torch.tensor([sum(sampled(episode, "kls")) for episode in episodes])
        assert kls.std() > 1e-3
        expected = (-2 * (kls - kls.mean())).tolist()
        assert [sampled(e, "advantages")[0] for e in episodes] == pytest.approx(expected, abs=1e-5)


def test_a_batch_must_hold_whole_groups(toy_model):
    with pytest.raises(TextEnvError, match=r"batch_size \(6\) must be a multiple of num_generations \(4\)"):
        trainer_of(toy_model, algorithm="grpo", batch_size=6)
