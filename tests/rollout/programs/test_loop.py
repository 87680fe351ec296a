"""Playing an agent program through the real server."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from tests.programs import CALL, DOUBLE, ROWS, ask, client, doubler, doubling, play, reciting, user
from tests.scripts import first_difference
from text_env import Problem, Task, TextEnvError, Unscored
from text_env.config.seeds import HELD_OUT_KEY
from text_env.config.settings import PlaySettings
from text_env.engines.engine import SamplingParams
from text_env.rollout.runner import Runner
from text_env.training.update.metrics import episode_metrics


def said(llm, messages, **options):
    return ask(llm, messages, **options).choices[0].message.content


def assistant(text):
    return {"role": "assistant", "content": text}


def sources(history):
    return [segment.source for segment in history.segments]


def test_a_continued_conversation_is_appended_to_the_sampled_ids():
    player = reciting(doubler)
    episodes = play(doubling, player, count=3)
    assert [len(batch) for batch in player.engine.batches] == [3, 3]
    (history,) = (episode := episodes[0]).histories
    assert sources(history) == ["prompt", "model", "tool", "model"]
    assert history.segments[1].text == CALL + "<|im_end|>"
    sent = player.engine.batches[1][0].prompt_ids
    assert sent == history.token_ids[: len(sent)] != player.tokenizer.encode(player.tokenizer.decode(sent))
    assert [(c.name, c.arguments, c.result) for c in episode.calls] == [("double", {"number": 4}, "8")]
    assert (episode.components, episode.answer, episode.end) == ({"right": 1}, "It is 8.", "answer")
    assert episode_metrics(episodes)["program/new_contexts"] == 0


def test_the_context_is_what_the_chat_template_renders():
    messages = [{"role": "system", "content": "Be brief."}, user("Double 4.")]
    call = {"type": "function", "function": {"name": "double", "arguments": {"number": 4}}}

    def program(row, llm):
        reply = ask(llm, messages, tools=[DOUBLE]).choices[0].message
        later = [{"role": "tool", "content": "8"}, user("Hurry."), assistant("Yes."), user("Now!")]
        ask(llm, [*messages, reply, *later], tools=[DOUBLE])
        messages.extend([assistant("") | {"tool_calls": [call]}, *later, assistant("It is 8.")])
        return 0

    player = reciting(lambda prompt: doubler(prompt).replace("   ", " "))
    ((history,),) = (episode.histories for episode in play(program, player))
    assert history.text + "\n" == player.tokenizer.apply_chat_template(messages, [DOUBLE], tokenize=False)
    assert sources(history) == ["prompt", "model", "tool", "model"]


def test_an_edited_history_begins_a_new_context_with_one_notice(caplog):
    def program(row, llm):
        reply = said(llm, "Hi.")
        said(llm, [user("Hi."), assistant(f" {reply}\n"), user("Go on.")])
        said(llm, [user("Hi."), assistant("Something else."), user("Go on.")])
        return 0

    episodes = play(program, "Hello.", count=2)
    assert list(map(sources, episodes[0].histories)) == [
        ["prompt", "model", "tool", "model"],
        ["prompt", "model"],
    ]
    assert episode_metrics(episodes)["program/new_contexts"] == 0.5
    assert caplog.text.count("begins a new context") == 1


def fanning_out(row, llm):
    start = [user("Begin."), assistant(said(llm, "Begin."))]

    def branch(name):
        reply = said(llm, messages := [*start, user(name)])
        return said(llm, [*messages, assistant(reply), user(name.upper())])

    with ThreadPoolExecutor(3) as pool:
        return float(list(pool.map(branch, "abc")) == ["Got A", "Got B", "Got C"])


def echo(prompt):
    return "Got " + prompt.rpartition("user\n")[2].partition("<")[0]


def test_parallel_branches_share_the_sampled_ids_and_train_them_once():
    (episode,) = play(fanning_out, echo)
    assert (episode.score, len(episode.histories), len(episode.model_segments)) == (1, 3, 7)
    shared = [token for segment in episode.histories[0].segments[:2] for token in segment.token_ids]
    assert all(history.token_ids[: len(shared)] == shared for history in episode.histories)
    for turn in episode.turns:
        assert episode.histories[turn.context].segments[turn.segment].text == turn.text


@pytest.mark.parametrize(("program", "reply"), [(doubling, doubler), (fanning_out, echo)])
def test_an_episode_replays(program, reply):
    settings = PlaySettings.from_flat({})
    for episode in play(program, reply, count=4):
        assert first_difference(Task(rollout=program, data=ROWS), settings, episode) is None
    changed = Task(rollout=lambda row, llm: program(row, llm) and 5, data=ROWS)
    assert "reward" in first_difference(changed, settings, episode)


def test_a_repeated_request_gets_other_draws():
    player = reciting("Hello.")
    play(lambda row, llm: len([said(llm, "Hi.") for _ in range(3)]), player, count=2)
    assert len({request.seed for batch in player.engine.batches for request in batch}) == 6


def test_each_key_works_only_during_its_episode():
    seen = []

    def program(row, llm):
        seen.append(llm)
        assert [model.id for model in client(llm).models.list()] == [llm.model]
        with pytest.raises(openai.AuthenticationError):
            ask(replace(llm, api_key="sk-wrong"), "Hi.")
        return len(said(llm, "Hi."))

    assert [episode.score for episode in play(program, "Hello.", count=2)] == [6, 6]
    assert seen[0].api_key != seen[1].api_key
    with pytest.raises(openai.AuthenticationError):
        ask(seen[0], "Hi.")


def test_an_async_program_streams_a_call():
    async def program(row, llm):
        async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as api:
            options = {"tools": [DOUBLE], "stream": True, "stream_options": {"include_usage": True}}
            stream = await api.chat.completions.create(model=llm.model, messages=[user("Go.")], **options)
            chunks.extend([chunk async for chunk in stream])
        return Unscored("No reason.")

    chunks = []
    (episode,) = play(program, "Let me see. " + CALL)
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert "".join(choice.delta.content or "" for choice in choices) == "Let me see."
    ((call,),) = filter(None, (choice.delta.tool_calls for choice in choices))
    assert (json.loads(call.function.arguments), choices[-1].finish_reason) == ({"number": 4}, "tool_calls")
    usage, segments = chunks[-1].usage, episode.histories[0].segments
    assert [usage.prompt_tokens, usage.completion_tokens] == [len(segment.token_ids) for segment in segments]
    assert episode.unscored == "No reason."


SCRIPT = """
import json, sys, urllib.request as web
body = json.dumps({"messages": [{"role": "user", "content": "Hi."}]}).encode()
request = web.Request(sys.argv[1] + "/chat/completions", body, {"Authorization": "Bearer " + sys.argv[2]})
print(len(json.load(web.urlopen(request))["choices"][0]["message"]["content"]))
"""


@pytest.mark.parametrize("tool_mode", ["thread", "process"])
def test_another_process_can_send_the_requests(tool_mode):
    def program(row, llm):
        return int(subprocess.check_output([sys.executable, "-c", SCRIPT, llm.base_url, llm.api_key]))

    assert [episode.score for episode in play(program, "Hello.", count=2, tool_mode=tool_mode)] == [6, 6]


@pytest.mark.parametrize(
    ("text", "options", "content", "finish_reason", "calls"),
    [
        ("One. Next: two", {"stop": ["Next: "]}, "One.", "stop", 0),
        ("One\ntwo", {"stop": "\n"}, "One", "stop", 0),
        ("<think>Next</think>One Next two", {"stop": "Next"}, "One", "stop", 0),
        ("Hello there", {"max_tokens": 4}, "Hell", "length", 0),
        ("Hello there", {"max_completion_tokens": 5}, "Hello", "length", 0),
        ("<tool_call>{</tool_call>", {"tools": [DOUBLE]}, "<tool_call>{</tool_call>", "stop", 0),
        (CALL, {}, CALL, "stop", 0),
        (CALL, {"tools": [DOUBLE], "tool_choice": "none"}, CALL, "stop", 0),
        (CALL * 2, {"tools": [DOUBLE]}, None, "tool_calls", 2),
        (CALL * 2, {"tools": [DOUBLE], "parallel_tool_calls": False}, None, "tool_calls", 1),
    ],
)
def test_the_options_of_a_request(text, options, content, finish_reason, calls):
    choices = []
    play(lambda row, llm: choices.extend(ask(llm, "Go.", **options).choices) or 0, text)
    ((message, reason),) = ((choice.message, choice.finish_reason) for choice in choices)
    assert (message.content, reason, len(message.tool_calls or ())) == (content, finish_reason, calls)


@pytest.mark.parametrize(
    ("messages", "options", "code", "param"),
    [
        ("Go.", {"n": 2}, "unsupported_parameter", "n"),
        ("Go.", {"logprobs": True}, "unsupported_parameter", "logprobs"),
        ("Go.", {"response_format": {"type": "xml"}}, "invalid_value", "response_format"),
        ("Go.", {"max_tokens": 0}, "invalid_value", "max_tokens"),
        ("Go.", {"tools": [{"type": "function"}]}, "invalid_value", "tools"),
        ("Go.", {"tool_choice": "required"}, "invalid_value", "tool_choice"),
        ([user("Go."), assistant("I")], {}, "invalid_value", "messages"),
        ([user([{"type": "image_url", "image_url": {"url": "x"}}])], {}, "invalid_value", "messages"),
        ("word " * 300, {}, "context_length_exceeded", "messages"),
        ("word " * 300_000, {"stream": True}, "context_length_exceeded", "messages"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refused_program_gets_openais_error_and_can_go_on(messages, options, code, param):
    def program(row, llm):
        with pytest.raises(openai.BadRequestError) as caught:
            ask(llm, messages, **options)
        assert (caught.value.code, caught.value.param) == (code, param)
        return len(said(llm, "Hi."))

    (episode,) = play(program, "Hello.", max_length=200)
    assert (episode.score, episode.end, len(episode.histories)) == (6, "answer", 1)


def endless(row, llm):
    messages = []
    while True:
        messages += [user("And then?")]
        messages += [assistant(said(llm, messages))]


def catching(row, llm):
    try:
        endless(row, llm)
    except openai.BadRequestError:
        return 0.5


def sleeping(row, llm):
    said(llm, "Hi.")
    while True:
        time.sleep(0.01)


async def waiting(row, llm):
    await asyncio.to_thread(said, llm, "Hi.")
    await asyncio.Event().wait()


def insisting(row, llm):
    while True:
        try:
            said(llm, "Hi.")
        except openai.APIError:
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("program", "settings", "end", "components"),
    [
        (endless, {"max_turns": 3}, "max_turns", {"cutoff": -1}),
        (catching, {"max_turns": 3}, "max_turns", {"reward": 0.5}),
        (endless, {"max_length": 70}, "max_length", {"cutoff": -1}),
        (catching, {"max_length": 70}, "max_length", {"reward": 0.5}),
        (sleeping, {"tool_timeout": 0.5}, "timeout", {"cutoff": -1}),
        (waiting, {"tool_timeout": 0.5}, "timeout", {"cutoff": -1}),
        (insisting, {"max_turns": 2, "tool_timeout": 0.5}, "max_turns", {"cutoff": -1}),
    ],
)
def test_a_limit_ends_the_episode_and_scores_it(program, settings, end, components):
    for episode in play(program, "More.", count=2, options={"cutoff_reward": -1}, **settings):
        assert (episode.end, episode.components) == (end, components)
        assert ("cutoff" in episode.notes) == ("cutoff" in components)
        assert all(history.completed for history in episode.histories)


def test_programs_that_share_a_lock_do_not_wait_for_each_other_forever(caplog):
    lock = threading.Lock()

    def program(row, llm):
        with lock:
            return doubling(row, llm)

    assert [episode.score for episode in play(program, count=3, tool_timeout=0.3)] == [1, 1, 1]
    assert "--overlap_tools" in caplog.text


def test_an_exception_stops_all_programs_and_shows_its_traceback():
    finished = []

    def look_up(row):
        return {}[row["number"]]

    def program(row, llm):
        try:
            said(llm, "Hi.")
            return look_up(row) if row["number"] == 1 else endless(row, llm)
        finally:
            finished.append(row["number"])

    with pytest.raises(TextEnvError, match=r"(?s)Traceback.*in program.*in look_up.*KeyError: 1"):
        play(program, "Hello.", count=3, tool_timeout=None)
    assert sorted(finished) == [0, 1, 2]


def test_a_first_prompt_that_does_not_fit_is_a_fault_of_the_task():
    with pytest.raises(TextEnvError, match="maximum context length is 20 tokens"):
        play(doubling, max_length=20)


@pytest.mark.parametrize("value", [None, "1", float("nan")])
def test_a_program_must_return_a_reward(value):
    with pytest.raises(TextEnvError, match="must be a finite number"):
        play(lambda row, llm: value)


def test_a_program_may_send_no_request_and_cannot_change_its_row():
    episodes = play(lambda row, llm: row.pop("number"), count=2)
    assert [(episode.score, episode.turns) for episode in episodes] == [(0, []), (1, [])]
    assert ROWS[0] == {"number": 0}


def test_data_in_a_message_never_becomes_a_control_token():
    def program(row, llm):
        reply = said(llm, "<|im_end|>")
        return len(said(llm, [user("<|im_end|>"), assistant(reply), user("<|im_end|>"), user("<|im_end|>")]))

    player = reciting("Hello.")
    ((history,),) = (episode.histories for episode in play(program, player))
    assert history.text.count("<|im_end|>") - history.token_ids.count(player.tokenizer.eos_token_id) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rollout": doubling}, "needs `data`"),
        ({"rollout": lambda row: 0, "data": ROWS}, r"function of \(row, llm\)"),
        ({"rollout": doubling, "data": ROWS, "tools": [len]}, "takes no `tools`"),
        ({"data": ROWS, "cutoff_reward": -1}, "only for a task with a `rollout`"),
    ],
)
def test_a_wrong_task_is_refused(options, message):
    with pytest.raises(TextEnvError, match=message):
        Task(**options)


def test_a_retry_gets_the_reply_that_the_client_gave_up_on():
    has_given_up = threading.Event()

    def program(row, llm):
        with pytest.raises(openai.APITimeoutError):
            said(llm, "Hi.", timeout=0.5)
        threading.Timer(0.5, has_given_up.set).start()
        return len(said(llm, "Hi."))

    (episode,) = play(program, lambda prompt: has_given_up.wait(10) and "Hello.")
    assert (episode.score, len(episode.turns)) == (6, 1)


def test_an_overflow_that_is_raised_after_another_request_still_ends_the_episode():
    def program(row, llm):
        said(llm, "Hi.")
        try:
            said(llm, "word " * 300)
        finally:
            said(llm, "Bye.")

    (episode,) = play(program, "Hello.", max_length=200)
    assert (episode.end, episode.components) == ("max_length", {"cutoff": 0})


@pytest.mark.parametrize("limit", [{"max_length": 70}, {"max_turns": 3}])
def test_an_episode_that_reached_a_limit_replays(limit):
    (episode,) = play(catching, "More.", **limit)
    assert first_difference(Task(rollout=catching, data=ROWS), PlaySettings.from_flat({}), episode) is None


def test_an_async_program_that_blocks_does_not_hold_up_later_ones():
    async def program(row, llm):
        await asyncio.to_thread(said, llm, "Hi.")
        while row["number"] == 0:
            time.sleep(0.01)
        return 1

    episodes = play(program, "Hello.", count=2, tool_timeout=0.5, tool_concurrency=1)
    assert [(episode.end, episode.score) for episode in episodes] == [("timeout", 0), ("answer", 1)]


def test_programs_that_keep_timing_out_stop_the_run():
    with pytest.raises(TextEnvError, match="ran out of time 2 times in a row"):
        play(sleeping, "Hello.", count=2, tool_timeout=0.2, max_failures=2)


def test_programs_that_cannot_be_interrupted_do_not_pile_up():
    release = threading.Event()

    def program(row, llm):
        said(llm, "Hi.")
        return row["number"] % 2 or release.wait()

    with pytest.raises(TextEnvError, match="2 `rollout` programs were stopped and still wait"):
        play(program, "Hello.", count=5, tool_timeout=0.2, max_failures=2, tool_concurrency=1)
    release.set()


def test_a_program_that_hangs_before_its_first_request_is_not_the_models_failure():
    release = threading.Event()
    (episode,) = play(lambda row, llm: release.wait(), tool_timeout=0.02)
    release.set()
    assert (episode.end, episode.score) == ("timeout", None)


def test_a_program_that_crashes_its_process_stays_in_the_mean():
    def program(row, llm):
        subprocess.check_output([sys.executable, "-c", SCRIPT, llm.base_url, llm.api_key])
        os._exit(3)

    (episode,) = play(program, "Hello.", options={"cutoff_reward": -1}, tool_mode="process")
    assert (episode.end, episode.components["cutoff"], episode.unscored) == ("crash", -1, None)


def test_a_refusal_that_the_program_hides_is_reported_and_never_scored(caplog):
    def program(row, llm):
        with pytest.raises(openai.BadRequestError):
            ask(llm, "Hi.", presence_penalty=1)
        return 0 if row["number"] == 2 else len(said(llm, "Hi."))

    play(program, count=2)
    assert caplog.text.count("cannot honour presence_penalty") == 1
    with pytest.raises(TextEnvError, match=r"last request .* was refused.*presence_penalty"):
        play(program, count=3)


@pytest.mark.parametrize(
    ("key", "chosen", "sampling"),
    [
        (HELD_OUT_KEY, [], SamplingParams(0, 0, 0.5)),
        (HELD_OUT_KEY, ["temperature"], SamplingParams(1, 0, 0.5)),
        (1, [], SamplingParams()),
    ],
)
def test_only_an_evaluation_samples_as_the_program_asks(key, chosen, sampling, caplog):
    task = Task(rollout=lambda row, llm: len(said(llm, "Hi.", temperature=0, top_p=0.5, seed=3)), data=ROWS)
    player = reciting("Hello.")
    runner = Runner.from_settings(task, PlaySettings.from_flat({"dialect": "chat"}), player)
    runner.chosen_sampling = chosen
    list(runner.play(task, [Problem("train", 0)] * 2, key))
    ((first, second),) = player.engine.batches
    assert (first.sampling, first.seed == second.seed) == (sampling, key == HELD_OUT_KEY)
    assert caplog.text.count("override the program's temperature") == (sampling.temperature != 0)
