import math

import pytest
import torch

from tests.trainers import trainer_of
from text_env.algorithms.actions import read_column, write_column
from text_env.config.groups import OffPolicySettings
from text_env.records.episode import Episode
from text_env.records.history import TextHistory
from text_env.records.segment import Segment
from text_env.training.update.correction import ImportanceSampling
from text_env.training.update.update import examples_for

RATIOS = [0.25, 1.5, 4.0]


def options(**values):
    return OffPolicySettings(**{f"vllm_importance_sampling_{name}": value for name, value in values.items()})


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [0.25, 1.5, 3]),
        ({"clip_min": 0.5, "clip_max": None}, [0.5, 1.5, 4]),
        ({"mode": "token_mask", "clip_min": 0.5}, [0, 1.5, 0]),
        ({"mode": "sequence_truncate"}, [1.5] * 3),
        ({"mode": "sequence_truncate", "clip_max": 1.2}, [1.2] * 3),
        ({"mode": "sequence_mask", "clip_max": 1.2}, [0] * 3),
        ({"correction": False}, [1] * 3),
    ],
)
def test_each_mode_bounds_the_ratio_as_trl_defines_it(values, expected):
    logprobs = [math.log(ratio) - 5 for ratio in RATIOS]
    segment = Segment("model", "abc", [1, 2, 3], logprobs=logprobs, sampler_logprobs=[-5.0] * 3)
    episode = Episode([TextHistory.from_segments([Segment("prompt", "?", [0]), segment])])
    assert ImportanceSampling(options(**values), None, True).weights(episode).tolist() == pytest.approx(
        expected, rel=1e-5
    )


def test_the_trainer_supplies_old_log_probabilities_and_values_and_the_ratio_weights_the_advantages(
    toy_model,
):
    trainer = trainer_of(toy_model)
    torch.nn.init.normal_(trainer.policy.value_head.weight)
    episodes = trainer._roll_out(1)
    exact = [(read_column(e, "logprobs"), read_column(e, "values")) for e in episodes]
    for episode, (logprobs, values) in zip(episodes, exact, strict=True):
        write_column(episode, "logprobs", logprobs - math.log(2))
        write_column(episode, "values", values * 0)
    correction = ImportanceSampling(options(), trainer.update, True)
    assert correction.measure(episodes, 0)["replay_gap"] == pytest.approx(math.log(2), abs=1e-5)
    examples = examples_for(trainer.algorithm, [episodes], 0, correction.weights)
    for episode, (example,), (logprobs, values) in zip(episodes, examples, exact, strict=True):
        expected = logprobs, values, 2 * read_column(episode, "advantages")
        torch.testing.assert_close(tuple(example.targets[:3]), expected, atol=1e-4, rtol=1e-4)
