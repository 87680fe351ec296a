from itertools import islice

import pytest

from tests.programs import ask
from text_env import Simulation, Task
from text_env.config.settings import TrainSettings
from text_env.training.sft.held_out_texts import HeldOutTexts


class Desk(Simulation):
    def start(self, seed, row):
        return f"A customer writes: {row['ticket']}"


class Room(Simulation):
    def start(self, seed, row):
        return f"Paint a wall of {row['width']} by {row['height']} metres."


class Lock(Simulation):
    def start(self, seed):
        return f"Open lock {seed}."


class Coin(Simulation):
    def start(self, seed):
        return "Heads or tails?"


def program(row, llm):
    return float(bool(ask(llm, f"Is {row['width']} more than {row['height']}?")))


TICKETS = [{"id": n, "ticket": f"Printer {n} is broken."} for n in range(40)]
WALLS = [{"width": n, "height": n % 3} for n in range(30)]
SETTINGS = TrainSettings.from_flat({})


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (Task(data=TICKETS, columns={"question": "ticket", "answer": "id"}), "Help! PRINTER {id} is  broken"),
        (Task(simulation=Desk, data=TICKETS), "{ticket}"),
        (Task(simulation=Room, data=WALLS), "Paint a wall of {width} by {height} metres. Be quick."),
        (Task(rollout=program, data=WALLS), "Is {width} more than {height}?"),
        (Task(simulation=Lock), "Open lock {seed}."),
    ],
)
def test_a_log_is_recognised_if_it_asks_a_held_out_problem_in_any_kind_of_task(task, text):
    held_out = HeldOutTexts(task, SETTINGS.rollout, SETTINGS.evaluated)
    for split in "train", "test":
        for problem in islice(task.problems(split), 20):
            content = text.format(seed=problem.seed, **task.row(problem) or {})
            for role in "user", "system":
                assert held_out.asked_in([{"role": role, "content": content}]) == (split == "test")


def test_every_held_out_row_counts_and_not_only_those_of_one_evaluation():
    rows = [{"width": n, "height": n % 3, "split": "test"} for n in range(250)]
    held_out = HeldOutTexts(Task(simulation=Room, data=rows), SETTINGS.rollout, SETTINGS.evaluated)
    assert all(held_out.asked_in([{"role": "user", "content": Room().start(0, row)}]) for row in rows)


def test_an_opening_that_every_problem_has_gives_nothing_away():
    held_out = HeldOutTexts(Task(simulation=Coin), SETTINGS.rollout, SETTINGS.evaluated)
    assert not held_out.asked_in([{"role": "user", "content": "Heads or tails?"}])
