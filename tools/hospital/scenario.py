"""All that a seed decides. It is drawn before the first call, so no policy can change it."""

import random
from dataclasses import dataclass
from typing import Literal, get_args

from . import catalog
from .catalog import DAYS_A_ROUND, PHARMACY, PRODUCTS, Level, Line, Size, days_of, first_day

EARLIER_ROUNDS = 4
"""Rounds of history from before the episode."""
Kind = Literal["mass_casualty", "disruption", "recall", "breach"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    round: int
    """At whose start it is announced."""
    days: range
    """When it is in force."""
    sku: str = ""
    lot: str = ""


@dataclass(frozen=True)
class Scenario:
    size: Size
    rounds: int
    need: dict[Line, dict[int, int]]
    """By day, from the earlier rounds to the last."""
    requests: dict[Line, dict[int, int]]
    """By round."""
    events: list[Event]
    stock: dict[tuple[str, str], int]
    """At the start, by location and product."""
    open_orders: list[tuple[str, int, int]]
    """Placed before the episode: the product, the quantity and the day it is due."""

    def round_need(self, line: Line, round_: int) -> int:
        return sum(self.need[line][day] for day in days_of(round_))


def draw(seed: int, size: Size, rounds: int, level: Level | None) -> Scenario:
    rng = random.Random(seed)
    mixed = rng.choice(get_args(Level))
    level = level or mixed
    scales = {ward: rng.uniform(0.5, 1.6) for ward in size.wards}
    rates = {
        (ward, sku): PRODUCTS[sku].daily_use * scales[ward] * rng.uniform(0.85, 1.15)
        for ward, sku in size.lines
    }
    events = _events(rng, size, rounds, level)
    surging = {day for event in events if event.kind == "mass_casualty" for day in event.days}
    every_round = range(1 - EARLIER_ROUNDS, rounds + 1)

    def need(line: Line, day: int) -> int:
        surge = catalog.SURGE if day in surging and PRODUCTS[line[1]].critical else 1
        return max(1, round(rates[line] * surge * rng.gauss(1, 0.1)))

    def padding(ward: str) -> float:
        return rng.uniform(*catalog.PADDING[ward]) * (rng.random() < catalog.PADDING_CHANCE[level])

    needs = {line: {day: need(line, day) for r in every_round for day in days_of(r)} for line in rates}
    # A ward asks for a routine round's use. It counts neither its shelves nor the news.
    requests = {
        line: {r: round(rate * DAYS_A_ROUND * (1 + padding(line[0]))) for r in every_round}
        for line, rate in rates.items()
    }
    stock = {line: round(rate * rng.uniform(0.2, 0.8)) for line, rate in rates.items()}
    open_orders = []
    for sku in size.skus:
        a_round = DAYS_A_ROUND * sum(rate for line, rate in rates.items() if line[1] == sku)
        stock[PHARMACY, sku] = round(a_round * rng.uniform(1.1, 1.4))
        if rng.random() < 0.6:
            open_orders.append((sku, round(a_round * rng.uniform(0.5, 1.1)), rng.choice([2, 3])))
    return Scenario(size, rounds, needs, requests, events, stock, open_orders)


def _events(rng: random.Random, size: Size, rounds: int, level: Level) -> list[Event]:
    count = size.events or rng.randint(*catalog.EVENT_COUNTS[level])
    kinds = rng.sample(get_args(Kind), 4) + rng.sample(get_args(Kind), 4)
    # One a round, and none in the last, where there would be no time to act. Short episodes double up.
    open_rounds = range(1, max(rounds, 2))
    when = rng.sample(open_rounds, len(open_rounds))
    events = [_event(rng, kinds[i], when[i % len(when)], size, rounds) for i in range(count)]
    return sorted(events, key=lambda event: event.round)


def _event(rng: random.Random, kind: Kind, round_: int, size: Size, rounds: int) -> Event:
    today = first_day(round_)
    if kind == "mass_casualty":
        start = today + DAYS_A_ROUND  # an ordinary order placed today arrives that morning
        return Event(kind, round_, range(start, start + catalog.SURGE_DAYS))
    if kind == "disruption":
        return Event(kind, round_, range(today, today + catalog.DISRUPTION_DAYS))
    if kind == "breach":
        sku = rng.choice([sku for sku in size.skus if PRODUCTS[sku].critical])
        return Event(kind, round_, days_of(round_), sku, catalog.lot_id(sku, today))
    sku = rng.choice([sku for sku in size.skus if PRODUCTS[sku].shelf_life])
    lot = catalog.lot_id(sku, today - rng.choice([0, DAYS_A_ROUND]))
    return Event(kind, round_, range(today, first_day(rounds + 1)), sku, lot)
