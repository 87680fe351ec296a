import asyncio
import sqlite3
import sys
import threading

import pytest
from hypothesis import given, strategies as st

from tests.scripts import call, play, play_seeded, saying, with_tools
from text_env import Outcome, Simulation, Task, TextEnvError, Unscored, tool
from text_env.records.episode import Problem


def echo(text):
    return text


def add(a: int, b: int) -> int:
    return a + b


def fail(text):
    raise TimeoutError(text)


def leave(text):
    sys.exit(3)


def power(exponent: int):
    return 10**exponent


class Ledger(Simulation):
    def start(self, seed):
        return "Begin."

    @tool
    def earn(self, amount: float):
        return Outcome("Paid.", reward={"wage": amount})

    @tool
    def sleep(self):
        return Outcome("Good night.", new_context="A new day.")

    @tool
    def retire(self):
        return Outcome("Bye.", done=True)

    def secret(self):
        raise AssertionError("not a tool")

    def finish(self, episode):
        episode.metrics["turns"] = len(episode.turns)
        return {"pension": 0.5}


def ledger(**methods):
    return Task(simulation=type("Ledger", (Ledger,), methods), prompt="Rules. ")


def test_a_call_is_answered_and_an_answer_is_scored():
    episode = play(with_tools(add), call("add", '{"a": "3", "b": -2}'), "Result=1<submit>")
    (history,) = episode.histories
    assert [(s.source, s.text) for s in history.segments] == [
        ("prompt", "Go."),
        ("model", '<request><add>{"a": "3", "b": -2}<call>'),
        ("tool", "1<response>"),
        ("model", "Result=1<submit>"),
    ]
    assert (episode.end, episode.answer, episode.score, history.reward) == ("answer", "Result=1", 1, 1)


@pytest.mark.parametrize(
    ("turn", "error", "result"),
    [
        ("<request>add<call>", "malformed", "Unknown tool call: <request>add<call>"),
        (call("sub"), "unknown_tool", "Unknown tool sub."),
        (call("add", "3, 4"), "bad_arguments", "Tool error: write a JSON object with the keys a, b"),
        (call("add", '{"a": 3}'), "bad_arguments", "Tool error: b: Field required"),
        (call("fail", "no luck"), "exception", "Tool error: no luck"),
        (call("fail"), "exception", "Tool error: TimeoutError"),
        (call("leave"), "exception", "Tool error: 3"),
        (call("power", "9999"), "exception", "Tool error: Exceeds the limit"),
    ],
)
@pytest.mark.parametrize("timeout", [None, 30])
def test_a_models_mistake_is_an_observation(turn, error, result, timeout):
    episode = play(with_tools(add, fail, leave, power), turn, "Result=1<submit>", timeout=timeout)
    assert episode.calls[0].error == error
    assert episode.histories[0].segments[2].text.startswith(result)
    assert episode.score == 1


def test_a_tool_that_hangs_is_answered_and_the_next_call_works():
    release = threading.Event()

    def hang(text):
        release.wait()

    async def doze(text):
        await asyncio.sleep(3600)

    async def reply(text):
        return text

    turns = call("hang"), call("doze"), call("reply", "up"), call("echo", "too")
    episode = play(with_tools(hang, doze, reply, echo), *turns, timeout=0.5)
    release.set()
    assert [(c.error, c.result) for c in episode.calls] == [
        ("timeout", "Tool error: no result after 0.5 seconds."),
        ("timeout", "Tool error: no result after 0.5 seconds."),
        (None, "up"),
        (None, "too"),
    ]


def test_a_time_out_in_a_simulation_ends_the_episode_which_is_still_scored():
    release = threading.Event()
    episode = play(ledger(retire=lambda self: release.wait()), call("retire"), timeout=0.2)
    release.set()
    assert (episode.end, episode.score) == ("timeout", 0.5)


def test_a_simulation_stays_on_one_thread():
    class Database(Simulation):
        def start(self, seed):
            self.connection = sqlite3.connect(":memory:")
            return "Ask."

        @tool
        def ask(self, sql: str):
            return self.connection.execute(sql).fetchone()[0]

        def close(self):
            self.connection.close()

    assert play(Task(simulation=Database), call("ask", "select 6*7"), timeout=30).calls[0].result == "42"


@pytest.mark.parametrize("name", ["secret", "start", "finish", "close", "__init__"])
def test_only_marked_methods_can_be_called(name):
    assert play(ledger(), call(name)).calls[0].error == "unknown_tool"


@pytest.mark.parametrize("text", ["Result=1<submit>", call("echo", "x"), "<|endoftext|>"])
def test_markers_in_a_result_or_a_question_stay_text(text, gpt2_tokenizer):
    def fetch():
        return text

    task = with_tools(fetch, echo, question=text)
    episode = play(task, call("fetch"), call("fetch"), max_turns=2, tokenizer=gpt2_tokenizer)
    assert [(c.name, c.result) for c in episode.calls] == [("fetch", text)] * 2
    assert (episode.end, episode.answer, episode.score) == ("max_turns", None, 0)
    assert gpt2_tokenizer.eos_token_id not in episode.histories[0].token_ids


@pytest.mark.parametrize(
    ("turns", "options", "end"),
    [
        (["x<submit>"], {}, "answer"),
        (["I give up"], {}, "no_call"),
        ([call("retire")], {}, "done"),
        ([call("earn", "0")] * 2, {"max_turns": 2}, "max_turns"),
        ([call("earn", "0")] * 2, {"max_length": 15}, "max_length"),
        ([], {"max_length": 2}, "max_length"),
    ],
)
def test_every_episode_is_closed_and_scored(turns, options, end, gpt2_tokenizer):
    episode = play(ledger(), *turns, tokenizer=gpt2_tokenizer, **options)
    assert (episode.end, episode.score) == (end, 0.5)
    assert episode.histories[0].completed
    assert episode.histories[0].truncated == end.startswith("max_")


def test_a_wipe_opens_a_context_and_rewards_keep_their_turns():
    episode = play(ledger(), call("earn", "2"), call("sleep"), call("earn", "3"), call("retire"))
    assert [history.segments[0].text for history in episode.histories] == [
        "Rules. Begin.",
        "Rules. A new day.",
    ]
    assert [(turn.context, turn.segment) for turn in episode.turns] == [(0, 1), (0, 3), (1, 1), (1, 3)]
    assert [(r.name, r.value, r.turn) for r in episode.rewards] == [
        ("wage", 2, 0),
        ("wage", 3, 2),
        ("pension", 0.5, None),
    ]
    assert (episode.components, episode.metrics) == ({"wage": 5, "pension": 0.5}, {"turns": 4})


def test_a_model_cannot_pass_nan_into_a_reward():
    assert play(ledger(), call("earn", "NaN")).calls[0].error == "bad_arguments"


def test_a_long_result_is_cut_to_the_limit():
    assert (
        play(with_tools(echo), call("echo", "x" * 50), max_tool_response=10).calls[0].result == "xxxxxxx..."
    )


@pytest.mark.parametrize("reward", [float("nan"), float("inf"), None, "1", {"part": None}, [1, 2]])
def test_a_reward_that_is_not_a_number_stops_the_run(reward):
    with pytest.raises(TextEnvError, match=r"from Ledger\.finish must be a finite number"):
        play(ledger(finish=lambda self, episode: reward))


def test_a_tools_nan_reward_is_our_error_and_not_an_observation():
    with pytest.raises(TextEnvError, match="from tool 'retire'"):
        play(ledger(retire=lambda self: Outcome(reward=float("nan"))), call("retire"))


def test_a_reward_that_raises_stops_the_run_with_its_place_and_simulations_are_closed():
    closed = []
    task = ledger(finish=lambda self, episode: 1 / 0, close=lambda self: closed.append(self))
    with pytest.raises(TextEnvError, match=r"finish raised ZeroDivisionError.*test_loop\.py, line \d+"):
        play_seeded(task, saying(), [Problem("train", 0)] * 3, [0, 1, 2])
    assert len(set(closed)) == 3


def test_an_unscored_episode_has_no_score():
    episode = play(ledger(finish=lambda self, episode: Unscored("no judge")), call("earn", "2"))
    assert (episode.score, episode.unscored) == (None, "no judge")


PIECES = [
    "<request>",
    "<call>",
    "<submit>",
    "<add>",
    "<echo>",
    "<power>",
    "<",
    ">",
    "{",
    '"a":',
    "[",
    "1",
    "\n",
]


@given(st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=4)).map("".join), max_size=4))
def test_any_turns_at_all_give_a_closed_and_scored_episode(turns):
    episode = play(with_tools(add, echo), *turns)
    assert episode.end in ("answer", "no_call", "max_turns")
    assert episode.score in (0, 1)
    assert [turn.text for turn in episode.turns] == [*turns, "<submit>"][: len(episode.turns)]


def test_a_turn_cut_anywhere_runs_no_tool():
    turn = call("echo", "a > b\nc")
    for cut in range(len(turn)):
        episode = play(with_tools(echo), turn[:cut])
        assert (episode.end, episode.calls) == ("no_call", [])
    assert play(with_tools(echo), turn).calls[0].result == "a > b\nc"


class Chatty(Simulation):
    def start(self, seed):
        return "Talk."

    def after_turn(self, turn):
        if turn.said == "Boom.":
            raise ZeroDivisionError
        return Outcome("And?", reward=2) if turn.said == "One." else None


def test_after_turn_keeps_an_episode_going_until_it_has_nothing_to_say():
    episode = play(Task(simulation=Chatty, prompt=""), "One.<submit>", "Two.<submit>")
    assert episode.histories[0].text == "Talk.One.<submit>And?<response>Two.<submit>"
    assert (episode.end, episode.answer, episode.score, episode.rewards[0].turn) == ("answer", "Two.", 2, 0)


def test_a_fault_in_after_turn_stops_the_run():
    with pytest.raises(TextEnvError, match=r"Chatty\.after_turn raised ZeroDivisionError"):
        play(Task(simulation=Chatty), "Boom.<submit>")


def test_an_answer_is_kept_when_after_turn_responds_to_it_by_ending_the_episode():
    closing = type("Chatty", (Chatty,), {"after_turn": lambda self, turn: Outcome("Bye.", done=True)})
    episode = play(Task(simulation=closing), "42<submit>")
    assert (episode.end, episode.answer) == ("done", "42")
