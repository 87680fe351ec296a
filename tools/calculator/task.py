"""The calculator task. Its `single` level is the one that TRL published for its TextEnvironment."""

import random
import re
from collections.abc import Generator, Mapping
from decimal import Decimal
from functools import partial
from typing import Literal

from text_env import Call, Episode, Task

from .arithmetic import SimpleCalculatorTool

Level = Literal["single", "chained"]

# Each example's question falls in the training split, so the prompt gives no held-out answer away.
PROMPTS: dict[Level, str] = {
    "single": """\
What is 17-6?

<request><SimpleCalculatorTool>17-6<call>11.0<response>

Result=11<submit>

What is 8*5?

<request><SimpleCalculatorTool>8*5<call>40.0<response>

Result=40<submit>

""",
    "chained": """\
What is (17-6)*3?

<request><SimpleCalculatorTool>17-6<call>11.0<response>

<request><SimpleCalculatorTool>11*3<call>33.0<response>

Result=33<submit>

What is (8*5)+14?

<request><SimpleCalculatorTool>8*5<call>40.0<response>

<request><SimpleCalculatorTool>40+14<call>54.0<response>

Result=54<submit>

""",
}
_DEFAULTS = {
    "max_turns": 4,
    "max_new_tokens": 32,
    "max_tool_response": 100,
    "max_steps": 8,
    "lora_alpha": 64,
}


def task(level: Level = "single") -> Task:
    """Arithmetic on numbers from 0 to 49, with a calculator to call.

    Args:
        level: One operation, or two with a calculator that does one a call.
    """
    return Task(
        tools=[SimpleCalculatorTool(one_operation=level == "chained")],
        data=partial(problem, level),
        reward=right_number,
        prompt={"request_call": PROMPTS[level]},
        answer_keyword="Result=",
        policies={"expert": expert},
        defaults=_DEFAULTS,
    )


def problem(level: Level, seed: int) -> dict[str, str]:
    draw = random.Random(seed)
    expression = f"{draw.randrange(50)} {draw.choice('+-*')} {draw.randrange(50)}"
    if level == "chained":
        expression = f"({expression}) {draw.choice('+-*')} {draw.randrange(50)}"
    return {"question": f"What is {expression}?", "answer": SimpleCalculatorTool()(expression)}


def right_number(episode: Episode, row: Mapping[str, str]) -> float:
    """1 where the episode ends in `Result=N<submit>` with the right N, however it is written."""
    stated = re.search(r"Result\s*=\s*(-?[0-9]+(\.[0-9]+)?)\s*$", episode.answer or "")
    return float(stated is not None and Decimal(stated[1]) == Decimal(row["answer"]))


def expert(question: str) -> Generator[Call, str, str]:
    value, *steps = re.findall(r"[-+*]?\d+", question.replace(" ", ""))
    for step in steps:
        value = (yield Call("SimpleCalculatorTool", value + step)).removesuffix(".0")
    return f"Result={value}"
