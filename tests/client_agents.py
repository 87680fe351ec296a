"""One small agent for each framework, with its default client. It runs in an environment of its own.

Usage: python client_agents.py FRAMEWORK MODEL QUESTION, with OPENAI_BASE_URL and OPENAI_API_KEY set.
"""

import json
import sys

from pydantic import BaseModel

INSTRUCTIONS = "Look the item up with the tool, and then report how many are in stock."
CALLS = []


class Report(BaseModel):
    count: int


def stock(item: str) -> int:
    """Return how many of an item are in stock.

    Args:
        item: The item's name.
    """
    CALLS.append(item)
    return 37


def agents_sdk(model, question):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    agent = Agent(
        "clerk", instructions=INSTRUCTIONS, model=model, tools=[function_tool(stock)], output_type=Report
    )
    return Runner.run_sync(agent, question).final_output


def pydantic_ai(model, question):
    from pydantic_ai import Agent

    agent = Agent(f"openai:{model}", instructions=INSTRUCTIONS, tools=[stock], output_type=Report)
    return agent.run_sync(question).output


def langgraph(model, question):
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{model}", [stock], system_prompt=INSTRUCTIONS, response_format=Report)
    return agent.invoke({"messages": [question]})["structured_response"]


def smolagents(model, question):
    from smolagents import CodeAgent, OpenAIModel, tool

    options = {"use_structured_outputs_internally": True, "max_steps": 2, "verbosity_level": -1}
    return CodeAgent([tool(stock)], OpenAIModel(model), **options).run(question)


def dspy(model, question):
    import dspy

    dspy.configure(lm=dspy.LM(f"openai/{model}"))
    # Without a schema to hold it to, so small a model cannot write ReAct's nested fields.
    item = dspy.Predict("question -> item_name: str")(question=question).item_name
    result = dspy.Tool(stock)(item=item)
    return dspy.Predict("question, result -> count: int")(question=question, result=result).count


if __name__ == "__main__":
    try:
        result = {"output": repr(globals()[sys.argv[1]](*sys.argv[2:]))}
    except Exception as error:  # A framework raises if the model makes a mistake.
        result = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(result | {"calls": CALLS}))
