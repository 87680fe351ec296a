"""Properties that hold for the call parser of every format."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import assume, given, settings, strategies as st

from tests.dialects.templates.formats import FORMATS, dialect_of, read_back, served_reply
from text_env import BadArguments, Call
from text_env.dialects.served import Served, by_api_name
from text_env.dialects.thinking import Thinking
from text_env.dialects.tools.arguments import named
from text_env.tasks.tools.tool import wrap


@dataclass
class Item:
    name: str


def echo(text: str): ...
def count(number: int | None): ...
def tally(counts: dict[str, int]): ...
def order(
    note: str, items: list[Item], size: Literal[1, 2, "big"], rush: bool, share: float, **extra: int
): ...


TOOLS = {
    name: wrap(f, name)
    for name, f in {"echo": echo, "count": count, "tally": tally, "shop.order": order}.items()
}
JSON_PIECES = [
    "{",
    "}",
    "[",
    "]",
    '"',
    "\\",
    ":",
    ",",
    " ",
    "\n",
    "null",
    "None",
    "true",
    "007",
    "1e999",
    "NaN",
]
CALL_PIECES = [
    *["<request>", "<echo>", "<tally>", "<call>", "<submit>", "<think>", "</think>", "TOOL_CALL:", "ANSWER:"],
    *["<tool_call>", "</tool_call>", "<function=count>", "</function>", "<parameter=number>", "</parameter>"],
    *["<|im_end|>", "<|eot_id|>", "<|python_tag|>", '"\\ud800"', "[" * 2000, "9" * 5000],
]


def texts(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=6).map("".join)


VALUES = texts(*JSON_PIECES, "TOOL_CALL:", "ANSWER:", "<", ">", "\r", "\u2028")
ARGUMENTS = {
    "echo": {"text": VALUES},
    "count": {"number": st.none() | st.integers()},
    "tally": {"counts": st.dictionaries(st.just("counts") | VALUES, st.integers(), max_size=2)},
    "shop.order": {
        "note": VALUES,
        "items": st.lists(st.fixed_dictionaries({"name": VALUES}), max_size=2),
        "size": st.sampled_from([1, 2, "big"]),
        "rush": st.booleans(),
        "share": st.floats(allow_nan=False, allow_infinity=False),
        "other": st.integers(),
    },
}
CALLS = st.one_of(
    st.builds(Call, st.just(name), st.fixed_dictionaries(fields)) for name, fields in ARGUMENTS.items()
)
# Text seldom parses by chance, so each is also tried where a call has its arguments.
FRAMES = [
    "%s",
    "<request><shop.order>%s<call>",
    "<request><count>%s<call>",
    'TOOL_CALL: {"tool_name": "tally", "arguments": %s}\n',
    '<tool_call>{"name": "count", "arguments": {"number": %s}}</tool_call>',
    "<tool_call><function=count><parameter=number>%s</parameter></function></tool_call>",
    '{"name": "echo", "parameters": "%s"}',
]


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=30)
@given(calls=st.lists(CALLS, min_size=1, max_size=2))
def test_written_calls_are_read_back(form, calls):
    dialect = dialect_of(form)
    assume(not any(marker in str(calls) for marker in dialect.reserved))
    calls = calls if dialect.several_calls else calls[:1]
    read = [Call(c.name, named(TOOLS[c.name], c.arguments)) for c in read_back(form, calls, TOOLS)]
    assert repr(read) == repr(calls)  # `==` would take 1 for True.


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=50)
@given(text=texts(*JSON_PIECES, *CALL_PIECES))
def test_any_text_gives_calls_that_run_or_are_explained_to_the_model(form, text):
    if form == "served":
        replies = [served_reply(text, (name, text)) for name in (text, *TOOLS)]
        replies += [served_reply(frame % text) for frame in FRAMES]
        turns = [
            Served(native, Thinking()).parse_reply(r, TOOLS)[1] for r in replies for native in (True, False)
        ]
    else:
        turns = [dialect_of(form).read(frame % text, TOOLS) for frame in FRAMES]
    for call in (call for turn in turns for call in turn.calls):
        assert (call.error, bool(call.result)) in ((None, False), ("malformed", True))
        if tool := TOOLS.get(call.name):
            with suppress(BadArguments):
                assert tool.bind(named(tool, call.arguments))() is None


def test_an_xml_parameter_that_is_set_twice_is_not_dropped():
    turn = f"<tool_call><function=count>{'<parameter=number>1</parameter>' * 2}</function></tool_call>"
    assert [call.error for call in dialect_of("xml").read(turn, TOOLS).calls] == ["malformed"]


@settings(max_examples=50)
@given(st.lists(texts("a", ".", "_", "_2", "b" * 63).filter(bool), unique=True, max_size=6))
def test_every_tool_gets_an_api_name_of_its_own_and_a_valid_name_is_kept(names):
    own_names, valid = by_api_name(names), re.compile(r"[a-zA-Z0-9_-]{1,64}").fullmatch
    assert list(own_names.values()) == names
    assert all(
        valid(api_name) and (api_name == name or not valid(name)) for api_name, name in own_names.items()
    )


def test_a_served_model_sees_no_dots_in_names():
    names = [schema["function"]["name"] for schema in dialect_of("served").schemas(TOOLS)]
    assert names == ["echo", "count", "tally", "shop_order"]
