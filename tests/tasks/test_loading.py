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


def test_an_option_with_no_hint_has_the_type_of_its_default_and_none_is_none():
    class Plain(tiny.Guess):
        def __init__(self, noisy=True, size=3, share=1, name="a", limit: int | None = 5):
            self.given = noisy, size, share, name, limit

    options = {"noisy": "false", "size": "12", "share": "0.5", "name": "none", "limit": "none"}
    given = load_task(tiny.toy_task(Plain), options).simulation().given
    assert repr(given) == "(False, 12, 0.5, 'none', None)"
    with pytest.raises(TextEnvError, match="size must be a number"):
        load_task(tiny.toy_task(Plain), {"size": "large"})


def test_an_option_from_yaml_may_be_a_number_where_its_choices_are_texts():
    assert len(load_task("search", {"hops": 1}).questions.rows) == len(
        load_task("search", {"hops": "1"}).questions.rows
    )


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
