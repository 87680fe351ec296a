import random
from itertools import islice

import pytest

from text_env import Simulation, Task, TaskMix, TextEnvError, evaluate
from text_env.tasks.data.identity import canonical
from text_env.tasks.loading import load_task

SPLITS = "train", "validation", "test"
TICKETS = [f"Printer {n} is broken." for n in range(100)]


class Desk(Simulation):
    def start(self, seed, row):
        return str(row)


def idle(_question):
    return "Result=0"
    yield


def of_rows(rows, **options):
    return Task(simulation=Desk, data=rows, **options)


def of_program(rows, **options):
    return Task(rollout=lambda row, llm: 0.0, data=rows, **options)


def of_questions(rows, **options):
    return Task(data=rows, reward=lambda episode, row: 0.0, **options)


def played(task, split, cell, count=1000):
    return {cell(task.row(problem)) for problem in islice(task.problems(split), count)}


def splits_of(task, cell):
    return {split: played(task, split, cell) for split in SPLITS}


@pytest.mark.parametrize(
    "spelling",
    [
        "what is (2+3)*4, o'neil",
        " WHAT  is ( 2 + 3 ) * 4 ,\r\nO\u2019Neil ? ",
        "\ufeffWhat\xa0is (\uff12+3)*4, O'Neil.",
    ],
)
def test_a_trivial_respelling_is_the_same_text(spelling):
    assert canonical(spelling) == canonical("What is (2 + 3) * 4, O'Neil?")


@pytest.mark.parametrize(
    ("first", "second"),
    [("2+3", "2-3"), ("1 23", "12 3"), ("1.5", "15"), ("# ##", "## #"), ("-1", "1"), ("#....", "#.....")],
)
def test_different_problems_stay_different(first, second):
    assert canonical(first) != canonical(second)


@pytest.mark.parametrize("kind", [of_questions, of_rows, of_program])
@pytest.mark.parametrize(
    "edit",
    [
        lambda n, text: {"id": n, "question": text},
        lambda n, text: {"Unnamed: 0": n, "question": text.upper() if n % 2 else f" {text[:-1]}"},
        lambda n, text: {"question": text, "comment": f"Checked on day {n} of the year", "seen": None},
        lambda n, text: {"question": [{"role": "user", "content": text}], "team": "ab"[n % 2]},
    ],
)
def test_ids_spellings_columns_copies_and_order_move_no_problem(kind, edit):
    def number(row):
        return "".join(filter(str.isdigit, str(row["question"])))

    rows = [edit(n, TICKETS[n % 100]) for n in range(300)]
    random.Random(0).shuffle(rows)
    clean = splits_of(of_questions([{"question": text} for text in TICKETS]), number)
    assert splits_of(kind(rows), number) == clean
    assert sum(map(len, clean.values())) == 100


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (lambda n: {"ref": f"T-{n}", "ticket": TICKETS[n % 100], "team": "the help desk"}, ["ticket"]),
        (lambda n: {"ticket": TICKETS[n % 100], "reply": f"We will come on day {n}."}, ["ticket"]),
        (lambda n: {"order_id": n, "width": n % 10, "height": n % 7}, ["height", "width"]),
        (lambda n: {"question": "Reach the goal.", "maze": n}, ["maze"]),
        (lambda n: {"game_id": n, "difficulty": "ab"[n % 2]}, ["difficulty", "game_id"]),
        (lambda n: {"caseId": n, "grid": n % 100, "source": "ours"}, ["grid"]),
        (lambda n: {"id": n, "question": TICKETS[n % 30], "created": f"day {n}"}, ["question"]),
        (lambda n: {"ticket": TICKETS[n % 30], "details": f"It was day {n}."}, ["ticket"]),
        (lambda n: {"task_id": n, "category": TICKETS[n % 6]}, ["category", "task_id"]),
        (lambda n: {"prompt": TICKETS[n % 10], "size": n}, ["prompt", "size"]),
    ],
)
def test_a_row_is_identified_by_its_main_text_unless_that_tells_too_few_apart(row, columns):
    assert of_rows([row(n) for n in range(300)]).questions.columns == columns


def test_a_number_is_the_same_from_a_csv_file_and_from_a_frame():
    as_text, as_floats = (of_rows([{"x": kind(n), "y": kind(7)} for n in range(99)]) for kind in (str, float))
    assert as_text.questions.splits == as_floats.questions.splits


def test_a_tasks_own_identity_keeps_a_group_in_one_split():
    rows = [{"question": text, "patient": n // 2} for n, text in enumerate(TICKETS * 2)]
    found = splits_of(of_rows(rows, identity=lambda row: row["patient"]), lambda row: row["patient"])
    assert sum(map(len, found.values())) == 100


def test_generated_rows_with_ids_are_split_by_their_text():
    task = of_rows(lambda seed: {"id": seed, "ticket": TICKETS[seed % 100]})
    found = {split: played(task, split, lambda row: row["ticket"], 50) for split in ("train", "test")}
    assert found["test"]
    assert found["test"].isdisjoint(found["train"])


@pytest.mark.parametrize("kind", [of_questions, of_rows, of_program])
@pytest.mark.parametrize(
    ("held_out", "rest"),
    [
        ({"split": "test"}, {"split": "train"}),
        ({"Split": " Testing"}, {"Split": "train_sft"}),
        ({"split": "held-out"}, {"split": ""}),
        ({"extra_info": {"split": "test"}}, {"extra_info": {"split": "train"}}),
    ],
)
def test_the_data_decides_its_splits_and_a_copy_of_a_test_row_is_held_out(kind, held_out, rest):
    rows = [{"question": text} | (held_out if n < 30 else rest) for n, text in enumerate(TICKETS)]
    task = kind([*rows, {"question": TICKETS[0].lower()} | rest])
    assert played(task, "train", lambda row: row["question"]) == set(TICKETS[30:])
    assert played(task, "test", lambda row: row["question"]) == {*TICKETS[:30], TICKETS[0].lower()}


def test_a_file_of_test_rows_is_evaluated_whole_and_never_trained_on():
    task = of_questions([{"question": text, "set": "test"} for text in TICKETS], columns={"split": "set"})
    assert played(task, "test", lambda row: row["question"]) == set(TICKETS)
    with pytest.raises(TextEnvError, match="marks no row as train"):
        next(task.problems("train"))


@pytest.mark.parametrize("marked", [0, 20])
def test_without_rows_marked_test_some_training_rows_are_held_out(marked):
    rows = [{"question": t, "split": "dev" if n < marked else "train"} for n, t in enumerate(TICKETS)]
    found = splits_of(of_questions(rows), lambda row: row["question"])
    assert sum(map(len, found.values())) == 100
    assert not marked or found["validation"] == set(TICKETS[:marked])


def test_an_unknown_split_is_refused():
    with pytest.raises(TextEnvError, match=r"data\[2\] must have a split .* 'fold 3'"):
        of_questions([{"question": n, "split": s} for n, s in enumerate(["train", "test", "fold 3"])])


def test_no_task_of_a_mix_trains_on_what_another_holds_out():
    marked = of_questions([{"question": text, "split": "test"} for text in TICKETS[:50]])
    plain = of_questions([{"question": text} for text in TICKETS])
    mix = TaskMix({"marked": marked, "plain": plain}, weights={"marked": 0})
    trained = {mix.for_problem(p).row(p)["question"] for p in islice(mix.problems("train"), 200)}
    assert trained
    assert trained.isdisjoint(TICKETS[:50])
    assert None not in plain.questions.splits


def test_a_generated_task_of_a_mix_skips_what_another_holds_out():
    marked = of_questions([{"question": text, "split": "test"} for text in TICKETS[:50]])
    mix = TaskMix({"marked": marked, "made": of_questions(lambda seed: {"question": TICKETS[seed % 100]})})
    assert played(mix.tasks["made"], "train", lambda row: row["question"], 30).isdisjoint(TICKETS[:50])


def test_copies_of_rows_change_neither_the_problems_nor_the_interval():
    rows = [{"question": f"Say {n}.", "answer": n % 2, "level": "easy"} for n in range(150)]
    copied = rows + [row for row in rows if row["answer"]] * 40
    once, often = (
        evaluate(Task(data=data, levels=["easy"], policies={"idle": idle}), policy="idle")
        for data in (rows, copied)
    )
    assert 0 < once["mean"] < 1
    for key in "problems", "mean", "ci95", "levels":
        assert often[key] == pytest.approx(once[key])


@pytest.mark.long
@pytest.mark.parametrize("sector", ["software", "events"])
def test_no_held_out_job_of_the_delegation_task_is_a_training_job(sector):
    task = load_task("delegation", {"sector": sector})

    def jobs(split, count):
        return {task.start(task.new_simulation(p), p) for p in islice(task.problems(split), count)}

    assert (jobs("test", 200) | jobs("validation", 64)).isdisjoint(jobs("train", 1000))
    assert [problem.level for problem in islice(task.problems("test"), 10)] == task.levels * 2
