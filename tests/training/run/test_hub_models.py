"""Runs whose starting model is on the hub, or in a folder, and is replaced there later."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.resumable import contents
from tests.trainers import scored_by
from text_env import TextEnvError, evaluate, export, load_agent, train

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
TASK = scored_by(lambda self, episode: len(episode.calls))
SETTINGS = {"max_steps": 2, "eval_episodes": 24, "batch_size": 8, "kl_coef": 0.1, "learning_rate": 1e-2}
IDS = torch.tensor([[2, 5, 3, 6]])
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def offline_cache(in_tmp, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(in_tmp / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def snapshot(name, commit):
    """Make `commit` the main branch of `me/NAME` in the cache, and return its folder."""
    (refs := Path(f"hub/models--me--{name}/refs")).mkdir(parents=True, exist_ok=True)
    (refs / "main").write_text(commit)
    return str(refs.parent / "snapshots" / commit)


def publish(commit):
    return tiny.save(
        snapshot("tiny", commit), "llama", tiny.toy_tokenizer(), spread=0.1 if commit == OLD else 1.0
    )


def save_adapter(folder, seed):
    model = AutoModelForCausalLM.from_pretrained("me/tiny")
    torch.manual_seed(seed)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder)


def start(model="me/tiny", folder="run", **settings):
    return train(TASK, model=model, output_dir=folder, **SETTINGS | settings)


def logits(run):
    shutil.rmtree("export", ignore_errors=True)
    return AutoModelForCausalLM.from_pretrained(export(run, "export"))(IDS).logits


def assert_scores_repeat(run):
    result = evaluate(run, task=TASK, against="start")
    assert result["mean"] == run.summary["after"]["mean"]
    assert result["against"]["mean"] == run.summary["before"]["mean"]


@pytest.mark.parametrize("use_peft", [True, False])
def test_every_later_use_gets_the_commit_that_was_trained(use_peft):
    publish(OLD)
    whole, run = start(folder="whole", use_peft=use_peft, max_steps=3), start(use_peft=use_peft)
    expected, played = logits(run), load_agent(run).play(tiny.Guess()).turns
    publish(NEW)
    assert torch.equal(logits(run), expected)
    assert load_agent(run).play(tiny.Guess()).turns == played
    if use_peft:
        plain = AutoPeftModelForCausalLM.from_pretrained(run.final)(IDS).logits
        torch.testing.assert_close(plain, expected)
    child = start(str(run.final), "child", use_peft=use_peft, max_steps=1)
    assert child.summary["before"]["mean"] == run.summary["after"]["mean"]
    assert_scores_repeat(child)
    start(use_peft=use_peft, max_steps=3, resume_from_checkpoint="auto")
    assert contents(run.path) == contents(whole.path)
    assert_scores_repeat(run)


def test_a_run_without_a_checkpoint_starts_again_from_its_commit():
    publish(OLD)
    expected = contents((run := start(use_peft=True)).path)
    publish(NEW)
    for name in "checkpoints", "final":
        shutil.rmtree(run.path / name)
    start(use_peft=True, resume_from_checkpoint="auto")
    assert contents(run.path) == expected
    assert (run.config["model_name_or_path"], run.config["base_revision"]) == ("me/tiny", OLD)


def test_a_commit_that_is_gone_is_refused_and_a_copy_is_checked():
    old = publish(OLD)
    expected = logits(run := start(use_peft=True, eval_episodes=0))
    new = publish(NEW)
    shutil.move(old, "copy")
    with pytest.raises(TextEnvError, match=f"revision {OLD} of 'me/tiny'"):
        logits(run)
    with pytest.raises(TextEnvError, match="are not those that"):
        export(run, "out", base_model=new)
    exported = AutoModelForCausalLM.from_pretrained(export(run, "out", base_model="copy"))
    assert torch.equal(exported(IDS).logits, expected)


@pytest.mark.parametrize("on_hub", [True, False])
def test_a_starting_adapter_may_be_replaced_along_with_its_base(on_hub):
    publish(OLD)
    save_adapter(snapshot("adapter", OLD) if on_hub else "adapter", seed=0)
    run = start("me/adapter" if on_hub else "adapter", use_peft=True)
    publish(NEW)
    save_adapter(snapshot("adapter", NEW) if on_hub else "adapter", seed=1)
    assert_scores_repeat(run)


def test_the_revision_that_an_adapter_names_is_its_base():
    publish(OLD)
    save_adapter("adapter", seed=0)
    expected = evaluate(TASK, model_name_or_path="adapter", episodes=24)["mean"]
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"revision": OLD}))
    publish(NEW)
    assert evaluate(TASK, model_name_or_path="adapter", episodes=24)["mean"] == expected
