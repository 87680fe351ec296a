import json
from itertools import islice
from pathlib import Path

import pyarrow
import pytest

from tests import chat
from tests.dialects.templates.families import source_of, tokenizer_with
from tests.scripts import play_problems, scripted
from text_env import Call, Task, TextEnvError, train
from text_env.config.settings import TrainSettings
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.runner import Runner
from text_env.tasks.defaults import resolve
from text_env.training.sft.chat_logs import ChatLogs
from text_env.training.sft.demonstrations import Student

pytestmark = pytest.mark.usefixtures("in_tmp")


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


TASK = Task(tools=[double], data=[{"question": f"Double {n}.", "answer": 2 * n} for n in range(40)])
PROBLEM = next(TASK.problems("train"))
QUESTION = TASK.row(PROBLEM)["question"]


def log(question=QUESTION, answer="Result=8", **cells):
    call = {"id": "a", "type": "function", "function": {"name": "double", "arguments": '{"number": 4}'}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "8"},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages} | cells


USER = {"role": "user", "content": QUESTION}


def reply(content, **fields):
    return {"messages": [USER, {"role": "assistant", "content": content, **fields}]}


def write(*logs):
    Path("logs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in logs))
    return "logs.jsonl"


def episodes_of(*logs, dialect="chat", template="qwen2_5", **flags):
    task, settings = resolve(
        TrainSettings, {"task": TASK, "dialect": dialect, "warm_start": write(*logs)}, flags
    )
    tokenizer = chat.tokenizer(template) if isinstance(template, str) else template

    def runner_for(script):
        return Runner.from_settings(task, settings, ScriptedPlayer(script, tokenizer))

    source = ChatLogs(task, settings.warm_start, settings.seed, Path("logs.jsonl"), settings.evaluated)
    return list(source.play(Student(runner_for, settings.dialect, settings.sampling.max_new_tokens)))


@pytest.mark.parametrize(
    ("dialect", "template"),
    [("request_call", "plain"), ("line", "smollm2"), *(("chat", name) for name in chat.NATIVE)],
)
def test_a_log_has_the_tokens_and_the_mask_of_the_episode_that_it_describes(dialect, template):
    def policy(_question):
        return f"Result={(yield Call('double', {'number': 4}))}"

    (played,) = play_problems(TASK, scripted(policy, chat.tokenizer(template)), [PROBLEM], dialect=dialect)
    (written,) = episodes_of(log(), dialect=dialect, template=template)
    assert [(s.source, s.token_ids) for s in written.histories[0].segments] == [
        (s.source, s.token_ids) for s in played.histories[0].segments
    ]


def test_every_assistant_turn_of_a_longer_conversation_is_trained_once_unless_its_weight_is_0():
    messages = log()["messages"]
    for question, answer, weight in ("And 5?", "Eleven.", 0), ("No.", "Ten.", 1):
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer, "weight": weight},
        ]
    (episode,) = episodes_of({"messages": messages})
    trained = [segment.text.removesuffix("<|im_end|>") for segment in episode.model_segments]
    assert ("double" in trained[0], trained[1:]) == (True, ["Result=8", "Ten."])
    assert "Eleven." in episode.histories[-1].segments[0].text


def test_a_log_may_declare_its_own_tools():
    tools = [{"type": "function", "function": {"name": "double", "description": "Twice as much."}}]
    (episode,) = episodes_of(log(tools=tools))
    assert "Twice as much." in episode.histories[0].segments[0].text


def test_held_out_questions_and_turns_with_control_tokens_are_left_out(caplog):
    held_out = TASK.row(next(islice(TASK.problems("test"), 1, None)))["question"]
    episodes = episodes_of(log(), log(held_out), log(answer="a<|im_end|>b"))
    assert [episode is None for episode in episodes] == [False, True, True]
    assert "1 ask a held-out question" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"text": "Hello"}, "line 2 is neither a chat log"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "line 2: the first message"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "line 2: the messages"),
        (log(tools="none at all"), "line 2 has 'tools' that cannot be read"),
        (log(tools=[{"name": "f", "parameters": {"n": {"type": "int"}}}]), "as a JSON Schema"),
        (log(images=["cat.png"]), "picture that cannot be read"),
        (log(audio="cat.wav"), "has audio or video"),
        (log(documents=[{"text": "A fact."}]), "has 'documents'"),
        (log(chat_template_kwargs="thinking"), "not an object"),
        (reply("Hi", weight=0.5), "must be 0 or 1"),
        ({"messages": [USER | {"weight": 1}]}, "weight to a user message"),
        ({"messages": [USER], "chosen": "Hi"}, "last reply in 'chosen'"),
        (
            {"messages": [*reply("A", name="a")["messages"], *reply("B", name="b")["messages"]]},
            "several assis",
        ),
    ],
)
def test_a_bad_log_is_named_before_the_model_loads(line, message):
    with pytest.raises(TextEnvError, match=message):
        train(TASK, model="no-such-model", warm_start=write(log(), line))


def trained(*logs, template="qwen2_5", **options):
    """Return the turns that each log trains on."""
    tokenizer = chat.tokenizer(template) if template == "plain" else tokenizer_with(source_of(template))
    episodes = episodes_of(*logs, template=tokenizer, **options)
    return [episode and [segment.text for segment in episode.model_segments] for episode in episodes]


@pytest.mark.parametrize("template", ["gptoss", "qwen3", "gemma4", "qwen2_5", "deepseek_r1_distill"])
def test_thinking_is_trained_on(template):
    ((turn,),) = trained(reply("Hi.", thinking="Greet them."), template=template)
    assert turn.index("Greet them.") < turn.index("Hi.")


@pytest.mark.parametrize("row", [reply("Hi.", reasoning="Hm."), reply("<think>\nHm.\n</think>\n\nHi.")])
def test_thinking_is_refused_if_it_is_off_unless_the_log_turns_it_on(row):
    with pytest.raises(TextEnvError, match=r"line 1 has thinking.*enable_thinking=true"):
        trained(row, template="qwen3_5_nothink")
    on, off = row | {"chat_template_kwargs": {"enable_thinking": True, "other": None}}, reply("Hi.")
    assert trained(on, off, template="qwen3_5_nothink") == [
        ["Hm.\n</think>\n\nHi.<|im_end|>"],
        ["Hi.<|im_end|>"],
    ]


def test_an_option_that_the_template_lacks_is_refused():
    with pytest.raises(TextEnvError, match=r"line 1 has options.*tone"):
        trained(reply("Hi.") | {"chat_template_kwargs": {"tone": "dry"}})


@pytest.mark.parametrize("text", ["<think>2+2</think><answer>4</answer>", "So. <think> 2+2 </think>\n\n4"])
def test_a_format_of_thinking_stays_as_it_was_logged(text):
    assert trained(reply(text)) == [[f"{text}<|im_end|>"]]
    assert trained(reply(text), template="plain", dialect="request_call") == [[f"{text}<submit>"]]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("text", ["<think>Hm.</think>4", "Hm.</think>4"])
def test_a_template_that_knows_thinking_writes_it_in_its_own_format(template, text):
    ((turn,),) = trained(reply(text), template=template)
    assert turn.removeprefix("<think>\n") == "Hm.\n</think>\n\n4<|im_end|>"


def test_an_earlier_turns_thinking_is_hidden_wherever_the_log_keeps_it():
    inline, apart = (
        {"messages": row["messages"] * 2}
        for row in (reply("<think>Hm.</think>4"), reply("4", thinking="Hm."))
    )
    first, second = episodes_of(inline, apart, template=tokenizer_with(source_of("qwen3")))
    assert [h.token_ids for h in first.histories] == [h.token_ids for h in second.histories]


def test_special_tokens_that_a_log_already_has_are_not_doubled():
    decoded = {
        "messages": [USER | {"content": f"<bos>{QUESTION}"}, reply("Hi.<|eot_id|><eos>\n")["messages"][1]]
    }
    first, second = episodes_of(decoded, reply("Hi."), template=tokenizer_with(source_of("llama3_1")))
    assert first.histories[0].token_ids == second.histories[0].token_ids


@pytest.mark.parametrize(
    "row",
    [
        reply("Hi", weight="0"),
        reply("Hi", loss=False),
        reply("The answer i", finish_reason="length"),
        reply("<think>Let me"),
        reply("Hi") | {"label": False},
        reply("Hi") | {"weight": 0},
    ],
)
def test_a_reply_that_is_unwanted_or_unfinished_is_not_imitated(row):
    assert trained(row) == [None]


def test_an_answer_that_the_dialect_would_rewrite_is_left_out():
    logs = reply("a = 1\nb = 2"), reply("So.\nResult=2")
    assert trained(*logs, template="plain", dialect="line") == [None, ["So.\nResult=2\n"]]


def test_only_the_completion_of_a_prompt_is_trained_on():
    rows = [
        {"prompt": [*reply("No.")["messages"], USER], "completion": reply("Yes.")["messages"][1:]},
        {"prompt": QUESTION, "completion": "Yes."},
    ]
    assert trained(*rows) == [["Yes.<|im_end|>"]] * 2


def test_a_text_and_the_call_that_follows_it_are_one_turn():
    row = log()
    row["messages"].insert(1, {"role": "assistant", "content": "Let me see."})
    ((first, _),) = trained(row)
    assert first.startswith("Let me see.\n<tool_call>")


def test_anthropics_system_text_and_tools_are_shown():
    tool = {
        "name": "double",
        "input_schema": {"type": "object", "properties": {"amount": {"type": "number"}}},
    }
    (episode,) = episodes_of(log(tools=[tool], system=[{"type": "text", "text": "Be brief."}]))
    assert all(part in episode.histories[0].segments[0].text for part in ("Be brief.", '"amount"'))


def test_a_round_trip_through_arrow_changes_no_call():
    schemas = {
        "move": {
            "properties": {"x": {"type": "integer"}, "to": {"properties": {"row": {"type": "integer"}}}}
        },
        "say": {
            "properties": {"x": {"type": "number"}, "lang": {"type": ["string", "null"]}},
            "required": ["lang"],
        },
        "wait": {"properties": {"lang": {"type": ["string", "null"], "default": "en"}}},
    }
    calls = {"move": {"x": 1, "to": {"row": 2}}, "say": {"x": 0.5, "lang": None}, "wait": {}}
    calls |= {"undeclared": {"to": {"column": 3}}}
    tools = json.dumps([{"name": name, "parameters": schema} for name, schema in schemas.items()])
    logs = [reply("", tool_calls=[{"name": n, "arguments": a}]) | {"tools": tools} for n, a in calls.items()]
    padded = pyarrow.Table.from_pylist(logs).to_pylist()
    for (turn,), arguments in zip(trained(*padded), calls.values(), strict=True):
        read = json.loads(turn.split("\n")[1])["arguments"]
        assert json.dumps(read, sort_keys=True) == json.dumps(arguments, sort_keys=True)


@pytest.mark.parametrize("arguments", [{"lang": None}, '{"lang": null, "other": null}'])
def test_a_null_that_the_model_wrote_is_kept(arguments):
    tool = {"name": "say", "parameters": {"properties": {"lang": {"type": ["string", "null"]}}}}
    ((turn,),) = trained(reply("", tool_calls=[{"name": "say", "arguments": arguments}]) | {"tools": [tool]})
    assert turn.count("null") == str(arguments).count(":")


def test_a_model_learns_the_logged_turns(text_model):
    task = Task(tools=[double], data=[{"question": f"Q{n}", "answer": 8} for n in range(20)], prompt="")
    settings = {"use_peft": False, "learning_rate": 1e-2, "warm_start_epochs": 40, "max_steps": 0}
    logs = write(*(log(f"Q{n}") for n in range(20, 28)))
    run = train(
        task, model=text_model, warm_start=logs, eval_episodes=4, max_new_tokens=16, top_k=1, **settings
    )
    assert (run.summary["before"]["mean"], run.summary["after"]["mean"]) == (0, 1)
    assert next(run.episodes("after")).calls[0].result == "8"
