"""Multimodal checkpoints, which train as text models."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForMultimodalLM

from tests import eager, multimodal, tiny
from text_env import TextEnvError, load_agent, train
from text_env.cli.main import main
from text_env.config.groups import LoraSettings
from text_env.models.loading.lora import add_lora
from text_env.models.loading.source import ModelSource
from text_env.models.policy import Policy

pytestmark = pytest.mark.usefixtures("in_tmp")
TOKENIZER = tiny.tokenizer_of(["a", *(f"<{n}>" for n in range(39))])
IDS = torch.tensor([[2, 5, 3, 7]])

# A random model seldom wins the toy task, so this one rewards any answer.
TASK = """
from tests import tiny

class Answer(tiny.Guess):
    def finish(self, episode):
        return float(episode.end == "answer")

task = tiny.toy_task(Answer)
"""


def load(folder, **options):
    return ModelSource.open(str(folder)).load("float32", torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("family", "fast_path"), [*((family, True) for family in multimodal.FAMILIES), ("qwen2_5_vl", False)]
)
def test_sampling_and_the_update_match_the_checkpoints_eager_pass(family, fast_path):
    folder = multimodal.save("model", family, TOKENIZER)
    policy = Policy(add_lora(load(folder), LoraSettings()), fast_path)
    assert policy.fast == fast_path
    layers = eager.adapted(policy.model)
    assert len(layers) == 14
    assert all("language_model" in path for path in layers)
    eager.assert_matches(
        policy, AutoModelForMultimodalLM.from_pretrained(folder, attn_implementation="eager")
    )


def test_a_named_target_means_only_the_text_models_layers():
    folder = multimodal.save("model", "gemma3", TOKENIZER)
    model = add_lora(load(folder), LoraSettings(lora_target_modules=["q_proj"]))
    assert eager.adapted(model) == [f"model.language_model.layers.{n}.self_attn.q_proj" for n in range(2)]
    with pytest.raises(TextEnvError, match="fc1"):
        add_lora(load(folder), LoraSettings(lora_target_modules=["fc1"]))


def test_a_stored_adapter_keeps_its_layers_in_the_vision_tower():
    folder = multimodal.save("model", "gemma3", TOKENIZER)
    stored = get_peft_model(load(folder), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    stored.save_pretrained("adapter")
    assert eager.adapted(load("adapter", keep_adapter=True)) == eager.adapted(stored)


def test_the_processors_chat_template_is_used_if_the_tokenizer_has_none():
    folder = multimodal.save("model", "llava", TOKENIZER)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert ModelSource.open(folder).tokenizer.chat_template == "{{ messages }}"


@pytest.mark.parametrize(("family", "use_peft"), [("qwen3_vl", True), ("mistral3", False)])
def test_a_run_resumes_is_evaluated_and_exports_the_whole_checkpoint(family, use_peft):
    folder = multimodal.save("model", family, tiny.toy_tokenizer())
    Path(folder, "preprocessor_config.json").write_text("{}")
    settings = {"use_peft": use_peft, "algorithm": "ppo", "kl_coef": 0.1, "batch_size": 8, "max_steps": 1}
    Path("answer.py").write_text(TASK)
    train("answer.py", model_name_or_path=folder, output_dir="run", **settings)
    run = train(resume_from_checkpoint="run", max_steps=2)
    assert main(["eval", "--run", "run", "--episodes", "2", "--against", "start"]) == 0
    assert main(["export", "run", "export"]) == 0
    assert load_agent("export").play(tiny.Guess()).end
    assert Path("export/preprocessor_config.json").exists()

    start, exported = map(AutoModelForMultimodalLM.from_pretrained, (folder, "export"))
    changed = [
        name for name, weight in start.named_parameters() if not weight.equal(exported.get_parameter(name))
    ]
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    trained = PeftModel.from_pretrained(start, run.final) if use_peft else load(run.final)
    torch.testing.assert_close(exported(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)
