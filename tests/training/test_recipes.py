"""The shipped recipes, end to end on tiny models."""

from pathlib import Path

import bitsandbytes
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import chat, tiny
from text_env import TextEnvError, train
from text_env.cli.main import main
from text_env.config.settings import TrainSettings
from text_env.config.yaml_file import read_yaml
from text_env.models.loading.source import ModelSource
from text_env.runs.folder import Run
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
CONFIGS = Path(__file__).parents[2] / "configs"
QWEN = CONFIGS / "hospital-qwen3.5.yaml"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Laid out as Qwen3.5's checkpoints are, with a vision tower beside the language model."""
    tokenizer, folder = chat.tokenizer("qwen3_5_think"), tmp_path_factory.mktemp("qwen")
    text = tiny.ARCHITECTURES["qwen3_5_text"] | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 32768,
    }
    wide = {"hidden_size": 64, "head_dim": 16, "linear_value_head_dim": 16}  # NF4 works in blocks of 64
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text | wide, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_qwen_recipe_trains_a_qlora_adapter_on_the_full_hospital(qwen):
    less = {"task_args": {"rounds": 2, "turns_per_round": 1}, "max_new_tokens": 8, "thinking_token_budget": 2}
    layers = read_yaml(QWEN), less, {"model_name_or_path": qwen, "batch_size": 4, "eval_episodes": 0}
    trainer, _ = build_trainer(*resolve(TrainSettings, *layers))
    model = trainer.policy.model
    quantised = [module for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    adapted = [module.base_layer for module in model.modules() if hasattr(module, "lora_A")]
    assert adapted == quantised
    assert {(m.weight.quant_type, m.weight.compress_statistics) for m in quantised} == {("nf4", True)}
    assert (model.is_gradient_checkpointing, trainer.policy.fast) == (True, True)

    episodes, metrics = trainer.step()
    assert [s.source for s in episodes[0].histories[1].segments] == [
        "prompt",
        "model",
        "forced",
        "model",
        "tool",
    ]
    assert metrics["groups/equal"] == 1  # a random model makes no call
    episodes[0].rewards = []
    assert trainer.learn(episodes)["replay_gap"] < 1e-3
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_a_qlora_run_is_evaluated_as_it_was_trained(qwen):
    settings = {"dialect": "chat", "max_new_tokens": 48, "batch_size": 2, "eval_episodes": 2, "max_steps": 1}
    warm = {"warm_start": "expert", "warm_start_episodes": 2, "learning_rate": 1e-2}
    run = train("calculator", model_name_or_path=qwen, load_in_4bit=True, **settings, **warm)
    assert main(["eval", "--run", str(run.path), "--against", "warm"]) == 0
    model = ModelSource.open(str(run.final)).load("float32", torch.device("cpu"), in_4bit=True)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_gradient_checkpointing_changes_no_weight(toy_model):
    def trained(**settings):
        trainer, _ = build_trainer(
            *resolve(TrainSettings, {"task": tiny.task, "model_name_or_path": toy_model}, settings)
        )
        trainer.step()
        return trainer.policy.state_dict()

    torch.testing.assert_close(trained(gradient_checkpointing=True), trained())


def test_bfloat16_weights_train_a_float32_adapter(toy_model):
    layer = {"task": tiny.task, "model_name_or_path": toy_model, "dtype": "bfloat16", "use_peft": True}
    trainer, _ = build_trainer(*resolve(TrainSettings, layer))
    assert trainer.step()[1]["replay_gap"] < 0.1
    kinds = {(weight.requires_grad, weight.dtype) for weight in trainer.policy.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_4_bit_weights_need_an_adapter():
    with pytest.raises(TextEnvError, match="needs use_peft"):
        resolve(TrainSettings, {"load_in_4bit": True, "use_peft": False})


@pytest.mark.parametrize("name", ["small", "small-expert", "full"])
def test_a_hospital_recipe_goes_from_no_model_to_a_run(capsys, name):
    recipe = ["--config", str(CONFIGS / f"hospital-{name}.yaml")]
    numbers = ["--quantities", "200"] * (name == "small")
    assert main(["scratch", *recipe, *numbers, "--width", "32", "--layers", "1", "--vocabulary", "4096"]) == 0
    less = "--warm_start_episodes 8 --max_steps 1 --batch_size 8 --max_turns 2 --eval_episodes 0"
    assert main(["train", *recipe, *less.split(), "--output_dir", "run"]) == 0
    episode = next(Run.open("run").episodes("step-000001"))
    assert episode.histories[0].segments[0].text.startswith("You coordinate supplies")
    assert len(episode.histories[0].segments[0].token_ids) < 40
    assert main(["scratch", *recipe]) == 2
    assert "nothing is overwritten" in capsys.readouterr().err


def test_a_scratch_model_never_takes_a_hub_models_name(in_tmp):
    assert main(["scratch", "--config", str(QWEN), "--dialect", "line"]) == 2
    assert not list(in_tmp.iterdir())


def test_the_one_gpu_recipe_trains_an_adapter_on_a_users_task(tmp_path):
    model = tiny.save(tmp_path / "qwen3", "qwen3", chat.tokenizer("qwen3"), max_position_embeddings=4096)
    less = {
        "max_steps": 1,
        "batch_size": 8,
        "max_new_tokens": 4,
        "eval_episodes": 0,
        "validation_episodes": 2,
    }
    tank = Path(__file__).parents[1] / "cli/tank.py"
    run = train(tank, config=CONFIGS / "lora-one-gpu.yaml", model_name_or_path=model, **less)
    assert '"name": "pour"' in next(run.episodes("step-000001")).histories[0].text
    assert (run.final / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "options"), [("delegation-small", []), ("forecast-sars", ["source=synthetic", "cases=20"])]
)
def test_the_other_small_recipes_run(name, options):
    recipe = ["--config", str(CONFIGS / f"{name}.yaml"), *["--task_args"] * bool(options), *options]
    assert main(["scratch", *recipe, "--width", "32", "--layers", "1"]) == 0
    less = "--warm_start_episodes 8 --max_steps 1 --batch_size 8 --eval_episodes 0 --output_dir run"
    assert main(["train", *recipe, *less.split()]) == 0
    assert Run.open("run").summary["warm_start"]["episodes"] == 8
