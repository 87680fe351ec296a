"""The calculator task. Its `single` level is the one that TRL published for its TextEnvironment."""

import random
import re
from collections.abc import Generator
from functools import partial
from typing import Literal

from text_env import Call, Task

from .arithmetic import SimpleCalculatorTool

Level = Literal["single", "chained"]

# Each example's question falls in the training split, so the prompt gives no held-out answer away.
PROMPTS: dict[Level, str] = {
    "single": """\
What is 17-6?
<request><SimpleCalculatorTool>17-6<call>11<response>
Result=11<submit>

What is 8*25?
<request><SimpleCalculatorTool>8*25<call>200<response>
Result=200<submit>

""",
    "chained": """\
What is (17-6)*3?
<request><SimpleCalculatorTool>17-6<call>11<response>
<request><SimpleCalculatorTool>11*3<call>33<response>
Result=33<submit>

What is (8*25)+14?
<request><SimpleCalculatorTool>8*25<call>200<response>
<request><SimpleCalculatorTool>200+14<call>214<response>
Result=214<submit>

""",
}


def task(level: Level = "single") -> Task:
    """Arithmetic on numbers from 0 to 49, with a calculator to call.

    Args:
        level: One operation, or two with a calculator that does one a call.
    """
    chained = level == "chained"
    return Task(
        tools=[SimpleCalculatorTool(one_operation=chained)],
        data=partial(problem, level),
        prompt=PROMPTS[level],
        policies={"expert": expert},
        defaults={
            "max_turns": 3 if chained else 2,
            "max_new_tokens": 32,
            "max_tool_response": 100,
            "max_steps": 14,
        },
    )


def problem(level: Level, seed: int) -> dict[str, str]:
    draw = random.Random(seed)
    expression = f"{draw.randrange(50)}{draw.choice('+-*')}{draw.randrange(50)}"
    if level == "chained":
        expression = f"({expression}){draw.choice('+-*')}{draw.randrange(50)}"
    return {"question": f"What is {expression}?", "answer": SimpleCalculatorTool()(expression)}


def expert(question: str) -> Generator[Call, str, str]:
    value, *steps = re.findall(r"[-+*]?\d+", question)
    for step in steps:
        value = yield Call("SimpleCalculatorTool", value + step)
    return f"Result={value}"
