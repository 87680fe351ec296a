import json
from pathlib import Path
from threading import Barrier, Lock

import pytest

from tests.scripts import play_problems
from tests.server import HANG, FakeServer, completion
from text_env import Endpoint, Outcome, Run, Simulation, Task, TextEnvError, tool
from text_env.cli.main import main
from text_env.config.settings import EvalSettings
from text_env.endpoints.endpoint import endpoint_for
from text_env.endpoints.replies import NoReply
from text_env.records.episode import Problem
from text_env.rollout.execution.threads import ThreadPool
from text_env.rollout.players.endpoint import EndpointPlayer

KEY = "sk-a-secret/key-1234"
HELLO = [{"role": "user", "content": "Hello."}]


class Jar(Simulation):
    def start(self, seed):
        self.beans = 0
        return "Put 3 beans in."

    @tool
    def add(self, beans: int) -> str:
        """Add beans."""
        self.beans += beans
        return f"{self.beans} beans"

    @tool
    def sleep(self) -> Outcome:
        return Outcome(new_context="A new day.")

    def finish(self, episode):
        return float(self.beans == 3)


def play(server, native=True, count=1, **settings):
    settings = EvalSettings.from_flat(settings)
    endpoint = endpoint_for(settings.requests, server.url, "big", settings.endpoint.key_variable)
    limit, problems = settings.rollout.max_failures, [Problem("train", seed) for seed in range(count)]
    player = EndpointPlayer(endpoint, settings.sampling, settings.dialect, native, limit)
    episodes = play_problems(Task(simulation=Jar, instructions="Count."), player, problems, settings)
    return episodes[0] if count == 1 else episodes


def test_a_reply_that_is_too_long_to_arrive_in_time_stays_in_the_mean(server):
    server.answer = lambda body: "Well" if body["max_completion_tokens"] == 1 else HANG
    episode = play(server, endpoint_retries=0, endpoint_timeout=1)
    assert (episode.end, episode.score) == ("timeout", 0)


def calculating(body):
    """A served model that is perfect at the calculator task."""
    if (last := body["messages"][-1])["role"] == "tool":
        return f"Result={last['content'].removesuffix('.0')}"
    (schema,) = body["tools"]
    (parameter,) = schema["function"]["parameters"]["properties"]
    arguments = {parameter: last["content"].removeprefix("What is ").strip("?\n ")}
    return completion(None, (schema["function"]["name"], json.dumps(arguments)))


def test_native_calls_run_in_order_and_their_results_go_back_under_their_ids(server):
    calls = ("add", '{"beans": 1}'), ("add", '{"beans": '), ("add", '{"beans": "2"}')
    server.answers(completion("Adding.", *calls, reasoning="Two steps."), "Done.")
    episode = play(server)
    assert (episode.score, episode.end, episode.answer) == (1, "answer", "Done.")
    assert [call.error for call in episode.calls] == [None, "malformed", None]
    assert (episode.turns[0].said, episode.turns[0].thought) == ("Adding.", "Two steps.")
    first, second = server.requests
    assert first["tools"][0]["function"]["parameters"]["properties"] == {"beans": {"type": "integer"}}
    system, user, turn, *results = second["messages"]
    assert (system["content"], user["content"]) == ("Count.", "Put 3 beans in.")
    assert [json.loads(call["function"]["arguments"]) for call in turn["tool_calls"]][1] == {}
    assert [(message["tool_call_id"], message["content"]) for message in results[::2]] == [
        ("id0", "1 beans"),
        ("id2", "3 beans"),
    ]


def test_a_line_is_a_call_only_where_lines_were_asked_for(server):
    line = 'TOOL_CALL: {"tool_name": "add", "arguments": {"beans": 3}}'
    server.answers(line, "Done.")
    assert play(server).calls == []
    server.answers(line, "Done.")
    assert play(server, native=False).score == 1
    assert "tools" not in server.requests[-1]
    assert server.requests[-1]["messages"][-1] == {"role": "user", "content": "TOOL_RESULT: 3 beans"}


def test_a_wiped_context_is_not_sent_again(server):
    server.answers(completion(None, ("sleep", "")), "Done.")
    assert len(play(server).histories) == 2
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["Count.", "A new day."]


@pytest.mark.parametrize(
    ("reply", "end"),
    [
        (completion(""), "no_call"),
        (completion(None), "no_call"),
        (completion("It is", finish="length"), "max_new_tokens"),
    ],
)
def test_an_empty_or_cut_off_turn_is_the_models_mistake_and_no_answer(server, reply, end):
    server.answers(reply)
    episode = play(server)
    assert (episode.end, episode.answer, episode.score) == (end, None, 0)


def test_a_conversation_that_outgrows_the_window_ends_and_is_scored(server):
    server.answers(
        completion(None, ("add", '{"beans": 3}')), (400, "This model's maximum context length is 9")
    )
    episode = play(server)
    assert (episode.end, episode.score) == ("max_length", 1)


@pytest.mark.parametrize("fault", [(429, "Slow down"), (500, "Oops"), HANG], ids=["429", "500", "hang"])
def test_a_passing_fault_is_retried_and_a_lasting_one_leaves_the_episode_unscored(server, fault):
    limits = {"endpoint_retries": 1, "endpoint_timeout": 0.5 if fault is HANG else 60}
    server.answers(fault, "Done.")
    assert play(server, **limits).answer == "Done."
    server.answers(fault)
    episode = play(server, **limits)
    assert episode.score is None
    assert ("in time" if fault is HANG else str(fault[0])) in episode.unscored
    assert len(server.requests) == (6 if fault is HANG else 4)  # A request for one token follows a time-out.


@pytest.mark.parametrize(
    "body", ["", "<html>", "{}", '{"choices": []}', '{"choices": [{"message": 3}]}', "[]"]
)
def test_a_body_that_is_no_completion_is_a_failed_request(server, body):
    server.answers((200, body))
    with pytest.raises(NoReply, match="sent no chat completion"):
        Endpoint(server.url, "big").chat(HELLO)


def test_too_many_failures_in_a_row_stop_the_evaluation(server):
    server.answers((500, "Oops"))
    with pytest.raises(TextEnvError, match=r"failed 3 episodes in a row.*Oops"):
        play(server, count=5, max_failures=3, endpoint_retries=0)


@pytest.mark.parametrize("status", [307, 400, 401, 404])
def test_a_wrong_address_model_or_key_stops_at_once(server, status):
    server.answers((status, "No."))
    with pytest.raises(TextEnvError, match=f"answered {status}: No."):
        play(server)
    assert len(server.requests) == 1


def test_a_server_that_is_down_is_named():
    with FakeServer() as closed:
        pass
    with pytest.raises(TextEnvError, match=f"Cannot reach {closed.url}"):
        play(closed, endpoint_retries=0)


def test_the_thinking_budget_goes_to_a_server_that_takes_it_and_is_dropped_once_for_another(server, caplog):
    play(server, thinking_token_budget=9)
    assert server.requests.pop()["thinking_token_budget"] == 9
    server.answer = lambda body: (
        (422, "Unexpected: thinking_token_budget") if "thinking_token_budget" in body else "Hi."
    )
    assert [e.answer for e in play(server, count=3, thinking_token_budget=9, endpoint_concurrency=1)] == [
        "Hi."
    ] * 3
    assert len(server.requests) == 4
    assert caplog.text.count("Leaving out thinking_token_budget") == 1


def test_requests_overlap_up_to_the_bound(server):
    together, lock, counts = Barrier(3), Lock(), [0]

    def answer(body):
        with lock:
            counts.append(counts[-1] + 1)
        together.wait(30)
        with lock:
            counts.append(counts[-1] - 1)
        return "Hi."

    server.answer = answer
    endpoint = Endpoint(server.url, "big", concurrency=3)
    assert {reply.text for reply in ThreadPool(9).map(endpoint.chat, [HELLO] * 9)} == {"Hi."}
    assert max(counts) == 3


def test_no_key_is_sent_unless_its_variable_is_named(server, monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY":
        monkeypatch.setenv(name, KEY)
    Endpoint(server.url, "big").chat(HELLO)
    assert KEY not in str(server.headers)


def test_the_key_reaches_the_server_and_no_file_or_output(server, monkeypatch, in_tmp, capsys):
    monkeypatch.setenv("MINE", KEY + "\n")
    server.answers((500, f"Bad key {KEY}"), f"Your key is {KEY}")
    flags = (
        "--endpoint_model big --endpoint_key_variable MINE --episodes 2 --endpoint_retries 0 --output_dir out"
    )
    assert main(["eval", "--endpoint", server.url, *flags.split()]) == 0
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    written = "".join(path.read_text() for path in Path("out").rglob("*.*")) + "".join(capsys.readouterr())
    assert "Bad key [key]" in written
    assert KEY not in written


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--endpoint localhost:8000 --endpoint_model big", "of the form http://"),
        (f"--endpoint http://127.0.0.1:1/v1?key={KEY} --endpoint_model big", "no password and no query"),
        ("--endpoint http://me:pw@127.0.0.1:1/v1 --endpoint_model big", "no password and no query"),
        (
            f"--endpoint http://127.0.0.1:1/v1 --endpoint_model big --endpoint_key_variable {KEY}",
            "not its value",
        ),
        ("--model_name_or_path small --endpoint_model big", "needs endpoint"),
        ("--endpoint http://127.0.0.1:1/v1 --endpoint_model big --policy expert", "only one of"),
    ],
)
def test_a_wrong_flag_is_named_and_no_secret_repeated(flags, cause, capsys):
    assert main(["eval", *flags.split()]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert KEY not in message


def test_a_served_models_episodes_are_stored_viewed_and_imitated(server, text_model, in_tmp, capsys):
    server.answer = calculating
    flags = "--endpoint_model big --episodes 6 --eval_split train --output_dir big --json --against expert"
    assert main(["eval", "--endpoint", server.url, *flags.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["mean"], result["difference"]["mean"]) == (1, 0)
    assert main(["view", "big", "--step", "eval", "--episode", "1"]) == 0
    assert "SimpleCalculatorTool({" in capsys.readouterr().out
    assert main(["view", "big", "--html", "big.html"]) == 0

    flags = "--warm_start big --max_steps 0 --eval_episodes 0 --output_dir small --model_name_or_path"
    assert main(["train", *flags.split(), text_model]) == 0
    assert "<request><SimpleCalculatorTool>" in capsys.readouterr().out
    learnt = Run.open("small").summary["warm_start"]
    assert (learnt["episodes"], learnt["score"], len(server.requests)) == (6, 1, 12)


def test_a_reply_that_the_server_gave_up_on_is_not_scored(server):
    server.answers(completion("It", finish="abort"))
    assert play(server).score is None


def test_thinking_that_the_template_opened_is_no_answer_and_parts_are_joined(server):
    server.answers(completion([{"type": "text", "text": "Three?</think>"}, {"type": "text", "text": "No."}]))
    turn = play(server).turns[0]
    assert (turn.thought, turn.said) == ("Three?", "No.")


def test_a_reply_is_still_asked_for_where_only_its_allowance_does_not_fit(server):
    server.answer = lambda body: (400, "maximum context length") if "max_completion_tokens" in body else "Hi."
    assert play(server).answer == "Hi."


def test_the_named_key_alone_is_sent_and_is_masked_however_it_is_escaped(server, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer other\nX-Secret: other")
    server.answers((401, KEY.replace("/", "\\u002F") + " " + KEY.replace("/", "\\/")))
    with pytest.raises(TextEnvError, match=r"401: \[key\] \[key\] Check"):
        Endpoint(server.url, "big", key_variable="MINE").chat(HELLO)
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert "other" not in str(server.headers)


def test_a_server_with_one_model_needs_no_name_and_one_with_more_lists_them(server, capsys):
    command = ["eval", "--task", "calculator", "--endpoint", server.url, "--episodes", "2", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["player"] == server.requests[0]["model"] == "served"
    server.models = ["small", "large"]
    assert main(command) == 2
    assert "serves 2 models: small, large. Name the model" in capsys.readouterr().err


def test_an_endpoint_in_a_file_is_as_one_in_a_flag_and_gives_way_to_another_player(server, in_tmp):
    Path("served.yaml").write_text(
        f"task: calculator\nendpoint: {server.url}\ndialect: line\neval_episodes: 2"
    )
    assert main(["eval", "--config", "served.yaml", "--policy", "expert"]) == 0
    assert not server.requests
    assert main(["eval", "--config", "served.yaml"]) == 0
    assert (server.requests[0]["max_completion_tokens"], "tools" in server.requests[0]) == (4096, False)
    assert main(["eval", "--config", "served.yaml", "--task", "hospital"]) == 0
    assert server.requests[-1]["max_completion_tokens"] == 4096


@pytest.mark.parametrize(("budget", "default", "limit"), [(2000, 8000, 8000), (100, 200, 4196)])
def test_a_served_turn_has_room_beside_the_tasks_thinking_budget(server, in_tmp, budget, default, limit):
    defaults = {"thinking_token_budget": budget, "max_new_tokens": default}
    Path("deep.py").write_text(
        f"from tests import tiny\ntask = tiny.Task(simulation=tiny.Guess, defaults={defaults})"
    )
    assert main(["eval", "--task", "deep.py", "--endpoint", server.url, "--episodes", "2"]) == 0
    assert server.requests[0]["max_completion_tokens"] == limit
