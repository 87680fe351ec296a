"""Whatever a tool's schema advertises is shown to the model and accepted from it, in every call format."""

import json
from dataclasses import dataclass, replace
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Unpack
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from pydantic import AliasPath, BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from tests.dialects.templates.formats import FORMATS, read_back, tools_text
from tests.scripts import call, play, with_tools
from text_env import BadArguments, Call, TextEnvError
from text_env.dialects.request_call import RequestCall
from text_env.dialects.tools.arguments import example, json_call, manual, named
from text_env.tasks.tools.tool import wrap, wrap_for_queries


@dataclass
class Parcel:
    postcode: str
    grams: Annotated[int, Field(gt=0)]


class Options(TypedDict):
    colour: str
    copies: NotRequired[int]


class Aliased(BaseModel):
    sender: str = Field(alias="from", description="Who wrote it.")


class Pathed(BaseModel):
    first: str = Field(validation_alias=AliasPath("names", 0))


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    span: tuple[int, int]


class Node(BaseModel):
    label: str
    children: list["Node"] = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: int


class Floor(IntEnum):
    GROUND = 10
    TOP = 17


class Gear(Enum):
    LOW = 11
    HIGH = 12


TREE = {"label": "a", "children": [{"label": "b"}]}
PARCEL = {"postcode": "007", "grams": 2}
STRICT = Strict(day=date(2024, 2, 3), span=(1, 2))
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
# A hint, a value as the model writes it, that value as the tool receives it, and words in the prompt.
CASES = [
    (Parcel, PARCEL, Parcel("007", 2), "postcode grams exclusiveMinimum"),
    (list[Parcel] | None, [PARCEL], [Parcel("007", 2)], "postcode grams"),
    (Options, {"colour": "red"}, {"colour": "red"}, "colour copies"),
    (Aliased, {"from": "Al"}, Aliased(**{"from": "Al"}), "from wrote"),
    (Pathed, {"first": "Al"}, Pathed(names=["Al"]), "first"),
    (Strict, {"day": "2024-02-03", "span": [1, 2]}, STRICT, "day date span"),
    (Node, TREE, Node(**TREE), "label children"),
    (Pet, {"kind": "dog", "tricks": 1}, Dog(kind="dog", tricks=1), "cat dog tricks"),
    (tuple[bool, str], [True, "1"], (True, "1"), "boolean string"),
    (set[int], [1, 2], {1, 2}, "integer uniqueItems"),
    (dict[str, float], {"value": 1.5}, {"value": 1.5}, "number"),
    (dict[int, Parcel], {"3": PARCEL}, {3: Parcel("007", 2)}, "postcode"),
    (dict[Floor, str], {"17": "a"}, {Floor.TOP: "a"}, "10 17"),
    (dict[Gear, int], {"11": 1}, {Gear.LOW: 1}, "11 12"),
    (list[dict[Literal[1, 2], int]], [{"2": 1}], [{2: 1}], ""),
    (Floor, 17, Floor.TOP, "10 17"),
    (Gear | None, 12, Gear.HIGH, "11 12"),
    (Literal[21, 22], 22, 22, "21 22"),
    (Literal["21", "22"], "22", "22", "21 22"),
    (Literal["only"], "only", "only", "only"),
    (Literal[21, "auto"], 21, 21, "21 auto"),
    (Literal[True, "auto"], True, True, "auto"),
    (Literal["auto", "off"] | int, 5, 5, "auto off integer"),
    (list[str] | str, ["a", "b"], ["a", "b"], "array"),
    (list[str] | str, "12", "12", "array"),
    (int | None, None, None, ""),
    (date | int, 86400, 86400, "date integer"),
    (date, "2024-02-03", date(2024, 2, 3), "date"),
    (datetime, "2024-02-03T04:05:00", datetime(2024, 2, 3, 4, 5), "date-time"),
    (UUID, "1" * 32, UUID("1" * 32), "uuid"),
    (Decimal, "0.1000000000000000000001", Decimal("0.1000000000000000000001"), ""),
    (Annotated[float, Field(gt=0, lt=0.25)], 0.125, 0.125, "0.25"),
    (Annotated[int, Field(ge=31, le=49, multiple_of=7)], 35, 35, "31 49 7"),
    (Annotated[list[int], Field(min_length=2)], [1, 2], [1, 2], "minItems"),
    (Annotated[str, Field(pattern="^[0-9]+$", examples=["42"])], "007", "007", "^[0-9]+$"),
]


def tool_taking(hint):
    def use(value):
        return value

    use.__annotations__ = {"value": hint}
    return wrap(use, "use")


def with_schema(schema):
    def use(**arguments):
        return arguments

    use.input_schema = schema
    return wrap(use, "use")


def result(tool, arguments, form):
    """Write and read a call with only the tool's schema, and then run it."""
    shown = replace(tool, function=None, signature=None, validator=None)
    (parsed,) = read_back(form, [Call(tool.name, arguments)], {tool.name: shown})
    return tool.bind(named(tool, parsed.arguments))()


@pytest.mark.parametrize(("hint", "written", "received", "words"), CASES)
def test_a_value_of_any_type_is_described_and_arrives_in_every_format(hint, written, received, words):
    tool = tool_taking(hint)
    for form in FORMATS:
        assert repr(result(tool, {"value": written}, form)) == repr(received), form
    for text in tools_text(tool):
        assert [word for word in words.split() if word not in text] == [], text


@pytest.mark.parametrize("hint", [hint for hint, *_ in CASES])
def test_a_made_up_call_is_valid(hint):
    tool = tool_taking(hint)
    for number in 1, 2:
        Draft202012Validator(tool.schema).validate(arguments := example(tool, number).arguments)
        assert result(tool, arguments, "request_call") is not None


def test_the_manual_adds_lines_only_for_what_a_signature_leaves_out():
    def send(parcels: Annotated[list[Parcel], Field(min_length=1)], day: date | None = None):
        """Post them."""

    def plain(
        a: int, b: str | None, c: Gear, d: list, e: dict[str, Any] | str, f: Literal["x", "y"] = "x"
    ): ...

    assert manual(wrap(send, "send")).splitlines() == [
        "send(parcels: array, day?): Post them.",
        "  parcels is array of Parcel (minItems: 1)",
        "  day is string (format: date) | null (default: null)",
        "  Parcel = {postcode: string, grams: integer (exclusiveMinimum: 0)}",
    ]
    assert (
        manual(wrap(plain, "plain")) == "plain(a: integer, b, c: 11|12, d: array, e: object|string, f?: x|y)"
    )


def total(*numbers: int):
    return numbers


def mixed(first: str, *rest: Floor, loud: bool = False, **scores: float):
    """Mix them.

    Args:
        *rest: The other floors.
        **scores: Marks by judge.
    """
    return first, rest, loud, scores


def labelled(**labels: Literal[1, 2]):
    return labels


def unpacked(**options: Unpack[Options]):
    return options


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("function", "arguments", "received"),
    [
        (total, {"numbers": [1, 2]}, (1, 2)),
        (total, {"numbers": 3}, (3,)),
        (total, {}, ()),
        (mixed, {"first": "1", "rest": [17], "scores": 0.5}, ("1", (Floor.TOP,), False, {"scores": 0.5})),
        (labelled, {"field_0": 2}, {"field_0": 2}),
        (unpacked, {"colour": "red"}, {"colour": "red"}),
        (unpacked, {"colour": "red", "copies": 2}, {"colour": "red", "copies": 2}),
    ],
)
def test_typed_variadic_parameters_take_what_their_hints_say(function, arguments, received, form):
    assert result(wrap(function, "use"), arguments, form) == received


def test_variadic_parameters_are_described_and_validated():
    for text in tools_text(wrap(mixed, "mixed")):
        assert all(words in text for words in ("The other floors.", "Marks by judge.", "17", "number"))
    with pytest.raises(BadArguments, match=r"^ann: Input should be a valid number"):
        wrap(mixed, "mixed").bind({"first": "a", "ann": "high"})
    with pytest.raises(BadArguments, match="loud: This argument cannot be set"):
        wrap(partial(mixed, loud=True), "mixed").bind({"first": "a", "loud": 0})


def test_variadic_parameters_without_a_usable_hint_are_left_out():
    def forward(*args: Any, **kwargs: "OnlyForTypeCheckers"): ...  # noqa: F821

    assert manual(wrap(forward, "forward")) == "forward(query)"


def test_a_tool_that_takes_only_objects_with_no_json_form_is_refused():
    def run(*dialects: Exception): ...

    with pytest.raises(TextEnvError, match="signature of 'run'"):
        with_tools(run)


def test_variadic_text_still_takes_a_raw_query():
    def join(*words: str):
        return "+".join(words)

    episode = play(with_tools(join), call("join", "1.50"), call("join", '["a", "b"]'))
    assert [record.result for record in episode.calls] == ["1.50", "a+b"]
    assert wrap_for_queries(join, "join").bind({"query": "[1]"})() == "[1]"


SIZE = {"type": "object", "properties": {"width": {"type": "integer"}}}
FLAG = {"properties": {"on": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("schema", "arguments", "words"),
    [
        (Node.model_json_schema(), TREE, "label children"),
        (
            {"properties": {"a": {"$ref": "#/definitions/S"}}, "definitions": {"S": SIZE}},
            {"a": {"width": 1}},
            "width",
        ),
        ({"properties": {"a": SIZE, "b": {"$ref": "#/properties/a"}}}, {"b": {"width": 1}}, "width"),
        ({"properties": {"a": {"allOf": [SIZE, FLAG]}}}, {"a": {"width": 1, "on": True}}, "width boolean"),
        ({"properties": {"a": {"enum": [21, 22]}, "b": {"const": 23}}}, {"a": 22, "b": 23}, "21 22 23"),
        ({"properties": {"a": {"type": ["integer", "null"], "maximum": 29}}}, {"a": None}, "29"),
        ({"properties": {"a": {"properties": {"any": True}}}}, {"a": {"any": 1}}, "any"),
        (FLAG, {"on": False}, "on"),
        ({"allOf": [SIZE, FLAG]}, {"width": 1, "on": True}, "width"),
        (
            {"oneOf": [SIZE | {"required": ["width"]}, FLAG | {"required": ["on"]}]},
            {"width": 1},
            "width boolean",
        ),
        ({"additionalProperties": {"type": "integer"}}, {"x": 1}, "integer"),
        ({"patternProperties": {"^x": {"type": "integer"}}}, {"x": 1}, "^x"),
    ],
)
def test_an_input_schema_is_described_and_decides_the_types(schema, arguments, words):
    tool = with_schema(schema)
    for form in FORMATS:
        assert repr(result(tool, arguments, form)) == repr(arguments), form
    for text in tools_text(tool):
        assert [word for word in words.split() if word not in text] == [], text


def test_a_choice_that_looks_like_a_number_may_be_written_as_one():
    assert result(tool_taking(Literal["1", "2"]), {"value": 2}, "json") == "2"


def test_a_string_in_a_json_call_stays_a_string():
    assert result(tool_taking(list[str] | str), {"value": '["a"]'}, "json") == '["a"]'


@pytest.mark.parametrize(
    ("text", "arguments"), [(' {"town": "Oslo"}', {"town": "Oslo"}), ("{}", {}), ("Oslo", "Oslo")]
)
def test_arguments_may_be_json_inside_a_string(text, arguments):
    assert json_call(json.dumps({"name": "weather", "arguments": text}), "name").arguments == arguments


def test_broken_json_inside_a_string_is_not_a_query():
    with pytest.raises(ValueError, match="not whole JSON"):
        json_call(json.dumps({"name": "weather", "arguments": '{"town": "Os'}), "name")


def test_a_record_is_written_with_its_name_only_where_it_would_be_misread():
    tool = tool_taking(dict[str, int])
    assert RequestCall().write_call(Call("use", {"value": {"a": 1}}), tool) == call("use", '{"a": 1}')
    assert '{"value": {"value": 1}}' in RequestCall().write_call(Call("use", {"value": {"value": 1}}), tool)
