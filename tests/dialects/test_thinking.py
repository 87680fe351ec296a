"""The thinking budget, on the real sampler and update. The draws are scripted; the logits are a model's."""

import pytest
import torch
from hypothesis import given, strategies as st

from tests import chat, tiny
from text_env import Task, TextEnvError
from text_env.config.settings import TrainSettings
from text_env.dialects.codec import Codec
from text_env.dialects.request_call import RequestCall
from text_env.dialects.stopping import TurnStopCondition
from text_env.dialects.thinking import Thinking
from text_env.engines import sampling
from text_env.models.forward.passes import log_probabilities
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer

ROWS = [{"question": f"Question {number}.", "answer": 8} for number in range(20)]
CALL = '<tool_call>\n{"name": "double", "arguments": {"number": 4}}\n</tool_call><|im_end|>'
FORCED = "\n</think>\n\n"


def double(number: int):
    return 2 * number


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            architecture = "qwen3_5_text" if name.startswith("qwen3_5") else "qwen3"
            folder = tmp_path_factory.mktemp(name)
            made[name] = tiny.save(folder, architecture, chat.tokenizer(name), max_position_embeddings=2048)
        return made[name]

    return model


@pytest.fixture
def step(models, monkeypatch):
    """Trains one step on an episode in which the model's own choices spell `text`."""

    def run(name, text, tools=(), **settings):
        given = {"dialect": "chat", "batch_size": 1, "model_name_or_path": models(name), "eval_episodes": 0}
        trainer, _ = build_trainer(
            *resolve(TrainSettings, {"task": Task(tools=tools, data=ROWS)}, given, settings)
        )
        script = chat.tokenizer(name).encode(text)

        def scripted_tokens(logits, uniforms, params):
            tokens = torch.tensor([script.pop(0)])
            return tokens, log_probabilities(logits, 1)[0, tokens]

        monkeypatch.setattr(sampling, "sample_tokens", scripted_tokens)
        (episode,), metrics = trainer.step()
        assert not script
        assert metrics["replay_gap"] < 1e-3
        for segment in episode.histories[0].segments:
            assert (segment.advantages is not None) == (segment.source == "model")
        return episode

    return run


def turns(episode):
    return [(s.source, s.text) for s in episode.histories[0].segments if s.source in ("model", "forced")]


def test_without_tools_the_block_is_closed_at_the_budget_and_the_model_goes_on(step):
    episode = step("qwen3", "<think> one two threeResult=8<|im_end|>", thinking_token_budget=3)
    assert turns(episode) == [
        ("model", "<think> one two three"),
        ("forced", FORCED),
        ("model", "Result=8<|im_end|>"),
    ]
    assert (episode.score, len(episode.turns), episode.turns[0].thought) == (1, 1, "one two three")


def test_with_tools_each_turn_has_a_budget_of_its_own(step):
    text = f"<think> one two{CALL}<think> one twoResult=8<|im_end|>"
    episode = step("qwen3", text, [double], thinking_token_budget=2)
    assert [source for source, _ in turns(episode)] == 2 * ["model", "forced", "model"]
    assert (episode.calls[0].result, episode.score) == ("8", 1)


def test_counting_starts_where_the_template_opened_the_block(step):
    episode = step("qwen3_5_think", " one twoResult=8<|im_end|>", thinking_token_budget=2)
    assert turns(episode)[:2] == [("model", " one two"), ("forced", FORCED)]
    assert episode.score == 1


@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>"), ("qwen3_5_think", "")])
def test_a_budget_of_0_closes_the_block_at_once(step, name, opening):
    episode = step(name, f"{opening}Result=8<|im_end|>", thinking_token_budget=0)
    assert turns(episode) == [
        *[("model", opening)] * bool(opening),
        ("forced", FORCED),
        ("model", "Result=8<|im_end|>"),
    ]


def test_an_end_that_the_model_chose_is_trained(step):
    text = "<think> one two</think>Result=8<|im_end|>"
    assert turns(step("qwen3", text, thinking_token_budget=3)) == [("model", text)]


def test_reopening_gains_nothing(step):
    text = "<think> one two</think><think> three<think>Result=8<|im_end|>"
    episode = step("qwen3", text, thinking_token_budget=3)
    assert [text for _, text in turns(episode)][:4] == [
        "<think> one two</think><think> three",
        FORCED,
        "<think>",
        FORCED,
    ]


def test_markers_of_several_tokens_and_an_end_string_of_ones_own(step):
    text = "[muse] <request><double>1<call>Result=8<submit>"
    count = len(chat.tokenizer("plain").encode(" <request><double>1<call>"))
    markers = {
        "thinking_start": "[muse]",
        "thinking_end": "[/muse]",
        "thinking_forced_end": " Enough.[/muse]",
    }
    episode = step("plain", text, [double], dialect="request_call", thinking_token_budget=count, **markers)
    assert turns(episode)[1] == ("forced", " Enough.[/muse]")
    assert (episode.calls, episode.score) == ([], 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thinking_token_budget": 64, "max_new_tokens": 64}, "no room for an answer"),
        ({"thinking_token_budget": 61, "max_new_tokens": 64}, "with its markers"),
        ({"thinking_token_budget": "2.5"}, "valid integer"),
        ({"thinking_token_budget": 2.5}, "valid integer"),
        ({"thinking_token_budget": True}, "true or false"),
        ({"thinking_token_budget": -1}, "greater than or equal to 0"),
        ({"thinking_forced_end": "Enough."}, "must contain </think>"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(step, settings, message):
    with pytest.raises(TextEnvError, match=message):
        step("qwen3", "", **settings)


@given(st.lists(st.sampled_from(["<think>", "</think>", "<call>", "<", ">", " a", "\n", "🦜"])).map("".join))
def test_the_stop_condition_sees_the_blocks_that_the_parser_does_where_tokens_straddle_markers(text):
    tokenizer, dialect = chat.tokenizer("smollm2"), RequestCall(thinking=Thinking())
    ids, stop = tokenizer.encode(text), TurnStopCondition(dialect, Codec(tokenizer))
    for length, token in enumerate(ids, 1):
        over, written = stop.should_stop(token), tokenizer.decode(ids[:length])
        assert stop.is_thinking == (not dialect.split(f"{written}!")[1].endswith("!"))
        if not stop.is_thinking and "<call>" in dialect.split(written)[1]:
            assert over
            break
        assert not over
