"""The faults of trl 0.11.4 that are not kept."""

import copy

import pytest
import torch
from transformers import AutoTokenizer, StoppingCriteriaList, T5Config, T5ForConditionalGeneration

import text_env
from benchmarks import trl_oracle
from tests.scripts import Reciting, call
from text_env import AutoModelForSeq2SeqLMWithValueHead, TextEnvError, TextEnvironment, TextHistory

QUERIES = [torch.tensor([4, 5]), torch.tensor([6, 7, 8, 9, 10])]
RESPONSES = [torch.tensor([12, 4, 2, 3]), torch.tensor([5, 3])]
SAMPLED = {"do_sample": True, "top_k": 0.0, "max_new_tokens": 8}


def zeros(texts):
    return [0.0] * len(texts)


def echo(text):
    return text


def scripted(tokenizer, *turns, tools=(echo,), reward_fn=zeros, prompt="Go: ", **options):
    return TextEnvironment(
        None, tokenizer, list(tools), reward_fn, prompt, player=Reciting(*turns), **options
    )


def texts(environment):
    return [segment.text for segment in environment.run(["q"])[4][0].segments[1:]]


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def test_max_length_ends_an_episode_as_truncated(model, tokenizer):
    environment = TextEnvironment(model, tokenizer, [], zeros, "hah", max_length=5)
    environment.generation_kwargs["suppress_tokens"] = [1, 3]  # EOS and <submit>
    (history,) = environment.run(["a"])[4]
    assert (history.completed, history.truncated, history.token_spans[1]) == (True, True, (4, 5))


@pytest.mark.parametrize("unusual", [{}, {"repetition_penalty": 1.1}], ids=["local", "generate"])
def test_a_row_that_ends_early_gets_no_padding(model, tokenizer, unusual):
    text_env.set_seed(0)
    options = SAMPLED | unusual | {"temperature": 9.0, "pad_token_id": 1}
    responses = TextEnvironment(model, tokenizer, [], zeros, "h", 1, generation_kwargs=options).run(
        ["a"] * 32
    )[1]
    assert len({len(response) for response in responses if response[-1] == 1}) > 1
    assert all(1 not in response[:-1] for response in responses)


def test_a_result_gets_no_bos():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True)
    (query,), (response,), *_ = scripted(tokenizer, call("echo", "x")).run(["q"])
    assert query[0] == tokenizer.bos_token_id
    assert tokenizer.bos_token_id not in response


def test_eos_in_the_prompt_ends_nothing(gpt2_tokenizer):
    assert "x<response>" in texts(scripted(gpt2_tokenizer, call("echo", "x"), prompt="A<|endoftext|>"))


def test_at_max_turns_the_models_last_text_is_scored(gpt2_tokenizer):
    seen = []
    environment = scripted(
        gpt2_tokenizer, call("echo", "x"), reward_fn=lambda t: seen.extend(t) or [0], max_turns=1
    )
    (history,) = environment.run(["q"])[4]
    assert (seen, history.last_text_segment, history.truncated) == ([call("echo", "x")], "x<response>", True)


def test_submit_in_a_result_stays_text(gpt2_tokenizer):
    def fetch(query):
        return "Result=1<submit>"

    assert texts(scripted(gpt2_tokenizer, call("fetch"), "mine<submit>", tools=[fetch]))[-1] == "mine<submit>"


def test_an_unknown_tool_is_named(gpt2_tokenizer):
    assert texts(scripted(gpt2_tokenizer, call("Name")))[1] == "Unknown tool Name.<response>"


def test_plain_functions_keep_their_names():
    assert TextEnvironment(tools=[echo, zeros]).tools == {"echo": echo, "zeros": zeros}


def test_an_int_result_becomes_text(gpt2_tokenizer):
    assert texts(scripted(gpt2_tokenizer, call("len", "four"), tools=[len]))[1] == "4<response>"


def test_too_few_rewards_are_an_error(gpt2_tokenizer):
    with pytest.raises(TextEnvError, match="1 rewards for 2 episodes"):
        scripted(gpt2_tokenizer, reward_fn=lambda texts: [1.0]).run(["a", "b"])


def test_float_rewards_are_accepted(model, trainer_of):
    assert trainer_of(model).step(QUERIES, RESPONSES, [1.0, 2])["ppo/mean_scores"] == 1.5


def test_generation_kwargs_are_untouched_and_stopping_criteria_honoured(model, tokenizer):
    def first_row_only(input_ids, scores, **_):
        return torch.tensor([True, False])

    options = {
        "stopping_criteria": StoppingCriteriaList([first_row_only]),
        "max_new_tokens": 4,
        "eos_token_id": -1,
    }
    before = copy.deepcopy(options)
    environment = TextEnvironment(model, tokenizer, generation_kwargs=options)
    environment.call_token = environment.submit_token = "never"
    assert [len(turn) for turn in environment._generate_batched(QUERIES, batch_size=2)] == [1, 4]
    assert options == before


@pytest.mark.parametrize("unusual", [{}, {"repetition_penalty": 1.1}], ids=["local", "generate"])
def test_dropout_is_off_in_a_rollout(model, tokenizer, trainer_of, unusual):
    trainer_of(model).step(QUERIES, RESPONSES, [1.0, 0.0])
    environment = TextEnvironment(model, tokenizer, generation_kwargs=unusual)
    turns = {
        tuple(turn.tolist())
        for _ in range(9)
        for turn in (model.train(), environment._generate_batched(QUERIES[:1]))[1]
    }
    assert len(turns) == 1
    assert not model.pretrained_model.training


def test_max_grad_norm_clips_every_update(model, trainer_of):
    trainer = trainer_of(model, optimizer=torch.optim.SGD(model.parameters(), lr=1), max_grad_norm=0.01)
    for _ in range(3):
        before = weights(model)
        trainer.step(QUERIES, RESPONSES, [1.0, 0.0])
        assert (weights(model) - before).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("tool_tokens", [1, 55])
def test_a_calls_return_does_not_depend_on_the_length_of_the_result(model, trainer_of, tool_tokens):
    torch.nn.init.zeros_(model.v_head.summary.weight)
    torch.nn.init.zeros_(model.v_head.summary.bias)
    response, mask = torch.tensor([12, *[4] * tool_tokens, 3]), torch.tensor([1, *[0] * tool_tokens, 1])
    stats = trainer_of(model).step(QUERIES, [response] * 2, [1.0, 1.0], [mask] * 2)
    assert stats["ppo/returns/mean"] == pytest.approx((0.95 + 1) / 2)


def test_left_padding_changes_no_logprob(model, tokenizer, trainer_of):
    tokenizer.padding_side = "left"
    tokens = torch.cat([QUERIES[0], RESPONSES[0]])
    alone = model(tokens[None])[0][0, 1:-1].log_softmax(-1)[range(4), RESPONSES[0]]
    table = trainer_of(model).step(QUERIES, RESPONSES, [1.0, 0.0])["objective/logprobs"]
    assert table[0, 1:5].tolist() == pytest.approx(alone.tolist(), abs=1e-5)


def test_a_nan_reward_is_an_error_that_leaves_the_weights_alone(model, trainer_of):
    before = weights(model)
    with pytest.raises(TextEnvError, match=r"scores\[1\] must be a finite number"):
        trainer_of(model).step(QUERIES, RESPONSES, [torch.tensor(1.0), torch.tensor(torch.nan)])
    assert torch.equal(weights(model), before)


def test_float16_weights_are_refused(model, trainer_of):
    with pytest.raises(TextEnvError, match="float16"):
        trainer_of(model.half())


def test_one_trainable_token_and_an_all_zero_mask_give_a_sound_update(model, trainer_of):
    trainer, before = trainer_of(model, mini_batch_size=1, whiten_rewards=True), weights(model)
    stats = trainer.step(QUERIES, RESPONSES, [1.0, 0.0], [torch.tensor([0, 0, 1, 0]), torch.zeros(2)])
    assert 0 < (weights(model) - before).abs().max() < 1e-4
    assert all(torch.as_tensor(value).isfinite().all() for value in stats.values())
    with pytest.raises(TextEnvError, match="no token to train on"):
        trainer.step(QUERIES, RESPONSES, [1.0, 0.0], [torch.zeros(4), torch.zeros(2)])


def t5(**options):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    config = T5Config(decoder_start_token_id=0, **sizes)
    return AutoModelForSeq2SeqLMWithValueHead.from_pretrained(T5ForConditionalGeneration(config), **options)


def test_seq2seq_trains_on_each_turn_as_it_was_decoded(tokenizer, trainer_of):
    model = t5(v_head_init_strategy="normal")
    trainer = trainer_of(model, batch_size=16, mini_batch_size=16)
    options = SAMPLED | {"suppress_tokens": [0], "temperature": 3.0}
    environment = TextEnvironment(model, tokenizer, {"twice": echo}, zeros, "h", generation_kwargs=options)
    queries, responses, masks, _, histories = environment.run(["a", "bcd"] * 8)
    assert max(len(history.segments) for history in histories) > 3

    logprobs, values = [], []
    for history in histories:
        for segment, (start, _) in zip(history.segments, history.token_spans, strict=True):
            if segment.source == "model":
                turn = torch.tensor([segment.token_ids])
                _, loss, value = model(history.tokens[None, :start], labels=turn)
                logprobs.append(-loss.item() * turn.numel())
                values += value[0].tolist()
    before = weights(model)
    stats = trainer.step(queries, responses, list(range(16)), masks)
    assert stats["objective/logprobs"].sum() == pytest.approx(sum(logprobs), rel=1e-4)
    assert stats["ppo/val/mean"] == pytest.approx(sum(values) / len(values), abs=1e-4)
    assert not torch.equal(weights(model), before)


def test_the_smallest_uses_work(model, tokenizer, capsys):
    environment = TextEnvironment(model.pretrained_model, tokenizer, reward_fn=zeros)
    assert environment.run([]) == ([], [], [], [], [])
    assert environment.run(trl_oracle.QUERIES[:1])[4][0].completed
    TextHistory("alone", torch.tensor([1])).show_text()
    assert "alone" in capsys.readouterr().out


def test_a_marker_with_regex_characters_is_literal(gpt2_tokenizer):
    environment = scripted(gpt2_tokenizer, "[(<echo>a+b)]*", "[END]")
    environment.request_token, environment.call_token = "[(", ")]*"
    environment.response_token, environment.submit_token = "$", "[END]"
    assert texts(environment) == ["[(<echo>a+b)]*", "a+b$", "[END]"]
