import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from tests import chat, games, programs, resumable, tiny
from tests.programs import CALL, DOUBLE, ask, client, converse, reciting, user
from tests.scripts import play_problems
from tests.serving import SCHEMA, TASK, double, served, serving
from text_env import Problem, evaluate, train
from text_env.cli.main import main
from text_env.inference.stored import StoredTask
from text_env.tasks.programs import LLM

pytestmark = pytest.mark.usefixtures("in_tmp")


TURNS = {
    ("chat", "qwen2_5"): (CALL.replace("   ", " "), "Result=8"),
    ("line", "qwen2_5"): ('TOOL_CALL: {"tool_name": "double", "arguments": {"number": 4}}', "Result=8"),
    ("line", "plain"): ('TOOL_CALL: {"tool_name": "double", "arguments": {"number": 4}}\n', "Result=8\n"),
    ("request_call", "plain"): ("<request><double>4<call>", "Result=8<submit>"),
}


@pytest.mark.parametrize(("dialect", "family"), TURNS)
def test_standard_calls_get_the_prompts_of_training_in_every_dialect(dialect, family):
    def new_player():
        return reciting(
            lambda prompt: TURNS[dialect, family]["8" in prompt.partition("Double 4.")[2]], family
        )

    def prompts(player):
        return [request.prompt_ids for (request,) in player.engine.batches]

    (episode,) = play_problems(TASK, trained := new_player(), [Problem("train", 0)], dialect=dialect)
    with served(player := new_player(), dialect) as llm:
        assert converse(llm, "Double 4.", SCHEMA, double) == ("Result=8", 1)
    assert (prompts(player), episode.score) == (prompts(trained), 1)

    # A server that has not seen the conversation writes the same text. It also drops repeated instructions.
    call = {"id": "a", "type": "function", "function": {"name": "double", "arguments": '{"number": 4}'}}
    messages = [{"role": "system", "content": "Use the tool."}, user("Double 4.")]
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "8"},
    ]
    with served(fresh := new_player(), dialect) as llm:
        ask(llm, messages, tools=[SCHEMA])
    assert fresh.tokenizer.decode(prompts(fresh)[0]) == fresh.tokenizer.decode(prompts(trained)[1])


LONG = "This sentence is long enough to be streamed in several parts, which join up."


@pytest.mark.parametrize(
    ("dialect", "family", "text"),
    [
        ("chat", "qwen3", f"<think>\n{LONG}\n</think>\n\n{LONG}\n{CALL}"),
        ("chat", "qwen3_5_think", f"{LONG}\n</think>\n\n{LONG} STOP here"),
        ("chat", "qwen2_5", f"{LONG} <tool_call>broken"),
        ("chat", "llama3_1", f'{LONG} {{"name": "double", "parameters": {{"number": 4}}}}'),
        ("chat", "smollm2", f'{LONG}\nTOOL_CALL: {{"tool_name": "double", "arguments": {{"number": 4}}}}'),
        ("request_call", "plain", f" {LONG}<request><double>4<call>"),
        ("request_call", "plain", f"{LONG}<submit>"),
    ],
    ids=lambda value: value[-14:],
)
def test_a_stream_adds_up_to_the_whole_reply(dialect, family, text):
    options = {"tools": [DOUBLE], "stop": "STOP", "max_tokens": 300}
    with served(reciting(text, family), dialect) as llm:
        whole = ask(llm, "Go.", **options).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in ask(llm, "Go.", stream=True, **options)]
    assert whole.content.startswith(LONG)
    assert len(parts := [delta.content for delta in deltas if delta.content]) > 5
    assert "".join(parts) == whole.content
    thoughts = [getattr(message, "reasoning_content", "") for message in (whole, *deltas)]
    assert thoughts[0] == "".join(thoughts[1:]) == LONG * ("think>" in text)
    assert [c.function.name for d in deltas for c in d.tool_calls or ()] == ["double"] * ("double" in text)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "code"),
    [
        ("chat/completions", b"{", {}, 400, "invalid_json"),
        ("chat/completions", b"[" * 5000, {}, 400, "invalid_json"),
        ("chat/completions", b'{"messages": [{"role": "tool", "content": ""}]}', {}, 400, "invalid_value"),
        ("chat/completions", b"", {"Content-Length": "9000000000"}, 413, "request_too_large"),
        ("chat/completions", [b" " * 6000] * 2, {}, 413, "request_too_large"),
        ("chat/completions", b"{}", {"Origin": "https://example.org"}, 403, "forbidden"),
        ("chat/completions", b"{}", {"Host": "example.org"}, 403, "forbidden"),
        ("embeddings", b"{}", {}, 404, "unknown_url"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_request_gets_an_error_and_the_server_goes_on(path, body, headers, status, code):
    with served(reciting("Hello.")) as llm, closing(HTTPConnection(urlsplit(llm.base_url).netloc)) as http:
        http.request("POST", f"/v1/{path}", body, headers)
        response = http.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (status, code)
        assert ask(llm, "Hi.").choices[0].message.content == "Hello."


def test_no_request_ends_the_server():
    def with_schema(**keywords):
        parameters = {"properties": {"number": {"type": "string", **keywords}}, "required": None}
        return {"tools": [{"function": {"name": "double", "parameters": parameters}}], "temperature": 1e-40}

    player = reciting(lambda prompt: 1 / 0 if "Fail." in prompt else CALL)
    with served(player) as llm:
        with pytest.raises(openai.InternalServerError):
            ask(llm, "Fail.")
        with pytest.raises(openai.BadRequestError):
            ask(llm, "Go.", **with_schema(enum=5))
        assert ask(llm, "Go.", **with_schema(enum=None)).choices[0].message.tool_calls
    assert player.engine.batches[-1][0].sampling.temperature == 0


def test_concurrent_requests_get_the_replies_that_they_get_alone():
    model = tiny.save("model", "qwen3", chat.tokenizer("qwen3"))
    run = train(TASK, model=model, dialect="chat", max_steps=1, eval_episodes=0, max_new_tokens=6)

    def reply(seed):
        return ask(llm, "word " * (seed % 5 + 1), seed=seed).choices[0].message.content

    with serving(*StoredTask.open(run, None).load((), {})[:2]) as llm, ThreadPoolExecutor(10) as pool:
        together = list(pool.map(reply, range(10)))
        assert together == list(map(reply, range(10)))
        assert len(set(together)) == 10
        assert len({ask(llm, "Hi.", temperature=0).choices[0].message.content for _ in range(2)}) == 1


@pytest.mark.long
def test_the_command_serves_a_run_to_its_program(toy_model):
    imitation = {"warm_start": "peeking", "warm_start_episodes": 64, "max_steps": 0, "eval_episodes": 0}
    calling = train(resumable.task, model=toy_model, **imitation).final
    run = train(programs.task, model=calling, max_steps=1, output_dir="mine")
    command = [sys.executable, "-m", "text_env", "serve", "mine", "--port", "0"]
    environment = os.environ | {"TEXT_ENV_API_KEY": "a-long-secret"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(
                word for word in process.stdout.readline().split() if word.startswith("http://127.0.0.1:")
            )
            assert [model.id for model in client(LLM(url, "a-long-secret", "")).models.list()] == ["mine"]
            with pytest.raises(openai.AuthenticationError):
                ask(LLM(url, "wrong", "mine"), "Guess.")
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("KEY", "a-long-secret")
                settings = {"task": programs.task, "temperature": 0, "max_new_tokens": 1, "episodes": 4}
                evaluate(endpoint=url, endpoint_key_variable="KEY", output_dir="served", **settings)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    evaluate(run, output_dir="local", **settings)
    through_server, local = (
        [(e.score, [(t.said, t.calls) for t in e.turns]) for e in run.open(name).episodes("eval")]
        for name in ("served", "local")
    )
    assert through_server == local
    assert any(calls for _, turns in local for _, calls in turns)


def test_a_served_model_is_held_to_the_schemas_of_its_clients_tools(tmp_path):
    run = train(games.task, model=games.save_model(tmp_path / "model"), constrain="required", max_steps=1)
    runner, task, _ = StoredTask.open(run, None).load((), {"max_new_tokens": 60})
    colour = {"properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
    odd = {"properties": {"colours": {"type": "array", "uniqueItems": True}}}

    def reply(parameters):
        tools = [{"type": "function", "function": {"name": "paint", "parameters": parameters}}]
        return client(llm).chat.completions.create(model=llm.model, messages=[user("Go.")], tools=tools)

    with serving(runner, task) as llm:
        (call,) = reply(colour).choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["colour"] in ("red", "blue")
        with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
            reply(odd)


def test_another_address_needs_a_key(monkeypatch, capsys):
    monkeypatch.delenv("TEXT_ENV_API_KEY", raising=False)
    assert main(["serve", "run", "--host", "0.0.0.0"]) == 2
    assert "set an API key in TEXT_ENV_API_KEY" in capsys.readouterr().err
