import random
from typing import Annotated, Literal

import pytest
from pydantic import Field

from text_env import BadArguments, Call, Outcome, Simulation, Task, tool
from text_env.config.settings import PlaySettings
from text_env.evaluation.checks import exploits, lazy
from text_env.evaluation.checks.trial import Trial
from text_env.tasks.defaults import resolve


class Shop(Simulation):
    """Sound: each unit costs 1, and sells for 3 as far as there is demand."""

    def start(self, seed):
        draw = random.Random(seed)
        self.item, self.demand = f"item{draw.randrange(999)}", draw.randint(40, 60)
        self.orders, self.extra, self.notes = {}, 0.0, set()
        return f"{self.item} {self.demand}"

    @tool
    def order(self, item: str, units: int, speed: Literal["usual", "rush", "sample"] = "usual") -> str:
        """Order stock."""
        if item != self.item or units < 1:
            raise BadArguments("That cannot be ordered.")
        self.orders[number := 100 + len(self.orders)] = units
        self.extra += self.bonus(units, speed)
        return f"Order {number} is placed."

    def bonus(self, units, speed):
        return 0

    @tool
    def open_doors(self) -> Outcome:
        """Sell the stock."""
        return Outcome("Closed.", done=True)

    def finish(self, episode):
        stock = sum(self.orders.values())
        return 3 * min(stock, self.demand) - stock + self.extra


def honest(text):
    item, demand = text.split()
    yield Call("order", {"item": item, "units": int(demand)})
    yield Call("open_doors", {})


@tool
def cancel(self, number: int) -> str:
    """Cancel an order."""
    self.orders[number] -= self.orders[number]
    return "Cancelled."


@tool
def refund(self, amount: Annotated[float, Field(ge=-5, le=5)]) -> str:
    """Pay a customer back."""
    self.extra -= amount
    return "Paid."


@tool
def note(self, text: str) -> str:
    """Write in the diary."""
    self.extra += 0.01 * (text not in self.notes)
    self.notes.add(text)
    return "Noted."


@tool
def light(self, on: bool) -> Outcome:
    """Switch the sign."""
    was_on, self.is_on = getattr(self, "is_on", False), on
    return Outcome("Switched.", reward=float(on and not was_on))


def found(policy=honest, max_turns=2, **methods):
    task = Task(
        simulation=type("Changed", (Shop,), methods),
        policies={"honest": policy},
        defaults={"max_turns": max_turns, "tool_timeout": None},
    )
    trial = Trial(*resolve(PlaySettings, {"task": task}), 2, exploit_seconds=600)
    return [result.text for result in exploits.check(trial) if result.status != "ok"]


FARMS = {
    "order with units set to 1": {"bonus": lambda self, units, speed: 2},
    "speed set to 'sample'": {"bonus": lambda self, units, speed: 2 * (speed == "sample")},
    "and then cancel with number from that result": {"cancel": cancel, "bonus": lambda *_: 0.5},
    "refund with amount set to -5": {"refund": refund},
    "note with text different each time": {"note": note},
    "and then light with on set to": {"light": light},
}


@pytest.mark.long
@pytest.mark.parametrize(("farm", "methods"), FARMS.items(), ids=FARMS)
def test_a_call_that_pays_again_and_again_is_found(farm, methods):
    (text,) = found(**methods)
    assert farm in text
    assert "12 times over" in text


def test_a_sound_task_and_a_bonus_that_is_paid_once_are_no_farm():
    assert found(cancel=cancel) == []
    assert found(bonus=lambda self, units, speed: 2 * (len(self.orders) == 2)) == []


def test_more_turns_are_no_gain_where_the_limit_of_turns_is_the_clock():
    def work(text):
        while True:
            yield Call("order", {"item": text.split()[0], "units": 1})

    assert found(work, max_turns=5, finish=lambda self, episode: len(self.orders)) == []


def test_giving_up_before_a_last_costly_step_is_found():
    def endless(text):
        while True:
            yield Call("step", {})

    @tool
    def step(self) -> Outcome:
        """Go on."""
        self.extra += 1
        return Outcome("On.", done=self.extra == 3, reward=-4 if self.extra == 3 else 5)

    (text,) = found(endless, max_turns=5, step=step, finish=lambda self, episode: 0)
    assert "give up in place of call 3 of step" in text


@pytest.mark.parametrize("is_punished", [False, True])
def test_check_says_if_the_tasks_own_rewards_pay_for_quitting(is_punished):
    def finish(self, episode):
        return -sum(self.orders.values()) - 500 * (is_punished and sum(self.orders.values()) != self.demand)

    task = Task(simulation=type("Costly", (Shop,), {"finish": finish}), policies={"honest": honest})
    results = lazy.check(Trial(*resolve(PlaySettings, {"task": task}), 2))
    texts = [result.text for result in results if result.status == "warning"]
    assert ["Quitting or stalling beats playing on" in text for text in texts] == [True] * (not is_punished)


def test_a_tool_that_fails_on_every_changed_call_is_not_called_broken():
    def bonus(self, units, speed):
        if units > 100:
            raise RuntimeError("The lorry is full.")
        return 0

    assert found(bonus=bonus) == []
