import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import chat, tiny
from text_env import train

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.long]
EXAMPLES = Path(__file__).parents[1] / "examples"


def test_rloo_learns_to_call_a_tool_and_use_its_result(toy_model):
    assert len((EXAMPLES / "rloo.py").read_text().splitlines()) < 40
    algorithm = runpy.run_path(str(EXAMPLES / "rloo.py"))["RLOO"]()
    settings = {"max_steps": 100, "batch_size": 64, "mini_batch_size": 64, "eval_episodes": 200}
    run = train(tiny.task, model=toy_model, algorithm=algorithm, **settings)
    assert run.summary["before"]["mean"] < 0.4 < 0.9 < run.summary["after"]["mean"]


def test_the_ported_script_differs_only_in_its_import_and_its_trainer():
    before, after = ((EXAMPLES / f"grpo_{name}.py").read_text() for name in ("with_trl", "ported"))
    before = before.replace("from trl import GRPOConfig, GRPOTrainer", "\nfrom text_env import Task, train")
    assert before.partition("config = GRPOConfig(")[0] == after.partition("task = Task(")[0]
    page = (EXAMPLES.parent / "docs/migrating-from-grpotrainer.md").read_text()
    assert before[before.index("config = GRPOConfig(") :] in page
    assert after[after.index("task = Task(") :] in page


@pytest.mark.parametrize("name", ["grpo_with_trl.py", "grpo_ported.py"])
def test_both_scripts_train(name, monkeypatch):
    model = tiny.save("model", "qwen3", chat.tokenizer("qwen3"), max_position_embeddings=1024)
    monkeypatch.setattr(sys, "argv", [name, model])
    script = (EXAMPLES / name).read_text().replace("max_steps=12", "max_steps=1").replace("=192", "=4")
    Path(name).write_text(
        script.replace("max_new_tokens=96", "max_new_tokens=4").replace("episodes=80", "episodes=2")
    )
    trained = runpy.run_path(name)["model"]
    assert any(weight.any() for key, weight in trained.named_parameters() if "lora_B" in key)


def test_the_notebook_runs(text_model, in_tmp):
    notebook = nbformat.read(EXAMPLES / "first_run.ipynb", 4)
    notebook.cells[1].source = f"MODEL, STEPS, EVAL_EPISODES = {text_model!r}, 1, 2"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": in_tmp}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in data for data in shown)
    assert any("Where is box" in data.get("text/html", "") for data in shown)
    assert list(in_tmp.glob("runs/*-exported/model.safetensors"))


def test_the_example_agent_trains_and_knows_nothing_of_text_env():
    assert "text_env" not in (EXAMPLES / "agent/stock_agent.py").read_text()
    model = tiny.save("model", "qwen3", chat.tokenizer("qwen3"), max_position_embeddings=1024)
    settings = {"max_steps": 1, "batch_size": 4, "max_new_tokens": 4, "eval_episodes": 0, "algorithm": "ppo"}
    run = train(EXAMPLES / "agent/stock_task.py", model=model, **settings)
    assert (run.config["tools"], run.metrics[0]["tokens/model"]) == (["stock"], 4)
