import copy

import pytest
from hypothesis import given, strategies as st
from transformers import AutoTokenizer

from tests.dialects.templates.families import tokenizer_with
from text_env import TextEnvError
from text_env.dialects.codec import Codec

CONTROLS = ["<|endoftext|>", "<submit>", "<response>"]


@pytest.fixture(scope="module")
def codec(gpt2_tokenizer):
    tokenizer = copy.deepcopy(gpt2_tokenizer)
    tokenizer.add_tokens(["<submit>", "<response>", "covid19"])
    return Codec(tokenizer, markers=["<submit>", "<response>"])


@given(st.lists(st.sampled_from([*CONTROLS, "<", "<|endoftext", "|>", "submit>"]) | st.text(max_size=3)))
def test_data_never_becomes_a_control_token_and_loses_no_text(codec, pieces):
    data = "".join(pieces)
    segment = codec.segment("tool", data=data, after="<response>")
    eos, submit, response = codec.tokenizer.convert_tokens_to_ids(CONTROLS)
    assert segment.token_ids[-1] == response
    assert {eos, submit, response}.isdisjoint(segment.token_ids[:-1])
    assert codec.decode(segment.token_ids) == segment.text == data + "<response>"


def test_a_control_string_cannot_be_completed_across_the_edge_of_data(codec):
    segment = codec.segment("prompt", "<|endoftext|>a<|endof", data="text|>")
    assert segment.token_ids.count(codec.tokenizer.eos_token_id) == 1


def test_ordinary_data_is_tokenised_as_the_tokenizer_would(codec):
    segment = codec.segment("tool", data="covid19 ends.", after="<call>")
    assert segment.token_ids == codec.tokenizer.encode("covid19 ends.<call>")


def test_only_a_prompt_gets_bos():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", add_bos_token=True)
    bos, hello = tokenizer.encode("Hello")
    assert Codec(tokenizer).segment("prompt", data="Hello").token_ids == [bos, hello]
    assert Codec(tokenizer).segment("tool", data="Hello").token_ids == [hello]


def test_a_character_split_across_tokens_is_stored_whole(codec):
    segment = codec.segment("tool", data="a 🦉 b")
    assert "" in segment.token_texts
    assert "".join(segment.token_texts) == "a 🦉 b"


def test_a_lone_surrogate_does_not_reach_the_tokenizer(codec):
    assert codec.segment("tool", data="a\udc80").text == "a?"


def test_a_huge_prompt_is_refused_from_its_beginning(gpt2_tokenizer, monkeypatch):
    codec, lengths = Codec(gpt2_tokenizer, limit=100), []
    encode = codec._encode
    monkeypatch.setattr(
        codec, "_encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    for build in codec.segment, codec.quoted:
        with pytest.raises(
            TextEnvError, match="1,000,000 characters leaves no room in a context of 100 tokens"
        ):
            build("prompt", "word " * 200_000)
    assert sum(lengths) < 10_000
    assert len(codec.segment("prompt", "=" * 64 * 90).token_ids) == 90


@pytest.mark.parametrize("prompt", ["Hi", "<bos>Hi", "<bos>Hi<eos>"])
def test_a_prompt_gets_only_the_special_tokens_that_it_lacks(prompt):
    tokenizer = copy.deepcopy(tokenizer_with(""))
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    codec = Codec(tokenizer)
    assert codec.decode(codec.segment("prompt", prompt).token_ids) == "<bos>Hi<eos>"
