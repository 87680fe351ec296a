import json
import math

import openai
import pytest

from tests.programs import ask, client, play, reciting
from tests.serving import random_player, served

COLOUR = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "blue"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["colour", "count"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}}


def tool(name, schema=COLOUR, **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def is_colour(text):
    value = json.loads(text)
    return (
        list(value) == ["colour", "count"] and value["colour"] in ("red", "blue") and 0 < value["count"] < 10
    )


@pytest.fixture(scope="module")
def llm():
    with served(random_player()) as llm:
        yield llm


@pytest.mark.parametrize(
    ("dialect", "family"),
    [("chat", "qwen2_5"), ("chat", "smollm2"), ("line", "plain"), ("request_call", "plain")],
)
def test_a_reply_follows_its_schema_or_calls_a_tool_in_every_dialect(dialect, family):
    with served(random_player(family), dialect) as llm:
        alone = ask(llm, "Choose.", response_format=FORMAT, seed=0).choices[0]
        options = {
            "tools": [tool("paint")],
            "parallel_tool_calls": False,
            "n": 12,
            "seed": 0,
            "temperature": 9,
        }
        messages = [
            choice.message for choice in ask(llm, "Choose.", response_format=FORMAT, **options).choices
        ]
    assert is_colour(alone.message.content)
    assert alone.finish_reason == "stop"
    assert all(is_colour(m.tool_calls[0].function.arguments if m.tool_calls else m.content) for m in messages)
    assert {bool(message.tool_calls) for message in messages} == {False, True}


def test_json_object_and_the_text_format_of_responses_are_enforced(llm):
    assert (
        ask(llm, "Go.", response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content[0]
        == "{"
    )
    text = {"format": {"type": "json_schema", "name": "colour", "schema": COLOUR}}
    assert is_colour(client(llm).responses.create(model="any", input="Choose.", text=text).output_text)


@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"paint", "paint_all"}), ({"function": {"name": "paint"}}, {"paint"})]
)
def test_tool_choice_is_enforced_to_the_end_of_the_call(llm, choice, names):
    tools = [tool("paint"), tool("paint_all", COLOUR | {"not": {"required": ["other"]}})]
    replies = ask(
        llm, "Go.", tools=tools, tool_choice=choice, parallel_tool_calls=False, n=12, seed=1, temperature=9
    )
    functions = [reply.message.tool_calls[0].function for reply in replies.choices]
    assert {function.name for function in functions} == names
    assert all(is_colour(function.arguments) for function in functions)


def test_without_constraints_a_chosen_name_is_forced_with_its_end_and_a_schema_is_refused():
    player = reciting(', "arguments": {}}\n</tool_call>')
    player.constraints._engine_applies_them = False
    with served(player) as llm:
        reply = ask(
            llm, "Go.", tools=[tool("paint", strict=True)], tool_choice={"function": {"name": "paint"}}
        )
        assert reply.choices[0].message.tool_calls[0].function.name == "paint"
        with pytest.raises(openai.BadRequestError, match="vLLM cannot"):
            ask(llm, "Go.", response_format=FORMAT)


@pytest.mark.parametrize("strict", [False, True])
def test_only_a_strict_tool_constrains_a_call_that_the_model_begins(strict):
    player = reciting("Hello.")
    with served(player) as llm:
        assert ask(llm, "Go.", tools=[tool("paint", strict=strict)]).choices[0].message.content == "Hello."
    assert (player.engine.batches[0][0].constraint is not None) == strict


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "(?<=a)b"},
        {"$ref": "https://example.invalid/schema.json"},
        {"type": "array", "uniqueItems": True},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(llm, schema):
    with pytest.raises(openai.BadRequestError, match="response_format has a schema that cannot be enforced"):
        ask(llm, "Go.", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    with pytest.raises(openai.BadRequestError, match=r"strict tool paint|too complex"):
        ask(llm, "Go.", tools=[tool("paint", {"properties": {"x": schema}}, strict=True)])


def test_in_training_the_fixed_tokens_are_forced_and_the_others_keep_their_allowed_sets():
    def program(row, llm):
        reply = ask(llm, "Choose.", response_format=FORMAT, reasoning_effort="none", verbosity="low")
        return float(is_colour(reply.choices[0].message.content))

    (episode,) = play(program, random_player())
    assert episode.score == 1
    assert "forced" in [segment.source for segment in episode.histories[0].segments]
    assert all(all(segment.allowed) for segment in episode.model_segments)


def test_several_choices_differ_repeat_with_a_seed_and_stream_alike(llm):
    options = {"n": 3, "seed": 5, "max_tokens": 6}
    reply, streamed = ask(llm, "Go.", **options), [""] * 3
    for chunk in ask(llm, "Go.", stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in reply.choices] == streamed
    assert (len(set(streamed)), reply.usage.completion_tokens) == (3, 18)


def test_logprobs_describe_each_token_and_its_likeliest_alternatives(llm):
    choice = ask(llm, "Go.", response_format=FORMAT, temperature=0, logprobs=True, top_logprobs=20).choices[0]
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == choice.message.content
    for token in tokens:
        assert (token.top_logprobs[0].token, token.top_logprobs[0].logprob) == (token.token, token.logprob)
        assert sum(math.exp(other.logprob) for other in token.top_logprobs) == pytest.approx(1, abs=1e-4)
    assert any(token.logprob < 0 for token in tokens)
