import random

import pytest
import simpy

from tests.scripts import call, evaluate_policy, play
from text_env import TextEnvError, check
from text_env_tools import decision_task


def queue(seed, decide):
    """A SimPy process decides. It draws from the global generator, as SimPy's own examples do."""
    random.seed(seed)
    clock, costs = simpy.Environment(), []

    def manager():
        for _ in range(3):
            load = random.randint(1, 3)
            costs.append(abs(load - decide(f"Load {load}.", [1, 2, 3], default=load)))
            yield clock.timeout(1)

    clock.run(clock.process(manager()))
    return -sum(costs)


@pytest.mark.parametrize("settings", [{}, {"tool_timeout": None}, {"tool_mode": "process"}])
def test_the_defaults_are_a_policy_and_episodes_do_not_share_the_global_generator(settings):
    state = random.getstate()
    episodes = evaluate_policy(decision_task(queue), "default", eval_episodes=3, **settings)
    for episode in episodes:
        draw = random.Random(episode.problem.seed)
        assert [call.arguments["option"] for call in episode.calls] == [
            str(draw.randint(1, 3)) for _ in range(3)
        ]
        assert (episode.end, episode.score) == ("done", 0)
    assert episodes[0].openings[0].endswith(".\nOptions: 1 | 2 | 3")
    assert random.getstate() == state


@pytest.mark.long
def test_check_passes_its_rewards_and_tools():
    results = check(decision_task(queue), exploit_seconds=0.5)
    assert [result.check for result in results] == ["splits"]  # It has only 27 different problems.


def test_quitting_leaves_the_rest_to_chance_and_a_wrong_option_is_shown_to_the_model():
    def costly(seed, decide):
        return -sum(decide("Pay.", [1, 2]) for _ in range(10))

    episode = play(decision_task(costly), call("choose", "7"))
    assert episode.calls[0].result == "Tool error: Choose one of: 1 | 2"
    assert -20 < episode.score < -10


def test_rewards_on_the_way_go_to_the_decision_before_them_and_select_a_discount():
    def paying(seed, decide):
        first = decide("One.", ["a", "b"], reward=1)
        decide("Two.", ["a"], reward={"fit": 10 * (first == "b")})
        return 100

    task = decision_task(paying)
    episode = play(task, call("choose", "b"), call("choose", "a"))
    assert [(r.turn, r.value) for r in episode.rewards] == [(0, 1), (0, 10), (None, 100)]
    assert (task.defaults["turn_gamma"] < 1, decision_task(queue).defaults["turn_lam"]) == (True, 1)


def test_a_simulator_that_never_decides_is_scored():
    (episode,) = evaluate_policy(decision_task(lambda seed, decide: 4), "random", eval_episodes=1)
    assert episode.score == 4


def test_a_paused_simulator_is_unwound():
    unwound = []

    def endless(seed, decide):
        try:
            while True:
                decide("More?", ["yes"])
        finally:
            unwound.append(seed)

    decision_task(endless)
    assert unwound == [0]


@pytest.mark.parametrize(
    ("simulator", "words"),
    [
        (lambda seed, decide: decide("?", []), "needs a list of options"),
        (lambda seed, decide: decide("?", [1, "1"]), "with different texts"),
        (lambda seed, decide: decide("?", [1], default=2), "default 2 is not one of the options"),
        (lambda seed, decide: decide("?", [1]), "needs `default=`"),
        (lambda seed, decide: decide("?", [0], 0) or None, "returned None"),
        (
            lambda seed, decide: decide("?", [1], 1) / (1 - seed),
            r"ZeroDivisionError.*test_decisions.py, line",
        ),
    ],
)
def test_a_mistake_in_the_simulator_is_a_fault_of_the_task(simulator, words):
    with pytest.raises(TextEnvError, match=words):
        evaluate_policy(decision_task(simulator), "default", eval_episodes=2)
