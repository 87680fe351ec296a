import re
import sys
from enum import Enum
from typing import Literal

import pytest
from hypothesis import given, strategies as st
from pydantic import BaseModel

from text_env import Call
from text_env.dialects.request_call import RequestCall
from text_env.dialects.tools.arguments import named
from text_env.tasks.tools.tool import BadArguments, wrap

DIALECT = RequestCall()
TEXTS = st.lists(
    st.sampled_from([*DIALECT.markers, "<", ">", "\n", "<T>", "<req"]) | st.text(max_size=3)
).map("".join)


@pytest.mark.parametrize(
    ("turn", "parsed"),
    [
        ("<request><T>1+1<call>", ("T", "1+1")),
        ("Let me see.\n<request> <T>1<call>", ("T", "1")),
        ("<request><T><call>", ("T", "")),
        ("<request><T>a > b >> c<d><call>", ("T", "a > b >> c<d>")),
        ("<request><T>\nx = 1\n\nprint(x)\n<call>", ("T", "\nx = 1\n\nprint(x)\n")),
        ("<request><T>1<call>>\n", ("T", "1")),
        ("<request><A>1<call><request><B>2<call>", ("A", "1")),
        ("<call><request><T>1<call>", ("T", "1")),
        ("<request>T 1<call>", None),
        ("<request><T 1<call>", None),
        ("<call><request><T>1", None),
        ("<T>1<call>", None),
        ("", None),
    ],
)
def test_parse(turn, parsed):
    assert DIALECT.parse(turn) == parsed


def test_markers_are_literal():
    assert RequestCall(request="(.*", call="[$").parse("x(.*<T>a+b[$") == ("T", "a+b")


@given(TEXTS)
def test_any_text_parses_as_the_grammar_says(text):
    body = re.search("<request>(.*?)<call>", text, re.DOTALL)
    match = body and re.search("<(.*?)>(.*)", body[1], re.DOTALL)
    assert DIALECT.parse(text) == ((match[1].strip(), match[2]) if match else None)


@given(st.from_regex(r"\w+", fullmatch=True), TEXTS.filter(lambda query: "<call>" not in query))
def test_a_written_call_parses_back_and_no_cut_of_it_does(name, query):
    turn = DIALECT.write_call(Call(name, query), None)
    if name != "call":
        assert DIALECT.parse(turn) == (name, query)
        assert all(DIALECT.parse(turn[:cut]) is None for cut in range(len(turn)))


@pytest.mark.parametrize("unit", ["<request>", "<", "<request><", "<cal", ">"])
def test_parsing_is_a_fixed_number_of_linear_scans(unit):
    """Counted, not timed: only `str.partition` is called, and as often for a long turn as for a short."""

    def operations(text):
        seen = []
        sys.setprofile(
            lambda frame, event, callee: seen.append(callee.__name__) if event == "c_call" else None
        )
        DIALECT.parse(text)
        sys.setprofile(None)
        return seen[:-1]

    assert operations(unit * 200_000) == operations(unit) == ["partition"] * 4


class Gear(Enum):
    LOW = "1"
    HIGH = "2"


class Place(BaseModel):
    x: float


def text_tool(query): ...
def number_tool(litres: int): ...
def list_tool(items: list[int]): ...
def optional_tool(query: str, limit: int = 3): ...
def pair_tool(city: str, unit: Literal["km", "mi"]): ...
def bare_tool(): ...
def default_tool(count: int = 5): ...
def rich_tool(gear: Gear, place: Place, limit: int | None = None): ...
def enum_tool(gear: Gear): ...


@pytest.mark.parametrize(
    ("function", "query", "arguments"),
    [
        (text_tool, ' {"query": 1}\n', {"query": ' {"query": 1}\n'}),
        (number_tool, " 3 ", {"litres": 3}),
        (number_tool, '{"litres": 3}', {"litres": 3}),
        (list_tool, "[1, 2]", {"items": [1, 2]}),
        (optional_tool, "007", {"query": "007"}),
        (optional_tool, "12", {"query": "12"}),
        (optional_tool, '{"query": "a", "limit": 1}', {"query": "a", "limit": 1}),
        (pair_tool, '{"city": "Oslo", "unit": "km"}', {"city": "Oslo", "unit": "km"}),
        (bare_tool, "anything", {}),
        (default_tool, " ", {}),
        (enum_tool, "1", {"gear": "1"}),
    ],
)
def test_a_query_becomes_arguments_which_are_written_back(function, query, arguments):
    tool = wrap(function, "T")
    assert named(tool, query) == arguments
    _, written = DIALECT.parse(DIALECT.write_call(Call("T", arguments), tool))
    assert named(tool, written) == arguments


@pytest.mark.parametrize(
    "query", ["[" * 100_000, "9" * 100_000, '"\\ud800"'], ids=["deep", "long", "surrogate"]
)
def test_hostile_json_is_bad_arguments(query):
    for function in (number_tool, list_tool, pair_tool):
        tool = wrap(function, "T")
        with pytest.raises(BadArguments):
            tool.bind(named(tool, query))


def test_the_examples_in_default_instructions_are_valid_calls():
    tools = {
        f.__name__: wrap(f, f.__name__)
        for f in (text_tool, number_tool, list_tool, pair_tool, bare_tool, rich_tool, enum_tool)
    }
    calls = [parsed for line in DIALECT.outline(tools, None).splitlines() if (parsed := DIALECT.parse(line))]
    assert [name for name, _ in calls] == [*tools, "text_tool"]
    for name, query in calls:
        assert tools[name].bind(named(tools[name], query))() is None
