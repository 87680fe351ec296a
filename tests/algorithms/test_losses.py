"""GRPO's options. Each loss and its gradient are compared with trl's, on the same model and episodes."""

import copy
from contextlib import closing
from statistics import fmean, stdev

import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from tests import tiny
from tests.algorithms.test_grpo import by_place
from tests.trainers import sampled, scored_by, trainer_of
from text_env import TextEnvError, train
from text_env.cli.main import main
from text_env.config.settings import TrainSettings
from text_env.runs.stored_settings import resumed_layer
from text_env.runs.writer import RunWriter
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_algorithm
from text_env.training.update.update import examples_for

pytestmark = pytest.mark.usefixtures("in_tmp")
SCORES = [0.0, 1.0, 0.5, 3.0, 2.0, -1.0, 0.0, 0.25]
LIMITS = {"batch_size": 8, "mini_batch_size": 8, "max_new_tokens": 3, "max_turns": 3}


def trl_loss(model, episodes, options):
    config = trl.GRPOConfig(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=9,
        **options,
    )
    tokenizer, data = tiny.toy_tokenizer(), Dataset.from_dict({"prompt": ["Guess."]})
    trainer = trl.GRPOTrainer(model, lambda **_: [], config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    def padded(column):
        rows = ([x for segment in e.histories[0].segments[1:] for x in column(segment)] for e in episodes)
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    prompts = torch.tensor([episode.histories[0].segments[0].token_ids for episode in episodes])
    is_action = padded(lambda segment: [int(segment.source == "model")] * len(segment.token_ids))
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": padded(lambda segment: segment.token_ids),
        "completion_mask": padded(lambda segment: [1] * len(segment.token_ids)),
        "tool_mask": is_action,
        "old_per_token_logps": padded(lambda segment: segment.logprobs or [0.0] * len(segment.token_ids)),
        "advantages": torch.tensor([sampled(episode, "advantages")[0] for episode in episodes]),
        "num_items_in_batch": is_action.sum(),
    }
    assert len(set(is_action.sum(1).tolist())) > 1
    assert (is_action != inputs["completion_mask"]).any()
    return trainer._compute_loss(trainer.model.train(), inputs)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo"},
        {"loss_type": "dapo", "epsilon_high": 0.4},
        {"loss_type": "grpo"},
        {"loss_type": "grpo", "entropy_coef": 0.3},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "cispo", "epsilon_high": 1.1},
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_are_trls(toy_model, options, level):
    options = options | {"importance_sampling_level": level}
    trainer = trainer_of(toy_model, by_place(*SCORES), pack_tokens=6, **LIMITS, **options)
    episodes, model = trainer._roll_out(1), trainer.policy.model
    groups, _ = trainer.algorithm.select(trainer._groups(episodes))
    examples = [example for episode in examples_for(trainer.algorithm, groups, 0) for example in episode]
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    plain = tiny.AutoModelForCausalLM.from_pretrained(toy_model)
    plain.load_state_dict(copy.deepcopy(model.state_dict()))

    record, expected = (
        trainer.update.backward(trainer.algorithm, examples),
        trl_loss(plain, episodes, options),
    )
    expected.backward()
    assert 0 < record.metrics["clipped/policy"].mean() < 1
    bonus = options.get("entropy_coef", 0) * record.outputs.entropies.mean()
    assert (record.metrics["loss/policy"].mean() - bonus).item() == pytest.approx(expected.item(), abs=1e-5)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("scale", ["none", "batch"])
def test_rewards_are_scaled_by_the_whole_batch_or_not_at_all(toy_model, scale):
    scores = [*SCORES[:4], 7, 7, 7, 7]
    episodes, _ = trainer_of(toy_model, by_place(*scores), scale_rewards=scale, **LIMITS).step()
    divisor = stdev(scores) + 1e-4 if scale == "batch" else 1
    expected = [(score - fmean(scores[:4])) / divisor for score in scores[:4]]
    assert [sampled(episode, "advantages")[0] for episode in episodes[:4]] == pytest.approx(expected)


def test_a_truncated_episode_counts_in_the_baseline_but_is_not_trained_on(toy_model):
    settings = LIMITS | {"max_new_tokens": 1, "scale_rewards": "none", "mask_truncated_completions": True}
    episodes, _ = trainer_of(toy_model, by_place(*SCORES), **settings).step()
    assert 0 < [episode.end for episode in episodes].count("max_new_tokens") < 8
    for index, episode in enumerate(episodes):
        advantages = episode.model_segments[0].advantages
        expected = [pytest.approx(SCORES[index] - fmean(SCORES[index // 4 * 4 :][:4]))]
        assert advantages == (None if episode.end == "max_new_tokens" else expected)


def test_dynamic_sampling_replaces_equal_groups_until_its_rounds_are_used_up(toy_model):
    equal, varied = [1] * 4, [0, 1, 0, 1]
    task = by_place(*equal, *varied, *equal, *varied, *equal * 6)
    trainer = trainer_of(toy_model, task, dynamic_sampling=True, dynamic_sampling_rounds=3, batch_size=8)
    episodes, metrics = trainer.step()
    assert (len({e.problem for e in episodes}), metrics["groups"], metrics["groups/equal"]) == (4, 4, 2)
    assert sum(episode.model_segments[0].advantages is not None for episode in episodes) == 8
    assert len(trainer.step()[0]) == 24


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_an_entropy_bonus_raises_the_entropy_when_all_rewards_are_equal(toy_model, algorithm):
    task = scored_by(lambda self, episode: 0)
    trainer = trainer_of(toy_model, task, algorithm=algorithm, entropy_coef=1, batch_size=32)
    entropies = [trainer.step()[1]["entropy"] for _ in range(5)]
    assert entropies[-1] > entropies[0] + 0.03


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "ppo", "loss_type": "dr_grpo"}, "loss_type is an option of GRPO"),
        ({"algorithm": "ppo", "dynamic_sampling": True}, "dynamic_sampling is an option of GRPO"),
        ({"loss_type": "bnpo"}, "'dapo', 'grpo', 'dr_grpo' or 'cispo'"),
        ({"beta": 0.1}, "Use kl_coef"),
        ({"per_device_train_batch_size": 4}, "Use batch_size"),
    ],
)
def test_an_option_that_does_not_fit_is_refused_before_the_model_loads(settings, message):
    with pytest.raises(TextEnvError, match=message):
        train(tiny.task, model_name_or_path="no-such-model", **settings)


@pytest.mark.parametrize(
    ("stored", "chosen", "expected"),
    [
        (None, {"loss_type": "cispo"}, 5),
        (None, {"loss_type": "cispo", "epsilon_high": 2}, 2),
        ({"loss_type": "dapo", "epsilon_high": 0.28}, {"loss_type": "cispo"}, 5),
        ({"loss_type": "cispo"}, {"loss_type": "dapo"}, 0.2),
        ({"loss_type": "cispo", "epsilon_high": None}, {}, 0.2),
    ],
    ids=["default", "chosen", "from dapo", "to dapo", "stored without a cap"],
)
def test_cispo_caps_the_ratio_at_5_unless_its_run_had_another_cap(stored, chosen, expected):
    layers = [chosen | {"task": tiny.task}]
    if stored:
        config = TrainSettings.from_flat({"algorithm": "grpo"} | stored).to_stored() | stored
        with closing(RunWriter.create("run", "", config | {"wording": tiny.task.wording})) as writer:
            layers.insert(0, resumed_layer(writer.run, layers[0]))
    assert build_algorithm(resolve(TrainSettings, *layers)[1]).epsilon_high == expected


def test_the_flags_of_a_trl_recipe_select_grpo(toy_model):
    flags = "--loss_type dr_grpo --scale_rewards none --weight_decay 0.1 --warmup_steps 10"
    flags += f" --lr_scheduler_type cosine --output_dir run --task {tiny.__file__} --model_name_or_path"
    assert main(["train", *flags.split(), toy_model]) == 0
    config = train(resume_from_checkpoint="run").config
    assert (config["algorithm"], config["scale_rewards"]) == ("grpo", "none")
