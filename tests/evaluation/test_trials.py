from itertools import combinations, count
from statistics import fmean

import pytest

from text_env import Problem, Simulation, Task, evaluate
from text_env.console.display import Display
from text_env.console.evaluation import show_evaluation
from text_env.evaluation.statistics import Tally
from text_env.evaluation.trials import pass_rates


def test_the_rates_are_the_means_over_all_sets_of_k_attempts():
    attempts = [[1, 1, 1, 1, 1], [1, 0, 0.5, 1, 1], [0, 0, 0, 0, 1], [1, None, None, 0, None]]
    tally = Tally([(Problem("test", seed), score) for seed, row in enumerate(attempts) for score in row])
    rates = pass_rates(tally, 5, pass_score=1)
    assert list(rates) == [f"pass{sign}{k}" for sign in "@^" for k in (1, 2, 4, 5)]
    for name, rate in rates.items():
        rule, k = {"@": any, "^": all}[name[4]], int(name[5])
        rows = [[score == 1 for score in row if score is not None] for row in attempts]
        assert rate["mean"] == pytest.approx(
            fmean(fmean(map(rule, combinations(r, k))) for r in rows if len(r) >= k)
        )
        assert rate["ci95"][0] <= rate["mean"] <= rate["ci95"][1]


def test_eval_plays_each_problem_several_times_and_compares_the_rates(capsys):
    class Echo(Simulation):
        def start(self, seed):
            return "Say yes."

        def finish(self, episode):
            return episode.answer == "yes"

    def sure(text):
        yield from ()
        return "yes"

    numbers = count()

    def shaky(text):
        yield from ()
        return "yes" if next(numbers) % 4 else "no"

    task = Task(simulation=Echo, policies={"sure": sure, "shaky": shaky})
    result = evaluate(task, policy="shaky", against="sure", episodes=5, trials=4)
    assert (result["episodes"], result["problems"]) == (20, 5)
    assert [result["trials"][name]["mean"] for name in ("pass@4", "pass^1", "pass^2", "pass^4")] == [
        1,
        0.75,
        0.5,
        0,
    ]
    assert result["difference"]["trials"]["pass^4"]["mean"] == -1
    show_evaluation(Display(), result)
    assert "pass^2  0.500" in capsys.readouterr().out
