from collections import Counter
from itertools import islice
from threading import Event

import pytest

from tests import tiny
from text_env import Episode, Problem, Task, TextEnvError, train
from text_env.config.settings import TrainSettings
from text_env.records.episode import Reward
from text_env.training.sampling.bank import ProblemBank
from text_env.training.sampling.curriculum import Curriculum, read_phases

LEVELS = ["easy", "medium", "hard"]


class Graded(tiny.Guess):
    def start(self, seed, level, text=None):
        self.level, self.text = level, text
        return super().start(seed)

    def finish(self, episode):
        episode.notes["given"] = f"{self.level} {self.text}"
        return float(self.level == "easy")


def graded(**options):
    return Task(simulation=Graded, prompt="", levels=LEVELS, defaults=tiny.task.defaults, **options)


def curriculum(task=None, **settings):
    plan = {
        "curriculum": ["easy:0.5", "medium:0.5", "hard"],
        "curriculum_window": 4,
        "curriculum_min_episodes": 6,
    }
    return Curriculum(task or graded(), TrainSettings.from_flat(plan | settings).curriculum, seed=0)


def scored(*scores, level="easy"):
    return [
        Episode(
            [],
            Problem("train", 0, level),
            rewards=[Reward("r", score or 0)],
            unscored="?" if score is None else None,
        )
        for score in scores
    ]


def test_a_phase_ends_only_with_enough_episodes_and_a_high_enough_recent_mean():
    plan = curriculum()
    plan.record(scored(1, 1, 1, 1, 1, None))
    assert plan.progress.phase == 0
    assert plan.record(scored(0, 0, 0)) == {"curriculum/phase": 1, "curriculum/mean": 0.25}
    plan.record(scored(1))
    assert plan.progress.phase == 0
    plan.record(scored(1))
    assert plan.progress.phase == 1


def test_earlier_levels_stay_in_the_mix_but_do_not_count_towards_the_next_phase():
    plan = curriculum(curriculum_review=0.25)
    assert {plan.draw().level for _ in range(50)} == {"easy"}
    plan.record(scored(*[1] * 6))
    levels = Counter(plan.draw().level for _ in range(2000))
    assert (levels.keys(), levels["easy"]) == ({"easy", "medium"}, pytest.approx(500, abs=60))
    plan.record(scored(*[1] * 50) + scored(*[0] * 6, level="medium"))
    assert plan.progress.phase == 1
    plan.record(scored(1, 1, level="medium"))
    plan.record(scored(*[1] * 50, level="hard"))
    assert plan.progress.phase == 2


@pytest.mark.parametrize(
    "data",
    [
        [{"question": f"{level} {n}", "answer": 1, "level": level} for level in LEVELS for n in range(40)],
        lambda seed, level: {"question": f"{level} {seed % 40}", "answer": 1},
    ],
    ids=["list", "function"],
)
def test_every_question_carries_the_level_that_it_was_made_at(data):
    task = Task(data=data, levels=LEVELS)
    drawn = [curriculum(task).draw(), *islice(task.problems("test"), 12)]
    assert [task.questions.row(problem)["question"].split()[0] for problem in drawn] == [
        p.level for p in drawn
    ]
    assert (drawn[0].level, {problem.level for problem in drawn}) == ("easy", set(LEVELS))


@pytest.mark.parametrize(
    ("phases", "cause"),
    [
        (["easy", "hard"], "'easy' is wrong"),
        (["easy:1"], "'easy:1' is wrong"),
        (["eazy"], "Did you mean 'easy'"),
    ],
)
def test_a_wrong_curriculum_is_named(phases, cause):
    with pytest.raises(TextEnvError, match=cause):
        read_phases(phases, LEVELS)


def test_a_run_logs_its_phase_and_stores_levels_and_written_texts(toy_model, in_tmp):
    task = graded(writer=lambda problems: [f"text {problem.seed}" for problem in problems])
    plan = {"curriculum": ["easy:0.9", "hard"], "curriculum_window": 8, "curriculum_min_episodes": 16}
    run = train(task, model_name_or_path=toy_model, max_steps=6, batch_size=8, curriculum_review=0, **plan)
    assert [line["curriculum/phase"] for line in run.metrics] == [1, 1, 2, 2, 2, 2]
    assert [line["bank/unwritten"] for line in run.metrics][:3:2] == [1, 1]
    assert run.metrics[-1]["bank/unwritten"] == 0
    for episode in run.episodes("step-000006"):
        assert episode.notes["given"] == f"hard text {episode.problem.seed}" == f"hard {episode.problem.text}"
    assert "reward_falls" not in [finding.kind for finding in run.findings()]


def bank_of(writer, size=50):
    seeds = iter(range(10**6))
    return ProblemBank(writer, size, lambda: Problem("train", next(seeds)))


def test_the_bank_never_waits_fills_in_batches_of_20_and_refills_from_its_low_water_mark():
    go, sizes = Event(), []

    def writer(problems):
        go.wait(30)
        sizes.append(len(problems))
        return ["text"] * len(problems)

    bank = bank_of(writer)
    assert [problem.text for problem in bank.take(2, 0) + bank.take(2, 0)] == [None] * 4
    go.set()
    for count, expected in (10, [20, 20, 10]), (20, [20, 20, 10]), (0, [20, 20, 10, 20, 10]):
        bank._buffer.refill.join(30)
        assert sizes == expected
        assert [problem.text for problem in bank.take(count, 0)] == ["text"] * count


def test_a_refill_begun_in_one_phase_never_serves_the_next():
    entered, go = Event(), Event()

    def writer(problems):
        first = problems[0].seed < 5
        if first:
            entered.set()
            go.wait(30)
        return ["old" if first else "new"] * len(problems)

    bank = bank_of(writer, 10)
    bank.take(1, 0)
    entered.wait(30)
    late = bank._buffer.refill
    bank.take(1, 1)
    go.set()
    late.join(30)
    bank._buffer.refill.join(30)
    assert [problem.text for problem in bank.take(11, 1)] == ["new"] * 10 + [None]


def test_a_failing_writer_is_reported_once_and_stops_nothing(caplog):
    bank = bank_of(lambda problems: 1 / 0)
    for _ in range(3):
        assert bank.take(1, 0)[0].text is None
        bank._buffer.refill.join(30)
    assert caplog.text.count("Writing problems failed: division by zero") == 1
