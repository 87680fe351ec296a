"""Agents on five frameworks train Granite for a step, and are then served. Only the address is changed."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.serving import serving
from text_env import Task, train
from text_env.inference.stored import StoredTask

TESTS = Path(__file__).parents[1]
PYTHON = TESTS.parent / ".venv-clients/bin/python"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_tmp"),
    pytest.mark.skipif(not PYTHON.exists(), reason="make test-slow installs the frameworks"),
]


def run_agent(framework, llm, item):
    command = [PYTHON, TESTS / "client_agents.py", framework, llm.model, f"How many {item} are in stock?"]
    with tempfile.TemporaryDirectory() as cache:  # DSPy would answer from its cache, without a request.
        offline = {
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LANGSMITH_TRACING": "false",
            "DSPY_CACHEDIR": cache,
        }
        address = {"OPENAI_BASE_URL": llm.base_url, "OPENAI_API_KEY": llm.api_key}
        done = subprocess.run(command, env=os.environ | offline | address, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("framework", ["agents_sdk", "pydantic_ai", "langgraph", "smolagents", "dspy"])
def test_an_agent_trains_for_a_step_and_is_then_served(framework, caplog):
    def program(row, llm):
        return float("37" in run_agent(framework, llm, row["item"]).get("output", ""))

    run = train(
        Task(rollout=program, data=[{"item": item} for item in ("bolts", "nails", "screws", "pins")]),
        model="ibm-granite/granite-4.0-350m",
        max_steps=1,
        batch_size=2,
        max_turns=5,
        max_new_tokens=128,
        eval_episodes=0,
    )
    assert "refused" not in caplog.text
    assert run.metrics[0]["replay_gap"] < 1e-3
    assert all(episode.turns for episode in run.episodes("step-000001"))
    runner, task, _ = StoredTask.open(run, None).load((), {"temperature": 0})
    with serving(runner, task, max_bytes=10**6) as llm:
        result = run_agent(framework, llm, "bolts")
    print(framework, run.metrics[0]["replay_gap"], [e.score for e in run.episodes("step-000001")], result)
    assert "output" in result, result
