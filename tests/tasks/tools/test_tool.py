from functools import partial, wraps
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from text_env import TextEnvError
from text_env.tasks.tools.tool import BadArguments, by_name, wrap


def population(city: str, year: "int" = 2020) -> int:
    """Look up a city's population.

    Args:
        city: The city's name.
    """
    return city, year


class Shout:
    def __call__(self, *args, **kwargs):
        return args[0].upper()


def test_the_schema_comes_from_hints_and_docstring():
    tool = wrap(population, "population")
    assert tool.description == "Look up a city's population."
    assert tool.required == ["city"]
    assert tool.schema["properties"]["city"]["description"] == "The city's name."
    assert tool.schema["properties"]["year"]["type"] == "integer"


def test_arguments_are_coerced_and_defaults_kept():
    tool = wrap(population, "population")
    assert tool.bind({"city": 7, "year": "1999"})() == ("7", 1999)
    assert tool.bind({"city": "Oslo"})() == ("Oslo", 2020)


def test_every_wrong_argument_is_named():
    with pytest.raises(BadArguments, match=r"city: Field required; year: .*integer.*; town: Extra"):
        wrap(population, "population").bind({"town": "Oslo", "year": "soon"})


def test_any_callable_is_a_tool():
    assert wrap(Shout(), "shout").bind({"query": "hi"})() == "HI"
    assert wrap(len, "len").bind({"obj": "four"})() == 4
    assert wrap(int, "int").bind({"query": "4"})() == 4
    assert (
        wrap(lambda json, _x, schema: json + _x + schema, "f").bind({"json": 1, "_x": 2, "schema": 3})() == 6
    )


def test_what_a_partial_has_fixed_is_hidden_from_the_model():
    tool = wrap(partial(population, year=1900), "population")
    assert tool.parameters == ["city"]
    assert tool.bind({"city": "Oslo"})() == ("Oslo", 1900)


def test_a_list_is_keyed_by_function_or_class_name():
    assert list(by_name([partial(population, year=1), Shout(), len])) == ["population", "Shout", "len"]


@pytest.mark.parametrize("tools", [[Shout(), Shout()], [lambda text: text], population])
def test_tools_without_distinct_names_are_refused(tools):
    with pytest.raises(TextEnvError, match=r"dict"):
        by_name(tools)


def test_pydantic_fields_and_validators_apply_and_the_return_hint_is_not_read():
    def order(
        item: Annotated[str, AfterValidator({"tea": "Tea"}.__getitem__)],
        count: int = Field(2, ge=0, description="Cups."),
    ) -> "OnlyForTypeCheckers":  # noqa: F821
        return item, count

    tool = wrap(order, "order")
    assert tool.bind({"item": "tea"})() == ("Tea", 2)
    assert tool.schema["properties"]["count"]["description"] == "Cups."
    with pytest.raises(BadArguments, match="greater than or equal to 0"):
        tool.bind({"item": "tea", "count": -1})
    with pytest.raises(BadArguments, match="KeyError: 'gin'"):
        tool.bind({"item": "gin"})


def test_a_default_is_the_functions_own_object_and_a_wrapper_may_rename_parameters():
    seen = []

    def remember(word: str, memory: list[str] = seen):
        memory.append(word)

    wrap(wraps(remember)(lambda *args: remember(*args)), "remember").bind({"word": "owl"})()
    assert seen == ["owl"]
