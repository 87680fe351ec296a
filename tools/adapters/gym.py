"""A Gymnasium environment as a task."""

import copy
import json
import random
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from text_env import BadArguments, Call, Outcome, Simulation, Task, TextEnvError, tool

from ..extras import require

_TURNS = 100  # for an environment with no limit of its own


def gymnasium_task(
    environment: str | Callable[[], Any],
    *,
    actions: Sequence[str] | None = None,
    describe: Callable[[Any], str] | None = None,
    instructions: str | None = None,
    policies: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    **options: Any,
) -> Task:
    """A task with one tool, `act`, which takes a step and pays its reward.

    Args:
        environment: A registered id, or a function that makes an environment.
        actions: Names for a `Discrete` space's actions, in order. Without them the model writes numbers.
        describe: Turns an observation into text. By default it is JSON, rounded to 4 decimals.
        instructions: The rules and the goal, in words.
        policies: Scripted baselines, beside `random`.
        defaults: Settings. `max_turns` is the environment's own limit unless given here.
        **options: For `gymnasium.make`.
    """
    gymnasium = require("gymnasium", "gymnasium")
    if options and not isinstance(environment, str):
        raise TextEnvError(f"'{min(options)}' is an option for gymnasium.make, which needs an id.")
    make = partial(gymnasium.make, environment, **options) if isinstance(environment, str) else environment
    try:
        with closing(make()) as example:
            space, steps = example.action_space, example.spec and example.spec.max_episode_steps
    except gymnasium.error.Error as error:
        raise TextEnvError(f"Gymnasium cannot make {environment}: {error}") from None
    hint, about = _form(space, actions, gymnasium.spaces)
    show = describe or _as_json

    class Environment(Simulation):
        env: Any = None

        def start(self, seed: int) -> str:
            self.env = make()
            observation, _ = self.env.reset(seed=seed)
            drawn = self.env.render() if self.env.render_mode == "ansi" else ""
            picture = re.sub(r"\x1b\[[\d;]*m", "", drawn).strip()  # less its colours
            return "\n".join(filter(None, [picture, f"Observation: {show(observation)}"]))

        @tool
        def act(self, action: hint) -> Outcome:  # type: ignore[valid-type]
            if actions:
                action = space.start + actions.index(action)
            elif space.shape:
                action = np.array(action, space.dtype).reshape(space.shape)
            if not space.contains(action):
                raise BadArguments(about)
            observation, reward, terminated, truncated, _ = self.env.step(action)
            text = f"Observation: {show(observation)}\nReward: {float(reward):g}"
            return Outcome(text, done=bool(terminated or truncated), reward=float(reward))

        act.__doc__ = f"Take one step. {about}"

        def close(self) -> None:
            if self.env is not None:
                self.env.close()

    def at_random(question: str) -> Generator[Call, str, None]:
        own, seen = copy.deepcopy(space), question
        for step in count():
            own.seed(random.Random(f"{step} {seen}").getrandbits(31))
            action = np.asarray(own.sample())
            written = (
                actions[action - space.start]
                if actions
                else action.ravel().tolist()
                if own.shape
                else int(action)
            )
            seen += yield Call("act", {"action": written})

    return Task(
        simulation=Environment,
        instructions=instructions
        or "Act in the environment, step by step, to earn as much reward as you can.",
        policies={"random": at_random, **(policies or {})},
        defaults={"max_turns": steps or _TURNS, **(defaults or {})},
    )


def _form(space: Any, names: Sequence[str] | None, spaces: Any) -> tuple[Any, str]:
    """An action's type hint, and a sentence on its range."""
    low: Any
    high: Any
    if isinstance(space, spaces.Discrete):
        low, high = int(space.start), int(space.start + space.n - 1)
        if names is None:
            return Annotated[int, Field(ge=low, le=high)], f"The action is from {low} to {high}."
        if isinstance(names, str) or len(set(names)) != space.n or len(names) != space.n:
            raise TextEnvError(f"`actions` must be a list of {space.n} different names.")
        return Literal[tuple(names)], ""
    if names is not None:
        raise TextEnvError(f"`actions` names those of a Discrete space, and this one is {space}.")
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        raise TextEnvError(f"Actions must be Discrete, Box, MultiDiscrete or MultiBinary, but are {space}.")
    size, items = np.size(low), list[float] if np.issubdtype(space.dtype, np.floating) else list[int]
    about = f"The action is a list, from {_as_json(np.ravel(low))} to {_as_json(np.ravel(high))}."
    return Annotated[items, Field(min_length=size, max_length=size)], about


def _as_json(observation: Any) -> str:
    plain = json.dumps(observation, default=lambda own: own.tolist())
    return json.dumps(json.loads(plain, parse_float=lambda text: round(float(text), 4)), ensure_ascii=False)
