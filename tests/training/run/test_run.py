import itertools
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.trainers import logprobs_under, sampled, scored_by, trainer_of
from text_env import Outcome, Simulation, TextEnvError, Unscored, train
from text_env.runs.folder import Run

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.mark.long
@pytest.mark.parametrize(("prize", "fast_path"), [(1, True), (1000, True), (1, False)])
def test_a_tiny_model_learns_to_call_a_tool_and_use_its_result(toy_model, prize, fast_path):
    settings = {"max_steps": 60, "batch_size": 64, "mini_batch_size": 32, "eval_episodes": 200}
    run = train(
        tiny.task, model_name_or_path=toy_model, task_args={"prize": prize}, fast_path=fast_path, **settings
    )
    assert run.summary["before"]["mean"] < 0.4 * prize
    assert run.summary["after"]["mean"] > 0.95 * prize
    assert max(line["replay_gap"] for line in run.metrics) < 1e-3


@pytest.mark.long
def test_neither_the_scale_nor_the_offset_of_rewards_changes_the_advantages(toy_model):
    def advantages(scale, offset):
        task = scored_by(lambda self, episode: scale * tiny.Guess.finish(self, episode) + offset)
        trainer = trainer_of(toy_model, task, kl_coef=0.05, batch_size=256, mini_batch_size=128)
        return [a for _ in range(3) for episode in trainer.step()[0] for a in sampled(episode, "advantages")]

    plain = advantages(1, 0)
    assert max(plain) > 1
    assert advantages(1000, 0) == pytest.approx(plain, abs=1e-4)
    assert advantages(0.001, -50) == pytest.approx(plain, abs=1e-4)


def test_a_seed_decides_the_run_and_wave_size_does_not(toy_model):
    def transcripts(**settings):
        trainer = trainer_of(toy_model, use_peft=True, **settings)
        return [episode.histories[0].text for _ in range(3) for episode in trainer.step()[0]]

    assert transcripts(seed=1) == transcripts(seed=1, rollout_batch_size=3) != transcripts(seed=2)


@pytest.mark.parametrize("use_peft", [True, False])
def test_the_reference_is_the_policy_as_training_began(toy_model, use_peft):
    trainer = trainer_of(toy_model, use_peft=use_peft, kl_coef=0.1, kl_target=100, kl_horizon=160)
    steps = [trainer.step() for _ in range(4)]
    assert steps[0][1]["kl/reference"] == pytest.approx(0, abs=1e-5)
    assert [metrics["kl/coef"] for _, metrics in steps[:2]] == pytest.approx([0.1, 0.098])
    episode = steps[-1][0][0]
    start = logprobs_under(AutoModelForCausalLM.from_pretrained(toy_model), episode)
    expected = [now - then for now, then in zip(sampled(episode), start, strict=True)]
    assert max(map(abs, expected)) > 1e-3
    assert sampled(episode, "kls") == pytest.approx(expected, abs=1e-5)


def test_with_no_kl_weight_the_update_makes_one_pass_a_minibatch_and_no_other(toy_model):
    trainer, passes = trainer_of(toy_model, batch_size=16, mini_batch_size=8), []
    states = trainer.policy.states
    trainer.policy.states = lambda *arguments: passes.append(torch.is_grad_enabled()) or states(*arguments)
    trainer.step()
    assert (trainer.kl_penalty.reference, passes) == (None, [True, True])


@pytest.mark.parametrize(
    ("use_peft", "loader"), [(True, AutoPeftModelForCausalLM), (False, AutoModelForCausalLM)]
)
def test_the_final_model_loads_without_us_and_can_be_trained_further(toy_model, use_peft, loader):
    run = train(tiny.task, model_name_or_path=toy_model, use_peft=use_peft, eval_episodes=2, save_steps=1)
    episode = next(run.episodes("after"))
    assert AutoTokenizer.from_pretrained(run.final).decode(episode.histories[0].token_ids[:1]) == "Guess."
    assert logprobs_under(loader.from_pretrained(run.final), episode) == pytest.approx(
        sampled(episode), abs=1e-5
    )
    first = logprobs_under(loader.from_pretrained(run.checkpoint(1)), episode)
    assert first != pytest.approx(sampled(episode), abs=1e-5)

    again = train(tiny.task, model_name_or_path=run.final, use_peft=use_peft, eval_episodes=2, kl_coef=0.1)
    assert again.path != run.path
    assert sampled(next(again.episodes("before"))) == pytest.approx(sampled(episode), abs=1e-5)
    assert again.metrics[0]["kl/reference"] == pytest.approx(0, abs=1e-5)
    assert again.metrics[1]["kl/reference"] != pytest.approx(0, abs=1e-5)


def test_the_run_folder_holds_what_the_contract_says(toy_model):
    run = train(tiny.task, model_name_or_path=toy_model, output_dir=Path("out"), lr_scheduler_type="linear")
    names = {path.name for path in run.path.iterdir()} - {".lock"}
    assert names == {"config.yaml", "metrics.jsonl", "episodes", "checkpoints", "final", "summary.json"}
    assert run.config["format_version"] == 1
    assert run.config["versions"]["torch"] == torch.__version__
    lines = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["learning_rate"]) for line in lines] == [(1, 2e-3), (2, 1e-3)]
    assert {"reward/mean", "replay_gap", "time/rollout", "time/update"} <= lines[0].keys()
    assert sum(episode.score for episode in run.episodes("step-000002")) / 16 == lines[1]["reward/mean"]
    with pytest.raises(TextEnvError, match="already exists"):
        train(tiny.task, model_name_or_path=toy_model, output_dir="out")


def test_unscored_episodes_are_counted_and_left_out_of_the_update(toy_model):
    task = scored_by(lambda self, episode: Unscored("colour-blind") if self.colour == "red" else 1.0)
    episodes, metrics = trainer_of(toy_model, task).step()
    assert (metrics["unscored"], metrics["reward/mean"]) == (8, 1)
    assert all((e.model_segments[0].advantages is None) == (e.score is None) for e in episodes)


def test_a_run_with_nothing_to_train_on_stops_with_the_reason(toy_model):
    task = scored_by(lambda self, episode: Unscored("the judge is down"))
    with pytest.raises(TextEnvError, match=r"5 steps in a row.*the judge is down"):
        train(task, model_name_or_path=toy_model, max_steps=9, output_dir="out")
    assert [line["reward/mean"] for line in Run.open("out").metrics] == [None] * 4


def test_a_run_that_a_reward_stops_keeps_its_model(toy_model):
    count = itertools.count()
    task = scored_by(lambda self, episode: float("nan") if next(count) == 40 else 1.0)
    with pytest.raises(TextEnvError, match="finite number, but is nan"):
        train(task, model_name_or_path=toy_model, max_steps=9, output_dir="out")
    assert (Run.open("out").checkpoint(2) / "model.safetensors").is_file()


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_5_text"])
def test_bfloat16_weights_train_with_lora(tmp_path, architecture):
    model = tiny.save(tmp_path / "model", architecture, tiny.toy_tokenizer(), spread=0.02)
    _, metrics = trainer_of(model, dtype="bfloat16", use_peft=True).step()
    assert metrics["grad_norm"] > 0
    assert metrics["replay_gap"] < 0.05


def test_lora_settings_are_never_ignored(toy_model):
    with pytest.raises(TextEnvError, match="Did you mean 'v_proj'"):
        trainer_of(toy_model, use_peft=True, lora_target_modules=["q_proj", "v_prj"])
    run = train(tiny.task, model_name_or_path=toy_model, use_peft=True, lora_r=2)
    assert train(tiny.task, model_name_or_path=run.final, use_peft=True).config["lora_r"] == 2
    with pytest.raises(TextEnvError, match="has lora_r 2"):
        trainer_of(run.final, use_peft=True, lora_r=4)


def test_a_failing_tool_and_a_missing_reward_are_each_pointed_out_once(toy_model, capsys):
    broken = type("Guess", (tiny.Guess,), {"peek": lambda self: self.color, "finish": Simulation.finish})
    train(tiny.toy_task(broken), model_name_or_path=toy_model, batch_size=64)
    output = capsys.readouterr().out
    assert output.count("first failure of peek: Tool error: 'Guess' object has no attribute 'color'") == 1
    assert output.count("Does the simulation define `finish`?") == 1


def test_an_empty_context_is_an_error(toy_model):
    wiping = type("Guess", (tiny.Guess,), {"peek": lambda self: Outcome(new_context="")})
    with pytest.raises(TextEnvError, match="context is empty"):
        trainer_of(toy_model, tiny.toy_task(wiping), batch_size=64).step()
