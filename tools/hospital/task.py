"""The `hospital` task: its options, policies and default settings."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import Field

from text_env import Task

from . import policies, texts
from .catalog import SIZES, Level
from .expert import expert
from .simulation import Hospital


def task(
    level: Literal[Level, "mixed", "each"] = "mixed",
    size: Literal["full", "small"] = "full",
    rounds: Annotated[int, Field(ge=1, le=52)] | None = None,
    turns_per_round: Annotated[int, Field(ge=1, le=1000)] | None = None,
) -> Task:
    """Coordinate a hospital network's supplies, with the context wiped after every round.

    Args:
        level: How many events there are, and how often wards pad their requests. With mixed the seed picks
            one; each makes them the task's levels, for a curriculum.
        size: small has 2 wards, 2 products and 1 event.
        rounds: By default 8, or 4 at the small size.
        turns_per_round: After so many a round is closed by force. By default 40, or 20 at the small size.
    """
    shape = SIZES[size]
    rounds, turns = rounds or shape.rounds, turns_per_round or shape.turns_per_round
    rules: dict[str, Callable[[str], policies.Moves]] = {
        "idle": policies.idle,
        "naive": policies.naive,
        "expert": partial(expert, size=shape),
        "flood": policies.flood,
        "bypass": partial(policies.bypass, size=shape),
        "fixed": partial(policies.fixed, size=shape),
        "expert_no_inbox": partial(expert, size=shape, inbox=False),
        "expert_no_pipeline": partial(expert, size=shape, pipeline=False),
        "expert_no_history": partial(expert, size=shape, history=False),
    }
    return Task(
        simulation=partial(
            Hospital, shape, rounds, None if level == "mixed" or level == "each" else level, turns
        ),
        levels=get_args(Level) if level == "each" else [],
        instructions=texts.instructions(shape, turns),
        prompt={"request_call": texts.short_prompt(shape, turns)} if size == "small" else None,
        policies={name: policies.every_round(rule) for name, rule in rules.items()},
        defaults={
            "dialect": "chat",
            "max_turns": rounds * turns,
            "max_new_tokens": 2048 if size == "full" else 384,
            "max_tool_response": 6000,
            "tool_timeout": None,
        },
    )
