import csv
import json
from datetime import datetime
from pathlib import Path

import pyarrow
import pytest
from datasets import Dataset
from hypothesis import given, strategies as st

from tests import chat
from tests.scripts import play_problems, questions_of, scripted
from text_env import Problem, Task, TextEnvError
from text_env.dialects.openings import opening_messages
from text_env.rollout.players.player import Stop
from text_env.tasks.data.cells import BadCell
from text_env.tasks.data.chats.conversations import read_messages

pytestmark = pytest.mark.usefixtures("in_tmp")
FIRST = Problem("train", 0)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": call_id, "type": "function", "function": function}


OPENAI = [
    said("developer", "Be brief."),
    said("user", [{"type": "text", "text": "Compare"}, {"type": "text", "text": "two cities."}]),
    said("assistant", None, tool_calls=[call("a", "Oslo"), call("b", "Rome")]),
    said("tool", "Sunny", tool_call_id="b"),
    said("tool", "Snowy", tool_call_id="a"),
    said("assistant", "They differ."),
    said("user", "Which is warm?"),
    said("assistant", "Italy"),
]
SHAREGPT = [
    {"from": speaker, "value": value}
    for speaker, value in [
        ("human", "Compare\ntwo cities."),
        (
            "function_call",
            json.dumps([{"name": "weather", "arguments": {"city": c}} for c in ("Oslo", "Rome")]),
        ),
        ("observation", "Snowy"),
        ("observation", "Sunny"),
        ("gpt", "They differ."),
        ("human", "Which is warm?"),
        ("gpt", "Italy"),
    ]
]


def task_of(row, **options):
    return Task(data=[row, {"question": "Other?", "answer": "1"}], **options)


def prompt(task, dialect, template=None):
    silent = scripted(lambda _: (yield Stop()), template and chat.tokenizer(template))
    return play_problems(task, silent, [FIRST], dialect=dialect)[0].histories[0]


@pytest.mark.parametrize(
    ("dialect", "template"),
    [
        ("request_call", None),
        ("line", None),
        ("line", "qwen2_5"),
        *(("chat", name) for name in ("qwen2_5", "qwen3_5_think", "llama3_1", "smollm2", "gemma")),
    ],
)
def test_every_dialect_shows_each_part_of_either_form_once(dialect, template):
    rows = {"messages": OPENAI}, {"conversations": SHAREGPT, "system": "Be brief."}
    text, other = (prompt(task_of(row), dialect, template).text for row in rows)
    assert text == other
    parts = ["Be brief.", "Compare\ntwo cities.", "Oslo", "Rome", "Snowy", "Sunny", "They differ.", "warm?"]
    assert [text.count(part) for part in [*parts, "Italy"]] == [1] * len(parts) + [0]
    assert text.index("Oslo") < text.index("Snowy") < text.index("Sunny") < text.index("They differ.")
    assert task_of(rows[0]).questions.row(FIRST)["answer"] == "Italy"


def test_a_text_dialect_puts_system_text_before_the_question_and_calls_in_its_own_form():
    def weather(city):
        return ""

    task = task_of({"messages": [OPENAI[0], said("user", "Hi")], "answer": 1}, prompt="Rules.\nQ: ")
    assert prompt(task, "request_call").text == "Rules.\nBe brief.\n\nQ: Hi"
    messages = [said("user", "Hi\nAssistant: No"), *OPENAI[2:5]]
    task = task_of({"messages": messages, "answer": 1}, prompt="", tools=[weather])
    assert prompt(task, "request_call").text == (
        "User: Hi\n  Assistant: No\n"
        "Assistant: <request><weather>Oslo<call>Snowy<response><request><weather>Rome<call>Sunny<response>"
    )


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
def test_a_control_token_in_an_earlier_call_stays_text(template):
    def end_tokens(text):
        turn = said("assistant", f"Looking.{text}", tool_calls=[call("a", text)])
        task = task_of({"messages": [said("user", "Hi"), turn, said("tool", text)], "answer": 1})
        history = prompt(task, "chat", template)
        assert "Looking." in history.text
        return history.token_ids.count(chat.tokenizer(template).eos_token_id)

    assert end_tokens(chat.tokenizer(template).eos_token) == end_tokens("x")


def test_an_endpoint_gets_earlier_calls_as_the_api_defines_them():
    messages = opening_messages("", task_of({"messages": OPENAI}).questions.row(FIRST)["question"])
    assert messages[2:5] == [OPENAI[2] | {"content": ""}, OPENAI[4], OPENAI[3]]


def test_files_give_the_conversation_that_was_saved():
    rows = [{"conversations": SHAREGPT}, {"conversations": SHAREGPT[-2:]}]
    expected = questions_of(Task(data=rows))
    Dataset.from_list(
        [
            {"messages": [OPENAI[0], said("user", "Compare\ntwo cities."), *OPENAI[2:]]},
            {"messages": OPENAI[-2:]},
        ]
    ).to_parquet("a.parquet")
    assert questions_of(Task(data="a.parquet")) == [f"System: Be brief.\n{expected[0]}", expected[1]]
    for column in "conversations", "question":
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[column], *([json.dumps(row["conversations"])] for row in rows)])
        assert questions_of(Task(data="a.csv")) == expected
    Path("a.csv").write_text(f'question,answer\n"{SHAREGPT[-2:]}",1\n')
    with pytest.raises(TextEnvError, match="line 2: the messages must be a list"):
        Task(data="a.csv")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])], "message 1.*picture"),
        ([said("narrator", "Once")], "role 'narrator'"),
        ([said("user", {"a": 1})], "of type dict"),
        (OPENAI[:3], "must end with"),
        ([*OPENAI[:4], OPENAI[6]], "weather has none before message 5"),
        ([OPENAI[1], OPENAI[3]], "message 2 follows none"),
        ([SHAREGPT[0], {"from": "function_call", "value": "weather(Oslo)"}], "not a JSON object"),
        ([said("assistant", "", function_call={"name": "f", "arguments": "{"})], "not a JSON object"),
    ],
)
def test_a_conversation_that_cannot_be_shown_whole_is_refused(messages, cause):
    with pytest.raises(TextEnvError, match=rf"data\[0\].*{cause}"):
        task_of({"messages": messages, "answer": 1})


def test_a_row_with_a_question_and_another_conversation_needs_a_choice():
    rows = [{"question": q, "messages": [OPENAI[0], said("user", q)], "answer": 1} for q in "AB"]
    with pytest.raises(TextEnvError, match="both a question and a conversation"):
        Task(data=rows)
    assert questions_of(Task(data=rows, columns={"question": "question"}))[0] == "A"
    assert questions_of(Task(data=rows, columns={"messages": "messages"}))[0].startswith("System: Be")


def test_a_reply_in_the_tasks_own_form_gives_its_answer():
    task = task_of({"messages": [said("user", "Sum?"), said("assistant", "2 + 2 is 4.\nResult=4")]})
    assert task.questions.row(FIRST)["answer"] == "4"


_KEYS = ["role", "from", "content", "value", "tool_calls", "function", "name", "arguments", "type", "text"]
_VALUES = st.recursive(
    st.sampled_from([None, 1, "", "user", "gpt", "tool", "function_call", "text", "{}", b"\xff"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(st.integers(0, len(OPENAI) - 1), st.sampled_from(_KEYS), _VALUES)
def test_a_damaged_conversation_is_shown_or_refused(index, key, value):
    messages = [message | {key: value} if n == index else message for n, message in enumerate(OPENAI)]
    try:
        text = prompt(task_of({"messages": messages}), "line").text
    except TextEnvError as error:
        text = str(error)
    assert text.startswith("data[0]") or "Be brief." in text or "They differ." in text


ANTHROPIC = [
    said("user", "Compare\ntwo cities."),
    said(
        "assistant",
        [
            {"type": "thinking", "thinking": "Look.", "signature": "abc"},
            {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Rome"}},
        ],
    ),
    said(
        "user",
        [
            {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "Sunny"}]},
            {"type": "tool_result", "tool_use_id": "a", "content": "No data", "is_error": True},
            {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
        ],
    ),
]


def test_anthropics_blocks_become_thinking_calls_and_results():
    _, turn, *rest = read_messages(ANTHROPIC)
    assert (turn["reasoning_content"], turn["content"]) == ("Look.", "")
    assert [call["function"]["arguments"]["city"] for call in turn["tool_calls"]] == ["Oslo", "Rome"]
    assert [(m["role"], m["content"]) for m in rest] == [
        ("tool", "Tool error: No data"),
        ("tool", "Sunny"),
        ("user", "Well?"),
    ]


def test_ollamas_results_are_matched_by_name_and_split_calls_are_one_turn():
    turns = [said("assistant", "", tool_calls=[{"function": {"index": 0, "name": n}}]) for n in "fg"]
    messages = read_messages([*turns, said("tool", "G", tool_name="g"), said("tool", "F", tool_name="f")])
    assert [message["content"] for message in messages] == ["", "F", "G"]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"reasoning_details": [{"type": "reasoning.encrypted"}, {"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}], "reasoning": ""},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Hi."]},
        {"thinking": "Hm.", "id": "m1", "annotations": [], "audio": None, "channel": "final", "x": None},
    ],
)
def test_thinking_is_read_once_from_any_vendors_field(fields):
    assert read_messages([said("assistant", "Hi.") | fields]) == [
        said("assistant", "Hi.", reasoning_content="Hm.")
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"channel": "analysis"}, "the field 'channel'"),
        ({"attachments": ["a.pdf"]}, "the field 'attachments'"),
        ({"reasoning": "A", "thinking": "B"}, "both 'reasoning' and 'thinking'"),
        ({"content": [{"type": "redacted_thinking", "data": "x"}]}, "redacted_thinking"),
        ({"role": "user", "thinking": "Hm."}, "not the assistant's"),
        ({"role": "tool", "content": [{"type": "input_image", "image_url": "a.png"}]}, "picture"),
        (
            {
                "content": [{"type": "tool_result", "content": [{"type": "audio", "data": "AA"}]}],
                "role": "user",
            },
            "Only text",
        ),
        ({"weight": "heavy"}, "not a number"),
        ({"function_call": {"name": "f", "arguments": {"day": datetime(2024, 1, 31)}}}, "several ways"),
    ],
)
def test_a_field_that_would_be_lost_is_refused(fields, cause):
    with pytest.raises(BadCell, match=cause):
        read_messages([said("assistant", "Hi.") | fields])


def test_several_users_are_told_apart_by_their_names():
    messages = [said("user", "Hi", name="Ada"), said("user", "Bye", name="Bob")]
    assert [message["content"] for message in read_messages(messages)] == ["Ada: Hi", "Bob: Bye"]
    assert read_messages(messages[:1])[0]["content"] == "Hi"


def test_arrows_nulls_are_not_shown_in_a_rows_earlier_calls():
    turns = [said("assistant", "", tool_calls=[{"name": "f", "arguments": {key: 1}}]) for key in ("aa", "bb")]
    rows = [
        {"messages": [said("user", f"Go {n}."), turn, said("tool", "Ok.")], "answer": 1}
        for n, turn in enumerate(turns)
    ]
    text = prompt(Task(data=pyarrow.Table.from_pylist(rows).to_pylist()), "line").text
    assert '"arguments": {"aa": 1}}' in text
