"""Characters: other models, endpoints and functions that a simulation asks."""

import os
import random
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
from rich.console import Console

from tests import chat, tiny
from tests.programs import reciting
from tests.scripts import play_problems
from tests.serving import served
from text_env import (
    Call,
    Endpoint,
    Outcome,
    Run,
    Say,
    SimulatedUser,
    Simulation,
    Task,
    TextEnvError,
    check,
    evaluate,
    load_agent,
    tool,
    train,
)
from text_env.cli.main import main
from text_env.engines.local import LocalEngine
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env_visualize.tokens import blocks_of

pytestmark = pytest.mark.usefixtures("in_tmp")
QUICK = {"batch_size": 4, "max_turns": 2, "max_new_tokens": 3, "character_max_tokens": 4, "eval_episodes": 0}


class Office(Simulation):
    def start(self, seed):
        return f"Ask about {self.ask('boss', f'Topic {seed}?')}"

    @tool
    def consult(self, topic: str):
        try:
            return self.ask("expert", topic)
        except Exception:
            return "Hidden."

    @tool
    def crash(self):
        os._exit(1)

    def finish(self, episode):
        return len(self.ask("boss", "Verdict?"))


def consulting(text):
    yield Call("consult", {"topic": "tea"})
    return (yield Call("consult", {"topic": "rain"}))


def sampled(messages):
    return f"{messages[-1]['content']} {random.SystemRandom().random():.6f}"


def office(expert=sampled, boss=sampled):
    return Task(simulation=Office, characters={"boss": boss, "expert": expert}, policies={"asks": consulting})


def played(task, count=1, script="asks", **settings):
    problems = list(islice(task.problems("train"), count))
    return play_problems(task, ScriptedPlayer.of_task(task, script), problems, **settings)


MODES = [{}, {"tool_timeout": None}, {"tool_concurrency": 1}]


@pytest.mark.parametrize("settings", [*MODES, pytest.param({"tool_mode": "process"}, marks=pytest.mark.long)])
def test_every_method_can_ask_and_the_replies_are_recorded_and_shown(settings):
    task = office(lambda messages: messages[-1]["content"].upper(), lambda messages: "Sure.")
    for episode in played(task, 2, **settings):
        replies = [(reply.name, reply.text, reply.turn) for reply in episode.replies]
        assert replies == [
            ("boss", "Sure.", None),
            ("expert", "TEA", 0),
            ("expert", "RAIN", 1),
            ("boss", "Sure.", 2),
        ]
        assert (episode.answer, episode.score) == ("RAIN", 5)
    labels = [block.label for block in blocks_of(episode)]
    assert labels[:5] == ["character", "prompt", "model", "character", "tool"]
    (console := Console(record=True, width=100)).print(episode.transcript())
    assert "character  expert: TEA" in console.export_text()


def test_waiting_for_a_character_does_not_count_towards_the_tools_time_limit():
    (episode,) = played(office(lambda messages: time.sleep(0.3) or "Late."), tool_timeout=0.2)
    assert [call.result for call in episode.calls] == ["Late."] * 2


@pytest.mark.long
def test_a_simulation_that_is_rebuilt_after_a_crash_gets_its_replies_again():
    def crashing(text):
        yield Call("consult", {"topic": "tea"})
        yield Call("crash", {})

    (task := office()).policies["crashes"] = crashing
    (episode,) = played(task, script="crashes", tool_mode="process")
    assert (episode.end, [reply.name for reply in episode.replies]) == ("crash", ["boss", "expert", "boss"])
    assert episode.score == len(episode.replies[-1].text)


@pytest.mark.parametrize("failing", ["boss", "expert"])
def test_a_failing_character_leaves_the_episode_unscored_and_at_last_stops_the_run(failing):
    task = office(**{failing: lambda messages: 1 / 0})
    (episode,) = played(task)
    assert (episode.score, episode.unscored) == (
        None,
        f"{failing} failed with ZeroDivisionError: division by zero",
    )
    with pytest.raises(TextEnvError, match="A character failed 3 episodes in a row"):
        played(task, 3, max_failures=3)


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (Task(simulation=Office, policies={"asks": consulting}), {}, "must name it in `characters`"),
        (
            Task(simulation=Office, characters={"bos": sampled}, policies={"asks": consulting}),
            {},
            "character 'boss'",
        ),
        (office(boss=lambda messages: 7), {}, "must return text"),
        (office(), {"characters": {"bos": "start"}}, "character 'bos'"),
    ],
)
def test_a_mistake_in_the_cast_is_named(task, settings, message):
    with pytest.raises(TextEnvError, match=message):
        played(task, **settings)


def test_an_endpoint_plays_a_character_also_by_flag():
    with served(reciting("<think>Hm.</think>Served.")) as llm:
        (given,) = played(office(Endpoint(llm.base_url)))
        (recast,) = played(office(), characters={"expert": "mine"}, character_endpoint=llm.base_url)
    assert given.answer == recast.answer == "Served."


class Desk(Simulation):
    def start(self, seed, row):
        return ""

    @tool
    def look(self):
        return "A secret."

    def finish(self, episode):
        return sum(map(ord, episode.turns[0].said.strip())) % 5 if episode.turns else 0


def clerk(text):
    yield Call("look", {})
    yield Say("Which one?")
    return "Done."


def desk(model):
    user = SimulatedUser(lambda row: row["goal"], model)
    rows = [{"goal": f"Get item {n}."} for n in range(30)]
    return Task(simulation=Desk, data=rows, user=user, policies={"clerk": clerk}, instructions="Help.")


def test_a_simulated_user_sees_the_talk_from_its_side_and_can_end_it():
    seen = []

    def user(messages):
        seen[:] = messages
        return ["I need one.", "The red one.", "Thanks. [END] More."][len(messages) // 2 - 1]

    (episode,) = played(desk(user), script="clerk")
    assert [(message["role"], message["content"]) for message in seen[2:]] == [
        *[
            ("assistant", "I need one."),
            ("user", "Which one?"),
            ("assistant", "The red one."),
            ("user", "Done."),
        ]
    ]
    assert "Your goal: Get item" in seen[0]["content"]
    assert "Get item" not in episode.histories[0].text
    assert (episode.openings, episode.end, episode.turns[-1].note) == (["I need one."], "done", "Thanks.")


@pytest.fixture
def model():
    return tiny.save("model", "llama", chat.tokenizer("qwen2_5"), max_position_embeddings=1024)


def replies_of(run, name):
    return [[reply.text for reply in episode.replies] for episode in run.episodes(name)]


@pytest.mark.long
def test_the_starting_model_shares_the_weights_is_batched_and_is_not_trained(model, monkeypatch):
    batches, engines, generate = [], [], LocalEngine.generate
    monkeypatch.setattr(LocalEngine, "generate", lambda e, r: batches.append(len(r)) or generate(e, r))
    monkeypatch.setattr(LocalEngine, "add", lambda e, r, add=LocalEngine.add: engines.append(e) or add(e, r))
    settings = QUICK | {"eval_episodes": 4, "max_steps": 2, "learning_rate": 0.1}
    run = train(desk("start"), model=model, **settings)
    assert set(batches) == {4}
    assert len(set(engines)) == 2
    assert len({engine.policy.model.get_input_embeddings().weight.data_ptr() for engine in engines}) == 1
    before, after = ([row[0] for row in replies_of(run, name)] for name in ("before", "after"))
    assert before == after
    assert len(set(before)) == 4
    assert run.metrics[-1]["replay_gap"] < 1e-4
    loaded = evaluate(run, task=desk("start"), output_dir="eval") and Run.open("eval")
    assert replies_of(loaded, "eval") == replies_of(run, "after")
    assert load_agent(run).play(Office(), characters={"boss": lambda messages: "Yes."}).score == 4


@pytest.mark.long
@pytest.mark.parametrize("player", ["start", "policy"])
def test_a_run_with_a_sampled_user_resumes_replays_and_teaches_exactly(model, player, capsys):
    Path("desk.py").write_text(f"from {__name__} import desk\ntask = desk({player!r})\n")
    settings = QUICK | {"model": model, "learning_rate": 0.01}
    whole = train("desk.py", max_steps=3, output_dir="whole", **settings)
    train("desk.py", max_steps=1, output_dir="parts", **settings)
    parts = train(resume_from_checkpoint="parts", max_steps=3)
    assert replies_of(parts, "step-000003") == replies_of(whole, "step-000003")
    assert len({(run.final / "adapter_model.safetensors").read_bytes() for run in (whole, parts)}) == 1
    Path(model).rename("away")
    assert main(["replay", "whole"]) == 0
    taught = train(
        "desk.py", warm_start="whole", max_steps=0, **settings | {"model": "away", "max_new_tokens": 99}
    )
    assert taught.summary["warm_start"]["left_out"] == 0


def test_overflowing_a_local_character_does_not_take_the_episode_out_of_the_mean(model):
    (task := desk(model)).policies["rambles"] = lambda text: (yield Say("word " * 3000))
    with torch.random.fork_rng([]):
        (episode,) = played(task, script="rambles", character_max_tokens=2)
    assert (episode.end, episode.unscored) == ("max_length", None)


@pytest.mark.long
def test_check_does_not_blame_a_function_that_samples():
    class Sturdy(Office):
        def has_tool(self, name):
            return name != "crash"

    task = Task(simulation=Sturdy, characters=office().characters, policies={"asks": consulting})
    results = {result.check: result.status for result in check(task, exploit_seconds=0)}
    assert results == {"tools": "warning", "lazy": "warning"}


def test_a_tool_may_still_be_named_ask():
    class Oracle(Simulation):
        def start(self, seed):
            return "Go."

        @tool
        def ask(self, question: str):
            return Outcome("42", done=True, reward=1)

    task = Task(simulation=Oracle, policies={"asks": lambda text: (yield Call("ask", {"question": "?"}))})
    assert played(task)[0].score == 1
