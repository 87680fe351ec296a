"""Questions about an invented country, whose answers no model can know without searching."""

import random
import re
from collections.abc import Generator
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Literal

from pydantic import BeforeValidator

from text_env import Call, Task

from .index import Search

# The names here cannot be generated, so the prompt holds no problem's answer.
PROMPT = """\
Which river runs through the birthplace of Olvane?
<request><Search>Olvane birthplace<call>Olvane was born in Ashel.<response>
<request><Search>Ashel river<call>The river Ymer runs through Ashel.<response>
Result=Ymer<submit>

Where was Ibrek born?
<request><Search>Ibrek<call>Ibrek was born in Osmuth.<response>
Result=Osmuth<submit>

Which river runs through the birthplace of Anwick?
<request><Search>Anwick birthplace<call>Anwick was born in Eldish.<response>
<request><Search>Eldish river<call>The river Urth runs through Eldish.<response>
Result=Urth<submit>

"""
_PEOPLE = 2000


@dataclass(frozen=True)
class Life:
    person: str
    town: str
    river: str


def task(hops: Annotated[Literal["1", "2", "both"], BeforeValidator(str)] = "both") -> Task:
    """Questions about invented facts, to be answered with BM25 search.

    Args:
        hops: How many searches a question takes.
    """
    lives = invent()
    facts = [f"{life.person} was born in {life.town}." for life in lives]
    facts += [f"The river {life.river} runs through {life.town}." for life in lives]
    rows = []
    if hops != "2":
        # In an even mix, a model learns to answer after one search before it has found the second.
        asked = lives if hops == "1" else lives[: _PEOPLE // 4]
        rows += [{"question": f"Where was {life.person} born?\n", "answer": life.town} for life in asked]
    if hops != "1":
        question = "Which river runs through the birthplace of {}?\n"
        rows += [{"question": question.format(life.person), "answer": life.river} for life in lives]
    return Task(
        tools=[Search(facts)],
        data=rows,
        prompt={"request_call": PROMPT},
        policies={"expert": expert},
        defaults={"max_turns": 3, "max_new_tokens": 20, "max_steps": 20, "lora_alpha": 32},
    )


def invent() -> list[Life]:
    """Every name is used once, so no fact tells anything about another."""
    spellings = ["".join(parts) for parts in product("BDFKLMNPRSTVZ", "aeiou", "dklmnrstv", "aeio", "lnrs")]
    spellings.remove("River")  # it would match every fact about one
    names = iter(random.Random(0).sample(spellings, 3 * _PEOPLE))
    return [Life(*three) for three in zip(names, names, names, strict=True)]


def expert(question: str) -> Generator[Call, str, str]:
    found = yield Call("Search", re.findall(r"[A-Z]\w+", question)[-1])
    town = found.rstrip(".").split()[-1]
    if "river" not in question:
        return f"Result={town}"
    found = yield Call("Search", f"{town} river")
    return f"Result={found.split()[2]}"
