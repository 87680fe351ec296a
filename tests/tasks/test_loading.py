import random
import sys

import pytest

from tests import tiny
from text_env import TextEnvError
from text_env.tasks.loading import load_task


def test_a_task_file_imports_its_neighbours_and_shadows_no_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_wording.py").write_text("PROMPT = 'Hello. '")
    (tmp_path / "random.py").write_text(
        "from my_wording import PROMPT\n"
        "from text_env import Simulation, Task\n"
        "def task(times: int = 1):\n"
        "    return Task(simulation=Simulation, prompt=PROMPT * times)\n"
    )
    assert load_task(str(tmp_path / "random.py"), {"times": "2"}).prompt == "Hello. Hello. "
    assert sys.modules["random"] is random


def test_the_options_of_a_task_object_go_to_its_simulation():
    assert load_task(tiny.task, {"prize": "5"}).simulation().prize == 5
    assert tiny.task.simulation().prize == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "defines no `task`"),
        ("task = 3", "must be a text_env.Task"),
        ("\nimport no_such_module", r"ModuleNotFoundError.*mine\.py, line 2"),
        ("def (", r"SyntaxError.*mine\.py, line 1"),
    ],
)
def test_a_broken_task_file_names_its_fault(source, cause, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(TextEnvError, match=cause):
        load_task(str(tmp_path / "mine.py"), {})
