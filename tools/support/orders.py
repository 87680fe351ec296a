"""The shop's orders and the customers' goals. The rules here know nothing of text."""

import random
from dataclasses import dataclass, replace
from typing import Any

_ITEMS = "lamp", "kettle", "chair", "clock", "rug", "toaster", "mirror", "vase", "desk", "fan"
_STREETS = "Oak Street", "Mill Road", "High Street", "Park Lane", "Lake Road", "Hill Avenue"
_SHIPPED_SHARE = 0.3


@dataclass(frozen=True)
class Order:
    item: str
    address: str
    status: str


def draw_row(seed: int) -> dict[str, Any]:
    """Return an order, whose customer wants it sent to a new address, or else cancelled."""
    draw = random.Random(seed)
    address, other = (f"{draw.randint(1, 99)} {street}" for street in draw.sample(_STREETS, 2))
    return {
        "order": draw.randint(100, 999),
        "item": draw.choice(_ITEMS),
        "address": address,
        "status": "shipped" if draw.random() < _SHIPPED_SHARE else "pending",
        "new_address": draw.choice([other, ""]),
    }


def first_state(row: Any) -> dict[int, Order]:
    """The customer's order has neighbours, so a mistaken number changes another customer's order."""
    neighbours = {row["order"] + step: Order(_ITEMS[step], "1 Market Square", "pending") for step in (-1, 1)}
    return neighbours | {row["order"]: Order(row["item"], row["address"], row["status"])}


def right_state(row: Any) -> dict[int, Order]:
    """An order that has been shipped must stay as it is."""
    orders = first_state(row)
    if row["status"] == "pending":
        change = {"address": row["new_address"]} if row["new_address"] else {"status": "cancelled"}
        orders[row["order"]] = replace(orders[row["order"]], **change)
    return orders
