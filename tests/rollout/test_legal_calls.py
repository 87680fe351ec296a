"""A simulation's list of legal calls, and the limit on a context's history."""

import numpy as np
import pytest

from tests import games
from tests.scripts import call, evaluate_policy, first_difference, play, play_problems, scripted
from text_env import BadArguments, Call, Outcome, Problem, Simulation, Task, TextEnvError, check, tool
from text_env.config.settings import PlaySettings
from text_env.rollout.players.person import PersonPlayer


def listing(calls):
    return games.board_task(type("Odd", (games.Board,), {"legal_calls": lambda self: calls}))


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([], "Odd.legal_calls returned an empty list"),
        (["take"], "must return a list of text_env.Call"),
        ([Call("drop", {})], r"listed drop\(\{\}\), which is rejected: there is no such tool"),
        ([Call("take", {"place": "a1"})], "rejected: square: Field required"),
        ([Call("take", {"square": object()})], "JSON cannot hold a object"),
        ([Call("take", "a1")] * 10_001, "the limit is 10,000"),
    ],
)
def test_a_wrong_list_is_a_fault_of_the_task(calls, words):
    with pytest.raises(TextEnvError, match=words):
        play(listing(calls))


def test_a_tool_that_rejects_a_listed_call_stops_the_run_but_may_reject_any_other():
    class Fussy(games.Board):
        def take(self, square: str):
            raise BadArguments("not today")

    assert play(games.board_task(Fussy), call("take", "z9")).calls[0].error == "bad_arguments"
    with pytest.raises(TextEnvError, match=r"listed take.*rejected: not today"):
        play(games.board_task(Fussy), call("take", "a1"))


def test_a_list_may_hold_numpy_values_and_is_not_asked_for_after_the_last_turn():
    class Counter(Simulation):
        def start(self, seed):
            self.left = np.arange(2)
            return "Go."

        def legal_calls(self):
            return [Call("pick", {"number": number}) for number in self.left]

        @tool
        def pick(self, number: int):
            self.left = self.left[self.left != number]
            return "Picked."

    task = Task(simulation=Counter)
    for episode in evaluate_policy(task, "random", max_turns=2, eval_episodes=3):
        assert sorted(call.arguments["number"] for call in episode.calls) == [0, 1]
        assert first_difference(task, PlaySettings.from_flat({}), episode) is None


@pytest.mark.long
def test_the_random_policy_and_check_follow_the_list():
    episodes = evaluate_policy(games.task, "random", eval_episodes=12)
    assert {episode.end for episode in episodes} == {"done"}
    assert len({episode.calls[0].arguments["square"] for episode in episodes}) > 2
    assert not [result for result in check(games.task, exploit_seconds=0) if result.status == "error"]
    assert "empty list" in check(listing([]), exploit_seconds=0)[0].text


@pytest.mark.long
def test_check_warns_of_one_move_for_ever_only_if_no_policy_beats_it():
    def backwards(_text, *, legal_calls):
        while True:
            yield legal_calls()[-1]

    class FirstIsBest(games.Board):
        def start(self, seed):
            return super().start(0)

    def lazy(**policies):
        results = check(Task(simulation=FirstIsBest, policies=policies), exploit_seconds=0, episodes=4)
        return [result.text for result in results if result.check == "lazy"]

    assert lazy() == []
    assert "'always make the first legal call' scores 4" in lazy(backwards=backwards)[0]


def test_a_person_sees_the_list_and_cannot_leave_it():
    lines, shown = iter(["take z9", "answer no", "take a2", "take a2", "quit"]), []
    person = PersonPlayer(lambda: next(lines), lambda text, _: shown.append(text))
    (episode,) = play_problems(games.task, person, [Problem("train", 0)])
    assert [call.arguments for call in episode.calls] == [{"square": "a2"}]
    assert "Choose from: take a1 | take b1 | take centre" in shown
    assert sum(text.startswith("That is not a legal call") for text in shown) == 3


class Echo(Simulation):
    def start(self, seed):
        return "Begin."

    @tool
    def say(self, text: str):
        return Outcome(text.upper(), new_context="Again." if text == "reset" else None)


def contexts(history, *texts, tokenizer=None):
    seen = []

    def policy(_):
        for text in texts:
            seen.append((yield Call("say" if text else "nothing", text)))

    task = Task(simulation=Echo, prompt="Rules. ")
    (episode,) = play_problems(task, scripted(policy, tokenizer), [Problem("train", 0)], history=history)
    assert first_difference(task, PlaySettings.from_flat({"history": history}), episode) is None
    return episode, seen


def test_history_keeps_the_prompt_the_opening_and_the_last_turns(gpt2_tokenizer):
    episode, seen = contexts(2, *"abcd", "reset", "e", tokenizer=gpt2_tokenizer)
    a, b, c, d = (f"{call('say', letter)}{letter.upper()}<response>" for letter in "abcd")
    prompts = [history.segments[0] for history in episode.histories]
    assert [p.text for p in prompts] == [
        "Rules. Begin.",
        f"Rules. Begin.{b}{c}",
        f"Rules. Begin.{c}{d}",
        "Rules. Again.",
    ]
    assert episode.histories[0].text == f"Rules. Begin.{a}{b}{c}"
    first = episode.histories[0].segments
    assert prompts[1].token_ids == [
        token for segment in (first[0], *first[3:]) for token in segment.token_ids
    ]
    assert seen == [*"ABCD", "Again.", "E"]


def test_without_history_the_latest_result_opens_the_context_unless_it_is_an_error():
    episode, seen = contexts(0, "a", "", "b")
    assert [history.segments[0].text for history in episode.histories] == [
        "Rules. Begin.",
        "Rules. A",
        "Rules. B",
    ]
    assert seen == ["A", "Unknown tool nothing.", "B"]
