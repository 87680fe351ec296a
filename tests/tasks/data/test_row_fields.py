"""The columns of a question's row that say how it is shown."""

import json

import pytest

from tests import chat
from tests.scripts import play_problems, scripted
from text_env import Problem, Task, TextEnvError
from text_env.rollout.players.player import Stop


def double(number: int): ...
def halve(number: int): ...


def task_of(**cells):
    rows = [{"question": "Why?", "answer": "So."} | cells, {"question": "Other?", "answer": 1}]
    return Task(data=rows, tools=[double, halve])


def prompt(task):
    silent = scripted(lambda _: (yield Stop()), chat.tokenizer("qwen2_5"))
    (episode,) = play_problems(task, silent, [Problem("train", 0)], dialect="chat")
    assert episode.openings == ["Why?"]
    return episode.histories[0].text


@pytest.mark.parametrize(
    "cells",
    [{"system": "Be dry."}, {"system_prompt": "Be dry."}, {"system": [{"type": "text", "text": "Be dry."}]}],
)
def test_a_system_column_is_shown_with_a_plain_question(cells):
    assert "Be dry." in prompt(task_of(**cells)).partition("<|im_end|>")[0]


def test_a_system_column_that_is_the_answer_stays_hidden():
    assert "So." not in prompt(task_of(system="So."))


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_a_row_chooses_among_the_tasks_tools(spell):
    text = prompt(task_of(tools=spell([{"type": "function", "function": {"name": "halve"}}])))
    assert ("halve" in text, "double" in text) == (True, False)


@pytest.mark.parametrize(
    "cells",
    [{"image": "python:3.11"}, {"images": []}, {"tools": "A browser"}, {"chat_template_kwargs": {"a": None}}],
)
def test_columns_that_only_share_a_name_change_nothing(cells):
    assert prompt(task_of(**cells)) == prompt(task_of())


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"tools": [{"name": "search"}]}, "offers the tool search"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "pass --chat_template_kwargs"),
        ({"audio": {"bytes": b"RIFF", "path": None}}, "audio or video"),
        ({"image": {"bytes": b"\x89PNG", "path": None}}, "picture that is damaged"),
        ({"images": ["cat.jpg"]}, "picture that cannot be read"),
    ],
)
def test_a_row_that_cannot_be_shown_as_it_asks_is_refused_before_any_is_played(cells, cause):
    with pytest.raises(TextEnvError, match=rf"data\[0\] .*{cause}"):
        next(task_of(**cells).problems("test"))
