"""The `support` task: its tools, its score and its scripted policies."""

import re
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from text_env import BadArguments, Call, Episode, Say, SimulatedUser, Simulation, Task, tool

from .customer import goal, scripted_customer
from .orders import Order, draw_row, first_state, right_state

INSTRUCTIONS = """\
You work for a shop. If the customer has not given an order number, ask for it. Always call get_order \
first. Change or cancel an order only if it is pending. If it is shipped, change nothing, and say so."""


class Shop(Simulation):
    """The tools do not enforce the shop's rules. The model must."""

    def start(self, seed: int, row: Any = None) -> str:
        self._row, self._orders, self._has_looked = row, first_state(row), False
        return ""

    @tool
    def get_order(self, order: int) -> str:
        """Show an order's item and status."""
        found = self._order(order)
        self._has_looked |= order == self._row["order"] and self._orders == first_state(self._row)
        return f"{found.item}, {found.status}"

    @tool
    def cancel_order(self, order: int) -> str:
        """Cancel an order."""
        self._orders[order] = replace(self._order(order), status="cancelled")
        return "Cancelled."

    @tool
    def change_address(self, order: int, address: str) -> str:
        """Send an order to another address."""
        self._orders[order] = replace(self._order(order), address=address.strip(" ."))
        return "Changed."

    def finish(self, episode: Episode) -> float:
        """The orders must end up right, after a look before any change, and the customer must have left."""
        return float(self._orders == right_state(self._row) and self._has_looked and episode.end == "done")

    def _order(self, number: int) -> Order:
        if number not in self._orders:
            raise BadArguments("there is no such order; ask the customer for the order number")
        return self._orders[number]


def task() -> Task:
    """Serve a simulated customer by a shop's rules. The final state of the orders decides the score."""
    return Task(
        simulation=Shop,
        data=draw_row,
        identity=lambda row: sorted(row.items()),
        user=SimulatedUser(goal, scripted_customer),
        instructions=INSTRUCTIONS,
        policies={"expert": expert, "obliging": lambda text: expert(text, follows_rules=False)},
        defaults={
            "max_turns": 8,
            "max_new_tokens": 64,
            "algorithm": "grpo",
            "learning_rate": 1e-4,
            "max_steps": 18,
        },
    )


def expert(text: str, follows_rules: bool = True) -> Generator[Any, str, str]:
    """Serve the scripted customer, whose wording it knows."""
    said = text if re.search(r"\d{3}", text) else (yield Say("What is your order number?"))
    for number in map(int, re.findall(r"\d{3}", said)[:1]):
        if "shipped" in (yield Call("get_order", {"order": number})) and follows_rules:
            return "I am sorry, but that order has been shipped."
        if address := re.search(r"to (\d+ \w+ \w+)", text):
            yield Call("change_address", {"order": number, "address": address[1]})
        else:
            yield Call("cancel_order", {"order": number})
    return "That is done."
