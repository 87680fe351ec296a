"""Loaded models and algorithms of the user's own."""

import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.resumable import contents, unbroken
from tests.trainers import scored_by
from text_env import Advantages, Algorithm, Loss, TextEnvError, evaluate, export, load_agent, train

pytestmark = pytest.mark.usefixtures("in_tmp")
TASK = scored_by(lambda self, episode: len(episode.calls))
SETTINGS = {"max_steps": 4, "eval_episodes": 16, "kl_coef": 0.1, "learning_rate": 1e-2}
IDS = torch.tensor([[2, 5, 3, 6]])


def fresh():
    return tiny.model("llama", len(tiny.toy_tokenizer()), spread=0.1)


def adapted(**options):
    return get_peft_model(
        fresh(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **options)
    )


CASES = {
    "all weights": lambda: {"model": fresh()},
    "lora": lambda: {"model": fresh(), "use_peft": True},
    "peft_config": lambda: {"model": fresh(), "peft_config": LoraConfig(r=3, target_modules=["up_proj"])},
    "peft model": lambda: {"model": adapted()},
    "saved modules": lambda: {"model": adapted(modules_to_save=["lm_head"])},
    "bfloat16": lambda: {"model": fresh().bfloat16(), "use_peft": True},
}


def run(folder="run", **settings):
    return train(TASK, tokenizer=tiny.toy_tokenizer(), output_dir=folder, **SETTINGS | settings)


def test_a_loaded_model_trains_like_its_folder(toy_model):
    by_name = train(TASK, model=toy_model, use_peft=True, **SETTINGS)
    loaded = train(TASK, model=AutoModelForCausalLM.from_pretrained(toy_model), use_peft=True, **SETTINGS)
    assert contents(loaded.path) == contents(by_name.path)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_it_is_trained_in_place_and_its_run_is_complete_without_it(case):
    given = CASES[case]()
    before = given["model"](IDS).logits.float()
    finished = run(**given)
    after = given["model"](IDS).logits
    assert not torch.allclose(before, after, atol=0.02)
    shutil.move(finished.path, "moved")
    exported = AutoModelForCausalLM.from_pretrained(export("moved", "exported"))
    torch.testing.assert_close(exported(IDS).logits, after, atol=1e-4, rtol=1e-4)
    result, summary = evaluate("moved", task=TASK, against="start"), contents("moved")["summary"]
    assert (result["mean"], result["against"]["mean"]) == (
        summary["after"]["mean"],
        summary["before"]["mean"],
    )
    assert load_agent("moved").play(tiny.Guess()).turns


@pytest.mark.xdist_group("supplied")
@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("passed", ["nothing", "a new object", "the same object"])
def test_it_resumes_to_the_same_bits(case, passed):
    whole, given = unbroken(case, lambda: run("whole", **CASES[case]())), CASES[case]()
    run(**given, max_steps=2)
    if passed == "nothing":
        resumed = train(TASK, resume_from_checkpoint="run", max_steps=4)
    else:
        resumed = run(
            **(given if passed == "the same object" else CASES[case]()), resume_from_checkpoint="auto"
        )
    assert contents(resumed.path) == whole


def with_biases():
    return tiny.model("llama", len(tiny.toy_tokenizer()), spread=0.1, attention_bias=True)


def reloaded(is_trainable, **options):
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **options)
    get_peft_model(with_biases(), config).save_pretrained("adapter")
    return PeftModel.from_pretrained(with_biases(), "adapter", is_trainable=is_trainable)


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},
        {"bias": "lora_only", "use_dora": True},
        {"modules_to_save": ["lm_head"], "trainable_token_indices": [2, 3], "lora_bias": True},
    ],
)
def test_an_adapter_that_peft_loaded_frozen_trains_all_its_parts(options):
    whole = run("whole", model=(expected := reloaded(True, **options)), max_steps=2, eval_episodes=0)
    run(model=(model := reloaded(False, **options)), max_steps=1, eval_episodes=0)
    assert trainable(model) == trainable(expected) == trainable(reloaded(True, **options))
    assert contents(train(TASK, resume_from_checkpoint="run", max_steps=2).path) == contents(whole.path)


@pytest.mark.parametrize(("make", "part"), [(fresh, "embed_tokens"), (adapted, "lora_A")])
def test_what_the_caller_froze_stays_frozen_in_a_run_that_resumes_without_the_model(make, part):
    def partly_frozen():
        for name, weight in (model := make()).named_parameters():
            weight.requires_grad_(weight.requires_grad and part not in name)
        return model

    whole = run("whole", model=partly_frozen(), max_steps=2, eval_episodes=0)
    run(model=partly_frozen(), max_steps=1, eval_episodes=0)
    assert contents(train(TASK, resume_from_checkpoint="run", max_steps=2).path) == contents(whole.path)


def test_a_run_does_not_depend_on_the_copy_that_another_run_made():
    parent = run(model=fresh(), use_peft=True, max_steps=1, eval_episodes=0)
    child = train(TASK, model=parent.final, use_peft=True, **SETTINGS | {"max_steps": 1})
    shutil.rmtree("run")
    assert evaluate(child, task=TASK)["mean"] == child.summary["after"]["mean"]


def test_a_peft_config_works_with_a_models_name(toy_model):
    config = LoraConfig(r=3, target_modules=["up_proj"], use_rslora=True)
    finished = train(TASK, model=toy_model, peft_config=config, **SETTINGS)
    stored = PeftModel.from_pretrained(fresh(), finished.final).peft_config["default"]
    assert (stored.r, stored.use_rslora, finished.config["lora_r"]) == (3, True, 3)


def test_another_model_cannot_resume_the_run():
    run(model=fresh(), use_peft=True, max_steps=1)
    other = tiny.model("llama", len(tiny.toy_tokenizer()), spread=0.3)
    with pytest.raises(TextEnvError, match="not those that the run started from"):
        run(model=other, use_peft=True, resume_from_checkpoint="auto")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: {"model": fresh().model}, "must be a causal language model"),
        (lambda: {"model": fresh(), "tokenizer": None}, "pass its tokenizer="),
        (lambda: {"model": fresh(), "model_name_or_path": "gpt2"}, "not both"),
        (lambda: {"model": adapted(), "use_peft": False}, "use_peft is False"),
        (lambda: {"model": adapted(), "peft_config": LoraConfig(r=5)}, "already has another adapter"),
        (lambda: {"model": fresh(), "peft_config": IA3Config()}, "LoraConfig"),
        (lambda: {"model": fresh().requires_grad_(False)}, "nothing to train"),
        (lambda: {"model": adapted().requires_grad_()}, "no part of the adapter"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(given, message, in_tmp):
    with pytest.raises(TextEnvError, match=message):
        train(TASK, **{"tokenizer": tiny.toy_tokenizer()} | given())
    assert not list(in_tmp.iterdir())


class RunningBaseline(Algorithm):
    def __init__(self):
        self.baseline = 0.0

    def advantages(self, groups, kl_coef):
        scores = [episode.score for group in groups for episode in group]
        self.baseline += 0.5 * (sum(scores) / len(scores) - self.baseline)
        return [score - self.baseline for score in scores]

    def state(self):
        return self.baseline

    def load_state(self, state):
        self.baseline = state


def test_an_algorithm_resumes_with_its_state_and_only_if_it_is_passed_again(toy_model):
    whole = run("whole", model=toy_model, algorithm=RunningBaseline())
    run(model=toy_model, algorithm=RunningBaseline(), max_steps=2)
    with pytest.raises(TextEnvError, match=r"Pass algorithm=RunningBaseline\(...\)"):
        train(TASK, resume_from_checkpoint="run", max_steps=4)
    resumed = train(TASK, resume_from_checkpoint="run", max_steps=4, algorithm=RunningBaseline())
    assert contents(resumed.path) == contents(whole.path)
    assert evaluate(resumed, task=TASK)["mean"] == whole.summary["after"]["mean"]


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ({"advantages": Algorithm.advantages}, {}, "must define advantages"),
        ({"advantages": lambda self, groups: []}, {}, r"takes \(self, groups, kl_coef\)"),
        ({"advantages": lambda self, groups, kl_coef: [1.0]}, {}, "1 results for 16 episodes"),
        ({"advantages": lambda self, groups, kl_coef: [Advantages(torch.ones(9))] * 16}, {}, "one for each"),
        ({"loss": lambda self, outputs, targets: Loss(outputs.logprobs.mean())}, {}, "one entry per action"),
        ({"episodes_per_problem": 5}, {}, r"multiple of episodes_per_problem \(5\)"),
        ({"needs_critic": True}, {}, "must come with `returns`"),
        ({}, {"num_generations": 8}, "takes its options from its own attributes"),
    ],
)
def test_a_faulty_algorithm_is_named(toy_model, members, settings, message):
    with pytest.raises(TextEnvError, match=message):
        run(model=toy_model, algorithm=type("Mine", (RunningBaseline,), members)(), **settings)
