import json
import pickle
from datetime import date
from decimal import Decimal
from enum import Enum

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

from tests.scripts import play
from text_env import Problem, Task, TextEnvError

pytestmark = pytest.mark.usefixtures("in_tmp")
FIRST = Problem("train", 0)
City = Enum("City", {"OSLO": "Oslo"}, type=str)


def task_with(reward=None, levels=(), **cells):
    other = {"question": "Other?", "answer": "1", "level": "1"}
    return Task(data=[{"question": "Where?", "answer": "1"} | cells, other], reward=reward, levels=levels)


def score(task, answer):
    return play(task, f"Result={answer}<submit>").score


@pytest.mark.parametrize(
    "answer",
    [
        {"value": "Oslo", "aliases": ["Christiania"], "type": "Bergen"},
        {"text": np.array(["Oslo", "Christiania"]), "answer_start": np.array([3, 9])},
        [{"text": "Oslo", "answer_start": 3}, {"text": "Christiania", "answer_start": 9}],
        json.dumps({"value": "Oslo", "aliases": ["Christiania"]}),
        np.array([b"Oslo", b"Christiania", None, np.nan, pd.NA, pd.NaT], dtype=object),
        pd.Series(["Oslo", "Christiania"]),
        {City.OSLO, "Christiania"},
        b"Oslo|Christiania",
    ],
)
def test_aliases_are_read_from_any_container(answer):
    task = task_with("aliases", answer=answer)
    tried = ["Oslo", "christiania", "Bergen", "3", "nan", "None", "<NA>", "NaT"]
    assert [text for text in tried if score(task, text)] == ["Oslo", "christiania"]


@pytest.mark.parametrize(
    ("reward", "answer", "right"),
    [
        ("exact", "Tromsø".encode(), "Tromsø"),
        ("exact", np.int64(7), "7"),
        ("exact", np.array("Oslo"), "Oslo"),
        ("exact", City.OSLO, "Oslo"),
        ("exact", Decimal("1.50"), "1.50"),
        ("exact", date(2024, 1, 2), "2024-01-02"),
        ("aliases", 1990.0, "1990"),
        ("numeric", np.float32(0.1), "0.1"),
        ("numeric", b"12", "12"),
    ],
)
def test_a_single_value_is_read_as_what_it_says(reward, answer, right):
    assert score(task_with(reward, answer=answer, tolerance=pd.NA), right) == 1


@pytest.mark.parametrize(
    ("reward", "cells", "cause"),
    [
        *((None, {"answer": blank}, "empty 'answer'") for blank in (pd.NA, pd.NaT, np.float32("nan"), b" ")),
        (None, {"question": pd.NA}, "empty 'question'"),
        (None, {"question": np.datetime64("NaT", "ns")}, "empty 'question'"),
        (None, {"question": {"stem": "Where?"}}, "question.*of type dict"),
        (None, {"question": object()}, "question.*of type object"),
        (None, {"question": np.array(["Where?", "When?"])}, "message 1 is not an object"),
        (None, {"question": b"\x89PNG"}, "not UTF-8"),
        (None, {"answer": np.array(["a", "b"])}, "aliases"),
        (None, {"answer": np.bool_(True)}, "several ways"),
        (None, {"answer": np.datetime64("2024-01-02", "ns")}, "several ways"),
        ("aliases", {"answer": {"city": "Oslo"}}, "none of the keys"),
        ("aliases", {"answer": {"text": []}}, "no alias"),
        ("aliases", {"answer": [["a"], ["b"]]}, "list of lists"),
        ("aliases", {"answer": "{'value': 'Oslo'}"}, "not JSON"),
    ],
)
def test_a_cell_without_a_clear_text_is_refused(reward, cells, cause):
    with pytest.raises(TextEnvError, match=rf"data\[0\].*{cause}"):
        task_with(reward, **cells)
    with pytest.raises(TextEnvError, match=rf"data\(0\).*{cause}"):
        Task(data=lambda _: {"question": "Q", "answer": 1} | cells, reward=reward).questions.row(FIRST)


def test_questions_and_levels_may_be_bytes():
    task = task_with(levels=["1", "hard"], question=b"Where?", level=b"hard")
    assert play(task, "<submit>").openings == ["Where?"]
    assert task.longest_problems(1)[0].level == "hard"
    with pytest.raises(TextEnvError, match="level among"):
        task_with(levels=["1", "None"], level=None)


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (np.array(["Oslo", "Tromsø"]), 'The expected answer: ["Oslo", "Tromsø"]'),
        ({"text": [b"Oslo"], "at": np.int8(3)}, 'The expected answer: {"text": ["Oslo"], "at": 3}'),
        (0, "The expected answer: 0"),
        (pd.NA, ""),
        (np.nan, ""),
    ],
)
def test_a_judge_reads_the_answer_as_text_or_json_and_a_reward_gets_it_unchanged(answer, told):
    task = task_with(lambda _, row: float(row["answer"] is answer), answer=answer)
    assert task.new_simulation(FIRST).for_judge() == told
    assert score(task, "") == 1


def test_a_data_frame_gives_plain_rows_that_can_be_pickled():
    chats = [np.array([{"role": "user", "content": text}]) for text in "AB"]
    frame = pd.DataFrame({"Prompt": chats, "answer": [1, 2], "features": pd.array([None, 3], dtype="Int64")})
    row = pickle.loads(pickle.dumps(Task(data=frame, columns={"question": "prompt"}).questions.row(FIRST)))
    assert (row["question"].messages, row["answer"], row["features"]) == (list(chats[0]), 1, None)


def test_a_32_bit_answer_keeps_its_decimal_digits():
    frame = pd.DataFrame({"question": ["A", "B"], "answer": np.float32([0.1, 2.7])})
    frame.to_parquet("a.parquet")
    for data in frame, "a.parquet", Dataset.from_pandas(frame):
        assert score(Task(data=data, reward="numeric"), "0.1") == 1
