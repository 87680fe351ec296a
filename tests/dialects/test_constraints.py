"""Whatever tokens are drawn under a constraint, the dialect reads a valid call."""

import datetime
import random
from functools import cache
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from tests import chat
from tests.dialects.templates.test_native import ID_FORMATS, ONE_OF_EACH, dialect_of, tokenizer_of
from text_env import Call, TextEnvError
from text_env.dialects.codec import Codec
from text_env.dialects.constraints.turns import Constraints
from text_env.dialects.dialect import ParsedTurn
from text_env.dialects.request_call import RequestCall
from text_env.dialects.stopping import TurnStopCondition
from text_env.dialects.thinking import Thinking
from text_env.dialects.tools.arguments import named
from text_env.engines.engine import Generation, GenerationRequest
from text_env.tasks.tools.tool import declared_tools, wrap

FORMATS = [*ONE_OF_EACH, "gptoss", *ID_FORMATS, "line", "request_call"]
Digit = Annotated[int, Field(ge=0, le=9)]
Word = Annotated[str, Field(min_length=1, max_length=4, pattern="^[a-z]+$")]


class Place(BaseModel, extra="forbid"):
    row: Digit


def order(size: Literal["small", "large"], count: Digit, note: Word = "a", urgent: bool = False): ...
def move(to: list[Place] = Field(max_length=2)): ...  # noqa: B008
def say(text: Annotated[str, Field(max_length=6)]): ...
def book(day: datetime.date | None = None): ...
def wait(): ...


TOOLS = {function.__name__: wrap(function, function.__name__) for function in (order, move, say, book, wait)}
VALID = [
    Call("order", {"size": "large", "count": 7, "urgent": True}),
    Call("say", {"text": "a b"}),
    Call("wait", {}),
]


@cache
def parts_of(name):
    tokenizer = tokenizer_of("smollm2" if name in ("line", "request_call") else name)
    dialect = dialect_of(name)
    return dialect, Codec(tokenizer, dialect.markers), frozenset([tokenizer.eos_token_id])


@cache
def constraints_of(name, mode):
    return Constraints(mode, parts_of(name)[1].tokenizer, parts_of(name)[2])


def started(name, mode, legal=None, limit=400, tools=TOOLS, parts=None):
    dialect, codec, eos = parts or parts_of(name)
    constraints = Constraints(mode, codec.tokenizer, eos) if parts else constraints_of(name, mode)
    stop = TurnStopCondition(dialect, codec)
    constraint = constraints.for_turn(stop, tools, legal, limit, limit)
    return Generation(
        GenerationRequest([0], limit, eos_ids=eos | dialect.end_ids, stop=stop, constraint=constraint)
    )


def listed(allowed, size):
    if isinstance(allowed, bytes):
        return np.flatnonzero(np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little")).tolist()
    return list(range(size) if allowed is None else allowed)


def drawn(generation, codec, seed, beginning=""):
    """Write `beginning`, and then draw each token from the allowed ones."""
    draw, given = random.Random(seed), codec.segment("model", beginning).token_ids
    has_ended = generation.append_forced()
    while not has_ended:
        token = given.pop(0) if given else draw.choice(listed(generation.next_allowed, len(codec.tokenizer)))
        has_ended = generation.append(token, 0.0)
    return codec.decode(generation.token_ids)


def calls_in(dialect, text, tools=TOOLS):
    calls = dialect.read(text, tools).calls
    assert calls, text
    assert not any(call.error for call in calls), text
    return [Call(call.name, named(tools[call.name], call.arguments)) for call in calls]


def assert_valid(calls):
    for call in calls:
        if call.name != "book":  # A grammar allows the 31st of February.
            TOOLS[call.name].bind(call.arguments)


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_is_exactly_one_of_the_legal_calls(name):
    dialect, codec, _ = parts_of(name)
    turns = [calls_in(dialect, drawn(started(name, "legal", VALID, 260), codec, seed)) for seed in range(16)]
    assert all(calls in [[call] for call in VALID] for calls in turns)
    assert all([call] in turns for call in VALID)


@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_follows_its_schema(name):
    dialect, codec, _ = parts_of(name)
    turns = [
        calls_in(dialect, drawn(started(name, "required", limit=700), codec, seed)) for seed in range(24)
    ]
    assert {len(calls) for calls in turns} == {1}
    assert len({calls[0].name for calls in turns}) > 3
    assert_valid(calls[0] for calls in turns)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_has_begun_follows_its_schema(name):
    dialect, codec, _ = parts_of(name)
    before, opening, _ = dialect.write(ParsedTurn(VALID[2:]), TOOLS).partition(dialect.call_opening)
    assert opening
    for seed in range(8):
        assert_valid(
            calls_in(dialect, drawn(started(name, "calls", limit=4000), codec, seed, before + opening))
        )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("mode", ["calls", "required"])
def test_a_valid_call_is_allowed_as_the_dialect_writes_it(name, mode):
    dialect, codec, _ = parts_of(name)
    for call in Call("order", {"size": "large", "count": 7, "note": "ab"}), *VALID[1:]:
        generation, has_ended = started(name, mode), False
        for token in codec.segment("model", dialect.write(ParsedTurn([call]), TOOLS)).token_ids:
            assert token in listed(generation.next_allowed, len(codec.tokenizer)), codec.decode(
                generation.token_ids
            )
            has_ended = generation.append(token, 0.0)
        assert has_ended


def test_text_without_a_call_stays_free():
    generation, (_, codec, _) = started("request_call", "calls"), parts_of("request_call")
    assert drawn(generation, codec, 0, "Some <text>.<submit>") == "Some <text>.<submit>"
    assert not generation.forced


def test_no_token_completes_the_opening_of_a_call_and_then_breaks_it(gpt2_tokenizer):
    codec = Codec(gpt2_tokenizer)
    generation = started("", "calls", parts=(RequestCall(), codec, frozenset()))
    for token in gpt2_tokenizer.encode("<request"):
        generation.append(token, 0.0)
    allowed = {codec.piece([token]) for token in listed(generation.next_allowed, len(gpt2_tokenizer))}
    assert {">", "><", "ed"} <= allowed
    assert not {">.", "></"} & allowed


def test_a_choice_from_a_short_list_has_one_action():
    dialect, codec = RequestCall(), Codec(chat.tokenizer("smollm2"))
    legal = [Call("say", {"text": text}) for text in ("left", "right", "up")]
    generation = started("", "legal", legal, parts=(dialect, codec, frozenset()))
    assert drawn(generation, codec, 0).startswith("<request><say>")
    assert [len(tokens) for tokens in generation.allowed.values()] == [3]
    assert len(generation.forced) == len(generation.token_ids) - 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_a_model_may_think_first_and_is_stopped_in_time_for_its_call(name):
    dialect, codec, _ = parts_of(name)
    turns = [drawn(started(name, "legal", VALID, 260), codec, seed) for seed in range(8)]
    assert any(len(dialect.read(turn, TOOLS).thought) > 20 for turn in turns)
    assert all(calls_in(dialect, turn)[0] in VALID for turn in turns)


def test_a_thinking_budget_lets_a_model_without_a_template_think():
    dialect, codec = RequestCall(thinking=Thinking(budget=5)), parts_of("request_call")[1]
    turns = {
        drawn(started("", "legal", VALID, parts=(dialect, codec, frozenset())), codec, seed)
        for seed in range(12)
    }
    assert {turn.startswith("<think>") for turn in turns} == {False, True}
    assert all(calls_in(dialect, turn)[0] in VALID for turn in turns)


def test_off_ignores_the_list_and_legal_ignores_the_schemas():
    assert started("line", "off", VALID).request.constraint is None
    assert started("line", "legal").request.constraint is None


def test_a_schema_that_cannot_be_compiled_names_its_tool():
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "array", "uniqueItems": True}}}
    tools = TOOLS | declared_tools([{"name": "odd", "parameters": schema}])
    with pytest.raises(TextEnvError, match=r"The schema of odd cannot be compiled.*uniqueItems"):
        started("line", "required", tools=tools)


@pytest.mark.parametrize(
    ("text", "limit", "words"), [("a<call>", 99, "contain a marker"), ("abc", 5, "max_new_tokens is 5")]
)
def test_a_legal_call_that_cannot_be_written_is_a_fault(text, limit, words):
    with pytest.raises(TextEnvError, match=words):
        started("request_call", "legal", [Call("say", {"text": text})], limit)
