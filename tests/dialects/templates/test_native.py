"""Calls as each format's maker allows a model to write them, which is more than its template writes."""

import json
from functools import cache

import pytest

from tests.dialects.templates.families import play, source_of, tokenizer_with
from tests.dialects.templates.formats import dialect_of as plain_dialect, served_reply
from tests.dialects.test_chat import ADD, TASK, TOOLS, Desk
from text_env import Call, Task
from text_env.dialects.chat import Chat
from text_env.dialects.codec import Codec
from text_env.dialects.dialect import ParsedTurn
from text_env.dialects.served import Served
from text_env.dialects.stopping import TurnStopCondition
from text_env.dialects.thinking import Thinking
from text_env.dialects.tools.arguments import named
from text_env.records.episode import Turn
from text_env.server.replies import complete_turn
from text_env.server.requests import read_request

WITH_IDS = (
    "{% if tools %}[INST]{{ tools | tojson }}[/INST]{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}<|end|>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}={{ m.content }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
ID_FORMATS = {
    "tagged_id": f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}",
    "counter": f"<|call|>functions.{NAME}:{{{{ loop.index0 }}}}<|with|>{ARGUMENTS}<|done|>",
    "name_in_id": f"<|call|>{{{{ c.id }}}}<|with|>{ARGUMENTS}<|done|>",
    "json_id": f'[TOOL_CALLS][{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}]',
}
ONE_OF_EACH = [
    *["qwen3", "qwen3_5_think", "glm4_7", "deepseekv3", "deepseekv4_1_flash", "gemma4", "lfm2_2_5"],
    *["olmo3_think", "mistral_medium_3_5", "llama3_1", "smollm2"],
]


def tokenizer_of(name):
    return tokenizer_with(
        WITH_IDS.replace("CALL", ID_FORMATS[name]) if name in ID_FORMATS else source_of(name)
    )


@cache
def dialect_of(name):
    return (
        plain_dialect(name) if name in ("line", "request_call") else Chat(tokenizer_of(name), Thinking(), {})
    )


def read(name, turn):
    calls = dialect_of(name).read(turn, TOOLS).calls
    return [call.error or Call(call.name, named(TOOLS[call.name], call.arguments)) for call in calls]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "line", "request_call"])
@pytest.mark.parametrize("form", ["a{start}b{end}c", "a{start}b", "a{end}b"])
def test_thinking_markers_in_an_argument_are_data(name, form):
    dialect = dialect_of(name)
    call = Call("echo", {"text": form.format(start=dialect.thinking.start, end=dialect.thinking.end)})
    turn = dialect.write(ParsedTurn([Call("echo", {"text": "TEXT"})], thought="Hm."), TOOLS)
    turn = turn.replace("TEXT", call.arguments["text"])
    assert (read(name, turn), dialect.read(turn, TOOLS).thought) == ([call], "Hm.")
    tokenizer = tokenizer_of("qwen3" if name in ("line", "request_call") else name)
    condition = TurnStopCondition(dialect, Codec(tokenizer))
    stops = [condition.should_stop(token) for token in tokenizer.encode(turn)]
    assert not condition.is_thinking
    assert not any(stops[:-2])


@pytest.mark.parametrize("text", ["a</think>b", "a<think>b</think>c"])
def test_thinking_markers_in_a_served_models_line_are_data(text):
    line = "TOOL_CALL: " + json.dumps({"tool_name": "echo", "arguments": {"text": text}})
    parsed = Served(False, Thinking()).parse_reply(served_reply(line), TOOLS)[1]
    assert (parsed.calls, parsed.thought) == ([Call("echo", {"text": text})], "")


@pytest.mark.parametrize("name", ONE_OF_EACH[:-2])
def test_a_calls_own_tags_in_an_argument_are_data(name):
    dialect = dialect_of(name)
    text = f"{dialect.native._opening}a{dialect.native._closing}{dialect.thinking.start}b"
    turn = dialect.write(ParsedTurn([Call("echo", {"text": "TEXT"}), ADD]), TOOLS).replace("TEXT", text)
    assert read(name, turn) == [Call("echo", {"text": text}), ADD]


def test_thinking_between_calls_is_still_thinking():
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    assert read("qwen3", f"{call}<think>{call}</think>{call}<|im_end|>") == [ADD, ADD]


def test_an_answer_may_mention_the_marker():
    parsed = dialect_of("qwen3").read("<think>Hm.</think>Drop the <think> tag.<|im_end|>", TOOLS)
    assert (parsed.answer, parsed.thought) == ("Drop the <think> tag.", "Hm.")


@pytest.mark.parametrize(
    ("name", "call", "ids"),
    [
        ("tagged_id", "[TOOL_CALLS]add[CALL_ID]{id}[ARGS]{json}", ["k3Tq9Zb1x", "a00000001"]),
        ("counter", "<|call|>{id}<|with|>{json}<|done|>", ["functions.add:9", "functions.add:10"]),
        ("name_in_id", "<|call|>{id}<|with|>{json}<|done|>", ["functions.add:9", "functions.add:10"]),
        ("json_id", '[TOOL_CALLS][{{"name":"add","arguments":{json},"id":"{id}"}}]', ["k3Tq9Zb1x", "b"]),
    ],
)
def test_a_call_is_read_whatever_its_id_and_its_result_has_that_id(name, call, ids):
    turn = "".join(call.format(id=given, json=json.dumps({"a": n})) for n, given in enumerate(ids))
    episode = play(TASK, [turn + "<|end|>", ADD], tokenizer_of(name))
    assert [call.result for call in episode.calls] == ["0", "1", "5"]
    results = "".join(f"[TOOL_RESULTS]{given}={n}[/TOOL_RESULTS]" for n, given in enumerate(ids))
    assert episode.histories[0].segments[2].text == results


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("tagged_id", '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}', ADD),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3} Then I fill in {sum}.', ADD),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 2}, "b": 3}', "malformed"),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 2} add[ARGS]{"a": 3}', "malformed"),
        ("json_id", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 2, "b": 3}}] One moment.', ADD),
        ("gptoss", ' to=functions.add<|channel|>analysis<|message|>{"a": 2, "b": 3}<|call|>', ADD),
        ("llama3_1", '{"parameters": {"a": 2, "b": 3}, "name": "add"}', ADD),
        ("llama3_1", 'Given {"name": "Ada"}, I add. {"name": "add", "parameters": {"a": 2, "b": 3}}', ADD),
        ("llama3_1", '{"name": "add", "a": 2, "b": 3}', "malformed"),
        ("llama3_1", "<|python_tag|>print(2 + 3)", "malformed"),
        ("llama3_1", "<|python_tag|>add.call(a=2, b=3)", ADD),
        ("llama3_1", '<function=add>{"a": 2, "b": 3}</function>', ADD),
        ("llama3_2", "[add(a=2, b=3)]", ADD),
        ("llama3_2", "[add(a=2), add(a=3)]", "malformed"),
    ],
)
def test_spellings_that_the_template_does_not_write(name, turn, expected):
    end = "" if turn.endswith("<|call|>") else dialect_of(name).template.end
    assert read(name, turn + end) == [expected]


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Ada", "age": 30}',
        '{"name": "Ada"}',
        '{"type": "cat", "age": 3}',
        '{"name": "Llama", "parameters": "8B"}',
        '{"name": "ResNet", "parameters": {"layers": 50}, "year": 2015}',
        '{"models": [{"name": "a", "parameters": {}}]}',
        '{"name": "Ada", "age": }',
        "[max(1, 2)]",
    ],
)
def test_llama_3_may_answer_in_json(answer):
    assert dialect_of("llama3_1").read(f"{answer}<|eot_id|>", TOOLS).answer == answer


def test_a_python_call_may_use_any_spelling_of_a_literal():
    turn = "<function_calls>f(a=(1, .5), b=(1,), c=(2), d='''x\n'y''', e=1_000)</function_calls><|im_end|>"
    (call,) = dialect_of("olmo3_instruct").read(turn, TOOLS).calls
    assert call.arguments == {"a": [1, 0.5], "b": [1], "c": 2, "d": "x\n'y", "e": 1000}


@pytest.mark.parametrize("value", [5, "5", None, "null", [1], "[1]"])
def test_deepseeks_xml_says_itself_whether_a_value_is_a_string(value):
    dialect, call = dialect_of("deepseekv4_1_flash"), Call("untyped", {"value": value})
    assert dialect.read(dialect.write(ParsedTurn([call]), {}), {}).calls == [call]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "deepseek_r1_distill", "gptoss"])
def test_the_text_before_a_call_is_written_even_if_the_template_has_no_place_for_it(name):
    dialect = dialect_of(name)
    parsed = ParsedTurn([ADD], said="Let me add.", thought="Hm.")
    assert dialect.read(dialect.write(parsed, TOOLS), TOOLS) == parsed


@pytest.mark.parametrize(
    ("after", "reason", "content"),
    [
        ("<|im_end|>", "tool_calls", ""),
        ("", "length", ""),
        ('<tool_call>{"name": "ad', "length", '{"name": "ad'),
        ("<tool_call>add(1)</tool_call><|im_end|>", "tool_calls", "add(1)"),
    ],
)
def test_a_client_can_tell_that_a_later_call_was_lost(after, reason, content):
    body = {"messages": [{"role": "user", "content": "Add."}], "tools": [{"name": "add"}]}
    request, dialect = read_request(json.dumps(body).encode()), dialect_of("qwen3")
    text = '<tool_call>{"name": "add", "arguments": {}}</tool_call>' + after
    turn = Turn(0, 0, text, ending=dialect.ending_of(text))
    complete_turn(turn, dialect.read(text, request.tools), dialect, request)
    assert (turn.calls[0].name, turn.finish_reason, turn.said) == ("add", reason, content)


def test_a_tasks_prompt_does_not_add_a_second_bos_to_the_templates():
    task = Task(simulation=Desk, prompt="<bos>Be brief.")
    text = play(task, [], tokenizer_of("llama3_1")).histories[0].text
    assert (text.count("<bos>"), "Be brief." in text) == (1, True)
