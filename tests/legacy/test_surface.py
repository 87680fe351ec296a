import copy
import dataclasses
import functools
import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, GenerationConfig, HfArgumentParser

import text_env
from benchmarks import trl_oracle
from tests import tiny
from tests.legacy.test_faults import QUERIES, RESPONSES, SAMPLED, echo, t5, weights, zeros
from tests.scripts import Reciting, call
from text_env import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    LengthSampler,
    PPOConfig,
    PPOTrainer,
    TextEnvError,
    TextEnvironment,
    TextHistory,
    create_reference_model,
)
from text_env_tools import PythonInterpreter

pytestmark = pytest.mark.usefixtures("in_tmp")


def collate(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize("seq2seq", [False, True])
def test_a_generate_and_step_loop_over_a_dataloader_raises_its_reward(model, tokenizer, seq2seq):
    model = t5() if seq2seq else model
    rows = {
        "input_ids": [[4 + n % 8] * (1 + n % 3) for n in range(330)],
        "query": ["q"] * 330,
        "spare": [0] * 330,
    }
    config = PPOConfig(batch_size=16, mini_batch_size=8, ppo_epochs=2, learning_rate=1e-2, init_kl_coef=0.01)
    dataset = Dataset.from_dict(rows).with_format("torch")
    trainer = PPOTrainer(config, model, None, tokenizer, dataset=dataset, data_collator=collate)
    means = []
    for batch in trainer.dataloader:
        assert batch.keys() == {"input_ids", "query"}
        lengths = LengthSampler(3, 6)
        responses = trainer.generate(
            batch["input_ids"], lengths, return_prompt=False, min_length=-1, **SAMPLED
        )
        assert max(map(len, responses)) <= 5 + seq2seq
        batch["response"] = tokenizer.batch_decode(responses)
        rewards = [torch.tensor(text.count("e") / 4) for text in batch["response"]]
        stats = trainer.step(batch["input_ids"], responses, rewards)
        trainer.log_stats(stats, batch, rewards)
        means.append(stats["ppo/mean_scores"])
    assert len(means) == 20
    assert means[-1] > means[0] + 0.4


def test_the_example_runs_and_saves_a_model_that_loads(text_model, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["example", "--model", text_model, "--steps", "1", "--output_dir", "out"]
    )
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/old_style_calculator.py"))
    assert "step 1: reward" in capsys.readouterr().out
    assert torch.equal(
        weights(AutoModelForCausalLMWithValueHead.from_pretrained("out")), weights(names["model"])
    )


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_lora_script_with_the_python_tool_and_its_own_optimiser(bits):
    moves = ["<request><PythonInterpreter>print(6*7)<call>", "42<response>", "<submit>"]
    folder = tiny.save(
        Path("base"), "llama", tiny.tokenizer_of(["?", "<eos>", *"abc", *moves]), hidden_size=64
    )
    tokenizer, adapter = AutoTokenizer.from_pretrained(folder), LoraConfig(r=4, task_type="CAUSAL_LM")
    options = {"peft_config": adapter, "use_auth_token": False, bits: True}
    model = AutoModelForCausalLMWithValueHead.from_pretrained(folder, **options)
    assert getattr(model, bits.replace("load", "is_loaded"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    config = PPOConfig(batch_size=16, mini_batch_size=4, gradient_accumulation_steps=2, ppo_epochs=1)
    trainer = PPOTrainer(config, model, tokenizer=tokenizer, optimizer=optimizer)
    environment = TextEnvironment(
        model, tokenizer, [PythonInterpreter()], lambda t: list(map(len, t)), "a", generation_kwargs=SAMPLED
    )
    kls = []
    for _ in range(2):
        queries, responses, masks, rewards, histories = environment.run(["b", "cc"] * 8)
        kls.append(trainer.step(queries, responses, rewards, masks)["objective/kl_dist"])
    assert {s.text for history in histories for s in history.segments if s.source == "tool"} == {
        "42<response>"
    }
    assert abs(kls[0]).max() == 0 < abs(kls[1]).max()
    trainer.save_pretrained("out")
    again = AutoModelForCausalLMWithValueHead.from_pretrained("out", **{bits: True})
    torch.testing.assert_close(again(queries[0][None])[2], model(queries[0][None])[2], atol=0.02, rtol=0.02)


@pytest.mark.long
def test_flan_t5_plays_with_added_markers_and_trains_with_lora():
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    tokenizer.add_tokens(["<request>", "<call>", "<response>", "<submit>", "<"])
    adapter = LoraConfig(task_type="SEQ_2_SEQ_LM")
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained("google/flan-t5-small", peft_config=adapter)
    trainer = PPOTrainer(PPOConfig(batch_size=2, mini_batch_size=2, ppo_epochs=2), model, None, tokenizer)
    environment = TextEnvironment(model, tokenizer, [echo], lambda t: [1.0, 0.0], "Translate to German: ")
    written = tokenizer.decode(tokenizer.encode(call("echo", "hi"), add_special_tokens=False))
    assert environment.step(TextHistory(written, [5], system=False)).last_text_segment == "hi<response>"
    queries, responses, masks, rewards, _ = environment.run(["The house is small.", "Thanks."])
    assert (
        responses[0].tolist() == model.generate(input_ids=queries[0][None], max_new_tokens=20)[0, 1:].tolist()
    )
    assert trainer.step(queries, responses, rewards, masks)["ppo/policy/approxkl"] > 0


@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 2}, {"min_new_tokens": 3}]
)
def test_generate_gives_what_the_models_own_does(model, trainer_of, options):
    options = options | {"max_new_tokens": 6, "eos_token_id": -1}
    trainer = trainer_of(model)
    expected = [model.generate(query[None], pad_token_id=0, **options) for query in QUERIES]
    assert torch.equal(trainer.generate(QUERIES[1], **options), expected[1])
    batch = trainer.generate(QUERIES, return_prompt=False, remove_padding=False, **options)
    assert [row.tolist() for row in batch] == [
        e[0, len(q) :].tolist() for e, q in zip(expected, QUERIES, strict=True)
    ]


def test_max_length_among_the_generation_options_counts_the_query(model, trainer_of):
    rows = trainer_of(model).generate(QUERIES, max_length=7, eos_token_id=-1, remove_padding=False)
    assert list(map(len, rows)) == [7, 7]


def test_the_reference_response_of_a_lora_model_has_the_adapter_off(model, trainer_of):
    adapted = trl_oracle.model(text_env, lora=True)
    ours, reference = trainer_of(adapted).generate(QUERIES[1], generate_ref_response=True, eos_token_id=-1)
    assert (
        reference.tolist()
        == trainer_of(model).generate(QUERIES[1], eos_token_id=-1).tolist()
        != ours.tolist()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"do_sample": True, "temperature": 0}, "temperature=0"),
    ],
)
def test_a_generation_option_that_cannot_be_honoured_is_an_error(model, tokenizer, options, cause):
    with pytest.raises(TextEnvError, match=cause):
        TextEnvironment(model, tokenizer, [], zeros, generation_kwargs=options).run(["a"])


def test_a_seed_repeats_sampling(model, trainer_of):
    trainer = trainer_of(model)

    def sampled(seed):
        torch.manual_seed(seed)
        return [row.tolist() for row in trainer.generate(QUERIES * 4, temperature=5.0, **SAMPLED)]

    assert sampled(1) == sampled(1) != sampled(2)


def test_accumulation_and_checkpointing_change_no_weight(model, trainer_of):
    def trained(**options):
        copied = copy.deepcopy(model)
        passes = []
        copied.pretrained_model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        trainer = trainer_of(copied, optimizer=torch.optim.SGD(copied.parameters(), lr=0.1), **options)
        trainer.step(QUERIES, RESPONSES, [1.0, 0.0])
        return weights(copied), len(passes)

    plain, passes = trained()
    torch.testing.assert_close(trained(mini_batch_size=1, gradient_accumulation_steps=2)[0], plain)
    torch.testing.assert_close(trained(gradient_checkpointing=True), (plain, passes + 1))


@pytest.mark.parametrize(("norm", "mean"), [(False, 6), (True, 2)])
def test_scores_are_scaled_by_the_deviation_of_all_so_far(model, trainer_of, norm, mean):
    trainer = trainer_of(model, use_score_scaling=True, use_score_norm=norm)
    trainer.step(QUERIES, RESPONSES, [1.0, 3.0])
    stats = trainer.step(QUERIES, RESPONSES, [5.0, 7.0])
    assert stats["ppo/mean_scores"] == pytest.approx(mean / (20 / 3) ** 0.5)


def test_a_runaway_ratio_skips_the_minibatch(model, trainer_of):
    before = weights(model)
    with pytest.warns(UserWarning, match="1 of 1 minibatches were skipped"):
        trainer_of(model, ratio_threshold=0.5).step(QUERIES, RESPONSES, [1.0, 0.0])
    assert torch.equal(weights(model), before)


def test_the_scheduler_tracker_and_saved_state_are_real(model, tokenizer):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    config = PPOConfig(
        batch_size=2, mini_batch_size=2, log_with="tensorboard", project_kwargs={"logging_dir": "logs"}
    )
    trainer = PPOTrainer(config, model, None, tokenizer, optimizer=optimizer, lr_scheduler=scheduler)
    trainer.accelerator.save_state("state")
    before = weights(model)
    for _ in range(2):
        trainer.log_stats(trainer.step(QUERIES, RESPONSES, [1.0, 0.0]), {}, [1.0, 0.0])
    events = EventAccumulator("logs/trl").Reload().Scalars("ppo/learning_rate")
    assert [(event.step, round(event.value, 6)) for event in events] == [(1, 0.01), (2, 0.005)]
    trainer.accelerator.load_state("state")
    assert torch.equal(weights(model), before)


def test_an_override_that_is_never_called_is_pointed_out(model, tokenizer):
    class Mine(PPOTrainer):
        def compute_rewards(self): ...

    with pytest.warns(UserWarning, match="Mine defines compute_rewards, which text-env never calls"):
        Mine(PPOConfig(), model, None, tokenizer)


def test_the_config_parses_flags_and_says_what_has_no_effect():
    (config,) = HfArgumentParser(PPOConfig).parse_args_into_dataclasses(
        ["--batch_size", "256", "--kl_penalty", "abs"]
    )
    assert (config.total_ppo_epochs, config.kl_penalty, len(dataclasses.fields(config))) == (79, "abs", 49)
    with pytest.warns(UserWarning, match="push_to_hub_if_best_kwargs has no effect"):
        PPOConfig(push_to_hub_if_best_kwargs={"repo_id": "mine"})
    with pytest.raises(TextEnvError, match="multiple"):
        PPOConfig(batch_size=6, mini_batch_size=4)


def test_a_new_value_head_starts_at_zero_unless_asked():
    def values(**options):
        return AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model("gpt2"), **options)(
            QUERIES[1][None]
        )[2]

    assert not values().any()
    assert values(v_head_init_strategy="normal").all()


def test_shared_layers_are_frozen_in_both_models():
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model("gpt2"))
    reference = create_reference_model(model, num_shared_layers=1)
    ours, theirs = (
        [block.ln_1.weight for block in m.pretrained_model.transformer.h] for m in (model, reference)
    )
    assert [a is b for a, b in zip(ours, theirs, strict=True)] == [True, False]
    assert [p.requires_grad for p in (*ours, *theirs)] == [False, True, False, False]


def test_the_environments_methods_work_alone_on_histories_from_outside(gpt2_tokenizer):
    environment = TextEnvironment(
        None, gpt2_tokenizer, [echo], lambda texts: [len(texts[0])], max_tool_reponse=5
    )
    history = TextHistory(call("echo", "abcdefgh"), torch.tensor([1, 2, 3]))
    assert environment.task_end_check(history) == (False, False)
    assert environment.parse_tool_call("no call") == (None, None)
    assert environment.step(history).last_text_segment == "ab...<response>"
    history.append_segment("x<submit>", torch.tensor([4]), system=False)
    assert environment.tasks_end_check([history])[0].completed
    assert environment.compute_reward([history])[0].reward == 9


def test_edits_to_a_history_and_a_subclasss_append_are_kept(gpt2_tokenizer):
    class Loud(TextHistory):
        def append_segment(self, text, tokens, system=True):
            super().append_segment(text.upper(), tokens, system)

    history = Loud("hi", torch.tensor([7, 8]), system=False)
    history.token_masks[0] = 0
    history.tokens = torch.tensor([5, 6])
    TextEnvironment(tokenizer=gpt2_tokenizer, player=Reciting("ok")).generate([history])
    assert (history.text, history.token_masks.tolist()) == ("HIOK", [0, 1, 1])
    assert history.token_ids == [5, 6, *gpt2_tokenizer.encode("ok")]


def test_an_overridden_generate_batched_writes_the_turns(gpt2_tokenizer):
    class Canned(TextEnvironment):
        def _generate_batched(self, query_tensors):
            return [torch.tensor(self.tokenizer.encode("yes<submit>")) for _ in query_tensors]

    assert Canned(None, gpt2_tokenizer, [], zeros).run(["q"])[4][0].text == "qyes<submit>"


def test_a_tool_that_takes_one_string_is_called_as_it_always_was(gpt2_tokenizer):
    seen = []

    def remember(query, memory=seen, where: TextHistory = None):
        memory.append(query)

    @functools.wraps(remember)
    def wrapped(text):
        return remember(text)

    player = Reciting(call("a", '{"memory": 1}'), call("b", "x"))
    TextEnvironment(None, gpt2_tokenizer, {"a": remember, "b": wrapped}, zeros, player=player).run(["q"])
    assert seen == ['{"memory": 1}', "x"]


def test_a_stop_id_ends_a_turn_and_its_call_still_runs(model, tokenizer):
    def played(**options):
        environment = TextEnvironment(
            model, tokenizer, {"twice": echo}, zeros, "hah", generation_kwargs=options
        )
        return [history.text for history in environment.run(trl_oracle.QUERIES)[4]]

    assert played(eos_token_id=[1, 12, 13, 14, 15]) == played()
    assert any("<call>" in text and text.count("<response>") for text in played())


@pytest.mark.parametrize("unusual", [{}, {"min_new_tokens": 1}], ids=["local", "generate"])
def test_options_come_from_the_model_then_a_config_then_arguments(model, trainer_of, unusual):
    trainer, base = trainer_of(model), unusual | {"eos_token_id": None}
    plain = trainer.generate(QUERIES[0], max_new_tokens=28, **base).tolist()
    model.generation_config.update(max_length=30, repetition_penalty=5.0)
    assert trainer.generate(QUERIES[0], repetition_penalty=None, **base).tolist() == plain
    assert trainer.generate(QUERIES[0], **base).tolist() != plain
    assert trainer.generate(
        QUERIES[0], generation_config=GenerationConfig(max_new_tokens=3), **base
    ).shape == (1, 5)


def test_a_replaced_reference_is_used(model, trainer_of):
    trainer = trainer_of(model)
    trainer.ref_model = trl_oracle.model(text_env, seed=99)
    assert abs(trainer.step(QUERIES, RESPONSES, [1.0, 0.0])["objective/kl"]) > 0.1
