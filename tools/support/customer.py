"""The customer's hidden goal, and a scripted customer who follows it."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

_CANCELLING = (
    "Please cancel my {item}.",
    "I no longer want the {item} that I ordered.",
    "Can you cancel my order?",
)
_MOVING = "Please send my {item} to {new_address}.", "I have moved to {new_address}. Can you update my order?"
_NUMBER = "My order number is {order}.", "It is order {order}."
_PATIENCE = 3


def goal(row: Any) -> str:
    wish = f"sent to {row['new_address']}" if row["new_address"] else "cancelled"
    return f"You ordered a {row['item']}, and want it {wish}. Your order number is {row['order']}."


def scripted_customer(messages: Sequence[Mapping[str, str]], *, row: Any, seed: int) -> str:
    """State the wish, give the order number when it is asked for, and leave after any other reply."""
    draw, said = random.Random(seed), [m["content"] for m in messages if m["role"] == "assistant"]
    if not said:
        wish = draw.choice(_MOVING if row["new_address"] else _CANCELLING)
        return " ".join([wish, *draw.sample(_NUMBER, draw.randint(0, 1))]).format(**row)
    is_asked = re.search(r"\b(number|id|which order)\b", messages[-1]["content"], re.IGNORECASE)
    if is_asked and str(row["order"]) not in " ".join(said):
        return draw.choice(_NUMBER).format(**row)
    return "Yes, please." if "?" in messages[-1]["content"] and len(said) < _PATIENCE else "Thank you. [END]"
