"""A served player against the habits of real services, which a fake server imitates."""

import json
import time
from types import SimpleNamespace

import pytest

from tests.rollout.players.test_endpoint import HELLO, play
from tests.server import completion, error, reasoning_model
from text_env import Endpoint, TextEnvError
from text_env.cli.main import main

ADD = "add", '{"beans": 3}'


def is_first_turn(body):
    return len(body["messages"]) == 2


def test_the_token_limit_is_sent_under_the_name_that_ollama_reads(server):
    play(server, max_new_tokens=9)
    assert server.requests[0]["max_tokens"] == 9


@pytest.mark.parametrize(
    ("rejected", "complaint"),
    [
        ("max_tokens", "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported."),
        ("max_tokens", "max_tokens and max_completion_tokens cannot be set at the same time"),
        ("max_tokens", "Unsupported parameter: 'max_tokens'"),
        ("max_completion_tokens", "('body', 'max_completion_tokens'): Extra inputs are not permitted"),
    ],
)
def test_a_rejected_name_of_the_token_limit_is_left_out_and_the_other_stays(server, rejected, complaint):
    server.answer = lambda body: error(400, complaint) if rejected in body else "Hi."
    episodes = play(server, count=2, max_new_tokens=9, endpoint_concurrency=1)
    assert [episode.answer for episode in episodes] == ["Hi."] * 2
    limits = [[value for key, value in body.items() if key.startswith("max_")] for body in server.requests]
    assert limits == [[9, 9], [9], [9]]


@pytest.mark.parametrize(
    "complaint", ["Invalid max_tokens value", "max_tokens or max_completion_tokens is too large"]
)
def test_a_token_limit_that_is_too_high_is_an_error(server, complaint):
    server.answer = lambda body: (
        error(400, complaint) if any(key in complaint for key in body if key.startswith("max_")) else "Hi."
    )
    with pytest.raises(TextEnvError, match=complaint):
        play(server)


def test_a_reasoning_model_plays_with_default_sampling_and_refuses_any_other(server):
    server.answer = reasoning_model("Hi.")
    assert play(server).answer == "Hi."
    for name, value in ("temperature", 0.0), ("top_p", 0.5):
        with pytest.raises(TextEnvError, match=f"does not accept {name}={value}, set {name} to its default"):
            play(server, **{name: value})


def test_a_default_that_was_left_out_does_not_hide_a_later_value(server):
    server.answer, endpoint = reasoning_model("Hi."), Endpoint(server.url, "big")
    assert endpoint.chat(HELLO, top_p=1).text == "Hi."
    with pytest.raises(TextEnvError, match=r"top_p=0\.5"):
        endpoint.chat(HELLO, top_p=0.5)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"reasoning_content": "Three."},
        {"reasoning_content": ""},
        {"reasoning": "Three.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]},
        {"extra_content": {"google": {"thought_signature": "a"}}},
    ],
)
def test_reasoning_and_signatures_go_back_as_they_came(server, fields):
    reply = completion("", ADD, ADD, **fields)
    message = reply["choices"][0]["message"]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "b"}}
    server.answers(reply, reply, "Done.")
    play(server)
    assert [m for m in server.requests[-1]["messages"] if m["role"] == "assistant"] == [message] * 2


@pytest.mark.parametrize(("complaint", "score"), [("is unsupported", 1), ("is missing at index 4", None)])
def test_reasoning_is_left_out_only_if_the_server_does_not_support_it(server, complaint, score):
    def answer(body):
        if is_first_turn(body):
            return completion(None, ADD, reasoning="Three.")
        return error(400, f"'reasoning' {complaint}") if "reasoning" in body["messages"][2] else "Done."

    server.answer = answer
    assert play(server).score == score


@pytest.mark.parametrize("batch", [1, 2, 32])
def test_episodes_that_all_fail_at_their_second_request_stop_the_evaluation(server, batch):
    server.answer = lambda body: completion(None, ADD) if is_first_turn(body) else (500, "Oops")
    with pytest.raises(TextEnvError, match="failed 3 episodes in a row"):
        play(server, count=4, max_failures=3, endpoint_retries=0, rollout_batch_size=batch)


def test_an_episode_that_ends_well_resets_the_count_of_failures(server):
    server.answers((500, "Oops"), completion(None, ADD), "Done.", (500, "Oops"))
    episodes = play(server, count=3, max_failures=2, endpoint_retries=0, rollout_batch_size=1)
    assert [episode.score for episode in episodes] == [None, 1, None]


@pytest.mark.parametrize(
    ("fault", "written"),
    [
        (
            error(500, "error parsing tool call: raw='{context length', err=invalid character"),
            "{context length",
        ),
        ((500, json.dumps({"error": "XML syntax error on line 7: unexpected EOF"})), ""),
        (error(500, "failed to parse JSON: unexpected end of JSON input"), ""),
        (error(500, "invalid character ']' after object key:value pair"), ""),
        (error(500, "Failed to parse input at pos 0: <tool_call>\n<"), "<tool_call>\n<"),
        (error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="add("), "add("),
    ],
)
def test_a_call_that_the_server_cannot_parse_is_the_models_mistake(server, fault, written):
    server.answers(fault, completion(None, ADD), "Done.")
    episode = play(server)
    assert ([call.error for call in episode.calls], episode.score) == (["malformed", None], 1)
    turn, result = server.requests[1]["messages"][2:]
    assert turn["content"] == episode.turns[0].text == written
    assert "Malformed call" in result["content"]


@pytest.mark.parametrize("native", [True, False])
def test_a_model_whose_calls_never_parse_scores_zero_and_gets_no_retries(server, native):
    server.answers(error(500, "error parsing tool call: raw='{', err=unexpected end of JSON input"))
    episode = play(server, native, max_turns=2, max_failures=1)
    assert (episode.score, episode.end, len(server.requests)) == (0, "max_turns", 2)


@pytest.mark.parametrize(
    "cause", ["llama runner process has terminated", "invalid character '<' looking for beginning of value"]
)
def test_another_500_is_still_the_servers_fault(server, cause):
    server.answers(error(500, cause))
    assert play(server, endpoint_retries=0).score is None


def test_a_long_retry_after_is_announced_once_before_the_wait(server, monkeypatch, caplog):
    waits = []
    clock = vars(time) | {"sleep": lambda seconds: waits.append((round(seconds), len(caplog.records)))}
    monkeypatch.setattr("openai._base_client.time", SimpleNamespace(**clock))
    busy = 429, "Slow down", {"Retry-After": "90"}
    server.answers((429, "Slow down"), busy, busy, "Hi.")
    assert play(server).answer == "Hi."
    assert waits == [(0, 0), (90, 1), (90, 1)]
    assert "Waiting 90 seconds" in caplog.text


def test_a_retry_after_that_is_too_long_to_obey_is_named_in_the_failure(server):
    server.answers((429, "Slow down", {"Retry-After": "3600"}))
    assert "Retry-After: 3600" in play(server).unscored


@pytest.mark.parametrize("name", ["[/INST]-tuned", "[red]m", "m\x1b]0;TITLE\x07"])
def test_a_served_models_name_stays_text_in_the_progress_bar(server, name, monkeypatch, capsys):
    for variable, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(variable, value)
    server.models = [name]
    assert main(["eval", "--endpoint", server.url, "--episodes", "2"]) == 0
    shown = "".join(capsys.readouterr())
    assert "━" in shown
    assert f"Evaluating {name.partition(chr(27))[0]}" in shown
    assert "\x1b]0;" not in shown
