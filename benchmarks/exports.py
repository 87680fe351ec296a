"""Compares a served export's greedy episodes with those of `load_agent` on its run, for the calculator task.

Serve the export first, as docs/exporting.md shows.
"""

import argparse
import json
from itertools import islice
from typing import Any

from openai import OpenAI

from text_env import Run, load_agent
from text_env.dialects.request_call import RequestCall
from text_env.dialects.templates.native import schema_of
from text_env.tasks.loading import load_task
from text_env.tasks.task import Task

_PROBLEMS = 20


def served_episode(
    client: OpenAI, model: str, config: dict[str, Any], task: Task, question: str
) -> list[str]:
    """Return what the model wrote: each call's argument, and then its answer."""
    ((name, tool),), written = task.shared_tools.items(), list[Any]()
    options: dict[str, Any] = {"temperature": 0, "max_tokens": config["max_new_tokens"]}
    is_native = config["dialect"] == "chat"
    options |= {"tools": [schema_of(tool)]} if is_native else {"stop": list(RequestCall().stop_strings)}
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(config["max_turns"]):
        messages.append(
            reply := client.chat.completions.create(model=model, messages=messages, **options)
            .choices[0]
            .message
        )
        calls = {
            call.id: next(iter(json.loads(call.function.arguments).values()))
            for call in reply.tool_calls or ()
        }
        if not is_native and (call := RequestCall().parse(f"{reply.content}<call>")) and call[0] == name:
            calls = {"call": call[1]}
        if not calls:
            return [*written, (reply.content or "").strip()]
        for call_id, query in calls.items():
            written.append(query)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": str(tool.function(query))})
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("url")
    parser.add_argument("--model", default="export")
    arguments = parser.parse_args()
    run, task, client = (
        Run.open(arguments.run),
        load_task("calculator", {}),
        OpenAI(base_url=arguments.url, api_key="none"),
    )
    agent, agreeing = load_agent(run), 0
    for problem in islice(task.problems("test"), _PROBLEMS):
        episode = agent.ask(question := task.start(task.new_simulation(problem), problem))
        queries = [call.arguments for call in episode.calls]
        own = [query if isinstance(query, str) else next(iter(query.values())) for query in queries]
        own += [] if episode.turns[-1].calls else [episode.turns[-1].said.strip()]
        if (served := served_episode(client, arguments.model, dict(run.config), task, question)) == own:
            agreeing += 1
        else:
            print(f"{question}\n  load_agent: {own}\n  the server: {served}")
    print(f"{agreeing} of {_PROBLEMS} episodes agree.")


if __name__ == "__main__":
    main()
