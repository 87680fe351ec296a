"""No client can hold up the server, or be left without an answer."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPResponse
from queue import SimpleQueue
from threading import Event
from urllib.parse import urlsplit

import openai
import pytest

from tests.programs import ask, reciting, user
from tests.serving import served
from text_env.server import connections, http
from text_env.server.prompts import Prompter
from text_env.server.requests import ApiError, read_request
from text_env.tasks.programs import LLM
from text_env.tasks.tools import schema

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9000\r\n\r\n"


def with_tool(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return json.dumps({"messages": [user("Hi.")], "tools": [tool]}).encode()


def reference(number):
    return {"$ref": f"#/$defs/{number}"}


def chained(link, count):
    definitions = {str(n): link(reference(n + 1)) for n in range(count)} | {str(count): {"type": "string"}}
    return {"properties": {"a": reference(0)}, "$defs": definitions}


EITHER = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(26)]
FIELDS = [f"p{n}" for n in range(60)]
TOO_COMPLEX = {
    "combinations": {"allOf": EITHER},
    "combinations in a parameter": {"properties": {"a": {"allOf": EITHER}}},
    "references that fan out": chained(lambda later: {"anyOf": [later, later]}, 40),
    "references that lead nowhere": {
        "anyOf": [reference(0)],
        "$defs": {str(n): {"anyOf": list(map(reference, range(14)))} for n in range(14)},
    },
    "a long chain": chained(lambda later: later, 2000),
    "nested arrays": chained(lambda later: {"items": later, "minItems": 64}, 6),
    "nested objects": chained(
        lambda later: {"properties": dict.fromkeys(FIELDS, later), "required": FIELDS}, 6
    ),
    "a repeated enum": {
        "properties": dict.fromkeys(FIELDS, reference(0)),
        "$defs": {"0": {"enum": ["x" * 99999]}},
    },
}


@pytest.mark.parametrize("name", TOO_COMPLEX)
def test_a_schema_that_expands_without_end_is_refused(name, monkeypatch):
    monkeypatch.setattr(schema, "_MAX_STEPS", 10_000)
    with pytest.raises(ApiError, match=r"tools cannot be used.*too complex"):
        read_request(with_tool(TOO_COMPLEX[name]))


def test_large_and_recursive_schemas_are_accepted():
    tree = {"properties": {"children": {"items": reference(0)}, "parent": {"anyOf": [reference(0), {}]}}}
    properties = {name: {"type": ["string", "null"], "description": "Text. " * 20} for name in FIELDS[:20]}
    parameters = {
        "properties": properties | {"tree": reference(0)},
        "$defs": {"0": tree},
        "allOf": EITHER[:2],
    }
    tools = [{"name": f"f{n}", "parameters": parameters} for n in range(128)]
    tools.append({"name": "pick", "parameters": {"properties": {"a": {"enum": list(range(20_000))}}}})
    assert len(read_request(json.dumps({"messages": [user("Hi.")], "tools": tools}).encode()).tools) == 129


@pytest.mark.parametrize("depth", [101, 5000])
def test_deep_nesting_is_refused_as_such(depth):
    with pytest.raises(ApiError, match="nested too deeply"):
        read_request(b'{"metadata": %s}' % (b"[" * depth + b"]" * depth))


def test_a_call_that_the_model_has_nested_deeply_can_be_sent_back():
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a":' * 200 + "1" + "}" * 200}}
    messages = [user("Hi."), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    assert len(read_request(json.dumps({"messages": messages}).encode()).keys) == 4


@pytest.mark.parametrize(("owner", "name"), [(http, "read_request"), (Prompter, "prompt")])
def test_a_request_that_is_slow_to_read_or_to_write_as_a_prompt_holds_up_no_other(owner, name, monkeypatch):
    original, has_begun, may_end = getattr(owner, name), Event(), Event()

    def slow_at_first(*arguments):
        if not has_begun.is_set():
            has_begun.set()
            assert may_end.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, slow_at_first)
    with served(reciting("Hello.")) as llm, ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, llm, "First.")
        has_begun.wait()
        assert ask(llm, "Second.").choices[0].message.content == "Hello."
        assert not slow.done()
        may_end.set()
        assert slow.result().choices[0].message.content == "Hello."


def sending(url, data):
    address = urlsplit(url)
    (client := socket.create_connection((address.hostname, address.port), 60)).sendall(data)
    return client


def refusal(client):
    with closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.load(response)["error"]["code"]


@pytest.mark.parametrize("data", [b"", HEAD[:30], HEAD + b"{"], ids=["nothing", "headers", "body"])
def test_a_stalled_upload_is_dropped(data, monkeypatch):
    monkeypatch.setattr(connections, "_SILENT_SECONDS", 0.2)
    with served(reciting("Hello.")) as llm, sending(llm.base_url, data) as client:
        assert refusal(client) == (408, "request_timeout")
        assert client.recv(1) == b""


def test_stalled_uploads_give_way_to_a_new_request(monkeypatch):
    monkeypatch.setattr(http, "_MIN_UPLOAD_BYTES", 0)
    with served(reciting("Hello.")) as llm, ExitStack() as stack:
        stalled = [stack.enter_context(sending(llm.base_url, HEAD + b" " * 8999)) for _ in range(4)]
        ask(llm, "Hi.")  # The fifth connection is one too many.
        assert ask(llm, "Hi.").choices[0].message.content == "Hello."
        assert refusal(stalled[0]) == (429, "overloaded")


def test_a_server_that_closes_refuses_every_open_request():
    jobs = SimpleQueue()
    server = http.Server(lambda key: jobs.put, "mine", "127.0.0.1", 0, 10_000)
    with ThreadPoolExecutor() as pool, sending(server.url, HEAD) as uploading:
        waiting = pool.submit(ask, LLM(server.url, "none", "mine"), "Hi.")
        jobs.get(timeout=60)
        server.close()
        assert refusal(uploading) == (503, "shutting_down")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            waiting.result()
