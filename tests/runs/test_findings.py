import random
from dataclasses import replace

import pytest

from tests import stored
from tests.stored import episode
from text_env.config.groups import CUSTOM
from text_env.runs.entries import step_name


def found(path, metrics=lambda step: {}, late_episode=None, **config):
    """Of a run of 20 steps with noisy, rising rewards."""
    run, noise = stored.empty(path / "run", **config), random.Random(0)
    for step in range(1, 21):
        usual = {
            "reward/mean": 0.2 + step / 50 + noise.gauss(0, 0.02),
            "metrics/polite": noise.gauss(1, 0.05),
        }
        episodes = [episode(), *[late_episode] * 3] if late_episode and step > 10 else None
        stored.add_step(run, step, episodes, **usual | metrics(step))
        stored.writer(run).add_episodes(step_name(step, "validation"), [episode(0)])
    findings = run.findings()
    assert all(finding.examples and run.episode(finding.examples[0]) for finding in findings)
    return findings


def validation(mean):
    return {"validation/mean": mean, "validation/low": mean - 0.1, "validation/high": mean + 0.1}


@pytest.mark.parametrize(
    ("kind", "metrics"),
    [
        ("equal_rewards", lambda step: {"reward/mean": 0, "reward/std": 0}),
        ("equal_rewards", lambda step: {"reward/mean": 0.5, "groups": 4, "groups/equal": 4}),
        ("entropy_collapse", lambda step: {"reward/mean": 0.3, "entropy": 0.5**step}),
        ("kl_runaway", lambda step: {"kl/reference": step**2 / 10}),
        (
            "equal_rewards",
            lambda step: {"reward/mean": 0.1, "reward/std": 0} if step > 3 else {"reward/mean": 0},
        ),
        ("reward_falls", lambda step: {"reward/mean": 0.8 if step < 12 else 0.05}),
        ("skipped_updates", lambda step: {"skipped_updates": step == 20, "entropy": float("nan")}),
        ("kl_runaway", lambda step: {"kl/step": step / 20}),
        ("critic_explains_nothing", lambda step: {"explained_variance": 0.01, "turns": 999}),
        ("replay_gap", lambda step: {"replay_gap": 0.002 * (step == 3)}),
        ("validation_falls", lambda step: validation(0.8 - step / 40) if step % 5 == 0 else {}),
        ("metric_falls", lambda step: {"metrics/polite": 1 - step / 40}),
    ],
)
def test_each_fault_in_the_metrics_is_found_alone(tmp_path, kind, metrics):
    assert [finding.kind for finding in found(tmp_path, metrics)] == [kind]


def test_a_critic_is_not_blamed_once_the_scores_hardly_vary(tmp_path):
    spreads = [0.5] * 15 + [0.1] * 5
    assert not found(
        tmp_path, lambda n: {"explained_variance": -2, "turns": 999, "reward/std": spreads[n - 1]}
    )


@pytest.mark.parametrize(
    ("kind", "late", "words"),
    [
        ("unscored", replace(episode(), unscored="No judge."), "12 of the last 16 episodes were unscored"),
        ("cut_off", episode(end="max_new_tokens"), "75% of recent episodes were cut off"),
        ("tool_fails", episode(error="exception"), "add failed in 12 of its 16"),
        ("tool_fails", episode(error="malformed", tool=""), "12 of 16 recent calls were malformed"),
    ],
)
def test_each_fault_in_the_episodes_points_to_ones_that_have_it(tmp_path, kind, late, words):
    (finding,) = found(tmp_path, late_episode=late)
    assert (finding.kind, words in finding.text) == (kind, True)
    assert [(entry.name, entry.number) for entry in finding.examples] == [
        ("step-000020", n) for n in (2, 3, 4)
    ]


def test_a_tool_that_is_never_called_is_named(tmp_path):
    (finding,) = found(tmp_path, tools=["add", "subtract"])
    assert "episodes called subtract." in finding.text


@pytest.mark.parametrize(
    "metrics",
    [
        lambda step: {},
        lambda step: {
            "reward/mean": min(step / 10, 1),
            "reward/std": 0.4 * (step < 10),
            "entropy": 0.5**step,
        },
        lambda step: {"kl/reference": min(step, 6)},
        lambda step: validation(0.5 + 0.08 * (-1) ** step * (step < 20) - 0.08 * (step == 20)),
        lambda step: {"reward/mean": None, "reward/std": None, "replay_gap": None} if step % 2 else {},
    ],
    ids=["rising", "mastered", "settled KL", "noisy validation", "unscored steps"],
)
def test_a_healthy_run_gets_none(tmp_path, metrics):
    assert found(tmp_path, metrics) == []


def gaps(largest, mean=None):
    return {"replay_gap": largest} | ({} if mean is None else {"replay_gap/mean": mean})


@pytest.mark.parametrize(
    ("config", "metrics", "words"),
    [
        ({"dtype": "bfloat16"}, lambda step: gaps(4.0, 0.03), None),
        ({"dtype": "bfloat16"}, lambda step: gaps(4.0, 0.4 if step == 7 else 0.03), None),
        ({"dtype": "bfloat16"}, lambda step: gaps(0.4, 0.2 if step > 17 else 0.03), "mean reached 0.2"),
        # Mixed precision, and a run that was resumed in float32.
        ({"dtype": "float32"}, lambda step: gaps(0.3, 0.03), None),
        ({"dtype": "float32"}, lambda step: gaps(0.3, 0.03) if step < 9 else gaps(0.01), "0.01 at step 9"),
        # Release 1 logged no mean, and stored `auto` as it was typed.
        ({"dtype": "bfloat16"}, lambda step: gaps(5.0 if step == 7 else 0.7), None),
        ({"load_in_4bit": True}, lambda step: gaps(5.0), "replay_gap reached 5"),
        ({"dtype": "auto", "use_peft": False}, lambda step: gaps(0.01), "replay_gap reached 0.01"),
    ],
)
def test_half_precision_is_judged_by_a_lasting_mean_gap(tmp_path, config, metrics, words):
    assert [words in finding.text for finding in found(tmp_path, metrics, **config)] == [True] * bool(words)


@pytest.mark.parametrize(("equal", "kinds"), [(15, ["equal_groups"]), (8, [])])
def test_groups_that_are_nearly_all_equal_are_pointed_out(tmp_path, equal, kinds):
    assert [
        finding.kind for finding in found(tmp_path, lambda step: {"groups": 16, "groups/equal": equal})
    ] == kinds


@pytest.mark.parametrize(
    ("config", "metrics", "is_reported"),
    [
        ({"algorithm": CUSTOM + "Distil"}, lambda step: {"grad_norm": 0.3}, False),
        ({"algorithm": CUSTOM + "Distil"}, lambda step: {"grad_norm": 0.3, "groups": 4}, False),
        ({"algorithm": CUSTOM + "Mine"}, lambda step: {"grad_norm": 0.0}, True),
        ({}, lambda step: {"grad_norm": 0.3}, True),
        ({}, lambda step: {"reward/mean": step % 2}, False),
        ({"gamma": 0.9}, lambda step: {}, False),
    ],
    ids=["own signal", "own signal in groups", "no gradient", "only the critic", "steps differ", "discount"],
)
def test_equal_rewards_are_reported_only_if_they_teach_nothing(tmp_path, config, metrics, is_reported):
    findings = found(tmp_path, lambda step: {"reward/mean": 0.5, "reward/std": 0} | metrics(step), **config)
    assert any("nothing to learn" in finding.text for finding in findings) == is_reported


@pytest.mark.parametrize(("cut_off", "texts"), [(3, []), (48, ["75%"])])
def test_a_share_of_episodes_is_not_taken_from_a_stored_sample(tmp_path, cut_off, texts):
    run = stored.empty(tmp_path / "run")
    counts = {"episodes": 64, "episodes/stored": 4, "ends/max_turns": cut_off, "unscored": 0}
    stored.writer(run).add_episodes(step_name(1), [episode(), *[episode(end="max_turns")] * 3])
    stored.writer(run).add_metrics({"step": 1} | counts)
    assert [finding.text.split()[0] for finding in run.findings()] == texts


def test_a_falling_validation_score_is_found_whatever_the_training_reward_does(tmp_path):
    (finding,) = found(tmp_path, lambda step: {"reward/mean": 0.5} | validation(1 - step / 40))
    assert finding.text.startswith("The validation score fell from 0.975 at step 1 to 0.5 at step 20.")


@pytest.mark.parametrize(
    ("scores", "kinds", "words", "examples"),
    [
        ({"before": [0] * 20, "after": [0, 1] * 10}, [], "", []),
        (
            {"before": [1] * 20, "after": [1, 0] * 10},
            ["held_out_falls"],
            "lowered the score: -0.500",
            [2, 4, 6],
        ),
        ({"before": [0, 0, 1] * 2, "after": [1, 1, 0, 0, 1, 1]}, ["no_gain"], "interval includes 0", [3]),
        ({"before": [0] * 9, "warm": [1] * 9, "after": [1] * 9}, ["no_gain"], "RL made no measurable", []),
        ({"before": [0] * 9, "warm": [1] * 9, "after": [1] * 9, "steps": 0}, [], "", []),
        ({"before": [1] * 9, "after": [1] * 9, "steps": 0}, [], "", []),
    ],
    ids=["rise", "fall", "noise", "only the warm start helped", "no RL", "no training"],
)
def test_a_held_out_score_that_did_not_rise_is_a_finding(tmp_path, scores, kinds, words, examples):
    findings = stored.evaluated(tmp_path / "run", **scores).findings()
    assert [(finding.kind, words in finding.text) for finding in findings] == [(k, True) for k in kinds]
    assert [entry.number for finding in findings for entry in finding.examples] == examples


@pytest.mark.parametrize(
    ("steps", "problems", "words"), [(1, 9, "6 steps, and it has 1"), (6, 1, "two or more"), (6, 9, None)]
)
def test_a_run_says_when_it_has_too_little_data(tmp_path, steps, problems, words):
    run = stored.evaluated(tmp_path / "run", steps, before=[0] * problems, after=[1] * problems)
    assert run.unchecked() is None if words is None else words in run.unchecked()


def test_a_gain_counts_each_problem_once_and_only_if_it_was_scored_twice(tmp_path):
    run = stored.empty(tmp_path / "run")
    stored.add_step(run, 1)
    stored.writer(run).add_episodes("before", [episode(0, seed) for seed in (0, 1, 0, 2)])
    after = [episode(1, 0), episode(0.5, 1), episode(1, 0), replace(episode(1, 2), unscored="No judge.")]
    stored.writer(run).add_episodes("after", after)
    (gain,) = stored.summarised(run).gains()
    assert (gain.mean, gain.problems, gain.outcome) == (0.75, 2, "unclear")


def test_a_validation_without_stored_episodes_gives_a_finding_without_examples(tmp_path):
    run = stored.empty(tmp_path / "run")
    for step, mean in (1, 0.9), (2, 0.1):
        stored.add_step(run, step, **validation(mean))
    assert [(finding.kind, finding.examples) for finding in run.findings()] == [("validation_falls", [])]


def test_a_collapse_is_traced_to_its_update_in_place_of_its_symptoms(tmp_path):
    def metrics(step):
        broken = {"reward/mean": 0, "reward/std": 0, "entropy": 0.001} if step > 8 else {}
        return broken | {"kl/step": 2.96 if step == 8 else 0.01}

    (finding,) = found(tmp_path, metrics, episode(0, 1, "max_turns"))
    assert finding.text.startswith("The update of step 8 moved the policy by a KL of 2.96")
    assert "the equal rewards, the low entropy, the episodes that are cut off" in finding.text
    assert finding.examples[0].label == "9"


def test_a_large_update_that_did_no_harm_is_no_finding(tmp_path):
    assert found(tmp_path, lambda step: {"kl/step": 2.96 if step == 8 else 0.01}) == []


def test_a_run_is_not_advised_to_try_what_it_had(tmp_path):
    def flat(step):
        return {"reward/mean": 0, "reward/std": 0, "entropy": 0.5**step}

    findings = found(tmp_path, flat, warm_start="expert", kl_coef=0.1, tools=["add", "unused"])
    text = " ".join(finding.text for finding in findings)
    assert ("--warm_start" in text, "add a KL penalty" in text) == (False, False)
    assert (text.count("better demonstrations"), "raise --kl_coef" in text) == (2, True)


def test_of_several_large_updates_the_one_before_the_fall_is_blamed(tmp_path):
    def metrics(step):
        return {
            "reward/mean": step / 15 if step <= 12 else 0.1,
            "kl/step": {1: 0.6, 12: 2.96}.get(step, 0.01),
        }

    assert found(tmp_path, metrics)[0].text.startswith("The update of step 12 ")


def test_a_large_update_is_not_blamed_for_a_run_that_never_worked(tmp_path):
    findings = found(tmp_path, lambda step: {"reward/mean": 0, "reward/std": 0, "kl/step": 0.6 * (step == 5)})
    assert [finding.kind for finding in findings] == ["equal_rewards"]
