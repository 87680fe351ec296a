"""Wraps a Gymnasium environment as a task."""

import copy
import inspect
import random
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from text_env import Call, Outcome, Simulation, Task, TextEnvError, WorstCase, tool

from ..extras import require
from .defaults import with_users
from .gym_actions import Actions
from .gym_text import as_result, default_parts, parts_in, rendered

_DEFAULTS = {"constrain": "required", "history": 0, "turn_gamma": 0.98}
_DEFAULT_MAX_TURNS = 100  # used when the environment has no step limit
_SAMPLED_STEPS = 2000
_SAMPLING_SECONDS = 20  # Only an environment that takes over 10 ms for a step gets fewer steps.
_MAX_REFUSALS = 100  # After this many illegal moves in a row, the sampled episode is given up.


def gymnasium_task(
    environment: str | Callable[[], Any],
    *,
    actions: Sequence[str] | None = None,
    describe: Callable[..., Any] | None = None,
    instructions: str | None = None,
    policies: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    **options: Any,
) -> Task:
    """Create a task whose only tool, `act`, steps a Gymnasium environment and gives the step's reward.

    Args:
        environment: A registered environment id, or a function that creates an environment.
        actions: Names for the actions of a `Discrete` space, in order. Without names, the model writes
            numbers.
        describe: A function that converts an observation to text. If it needs a second argument, it also gets
            `info`. It may return a list of texts and pictures. The default shows pixels as a picture, and
            writes anything else as JSON, with numbers rounded to 4 decimals.
        instructions: The text that explains the rules and the goal to the model.
        policies: Scripted baselines to offer in addition to the built-in `random` policy.
        defaults: The task's default settings. `max_turns` is the environment's step limit unless you set it
            here.
        **options: Keyword arguments for `gymnasium.make`. With a `render_mode` of `ansi` or `rgb_array`,
            the model also sees each frame.
    """
    gymnasium = require("gymnasium", "gymnasium")
    if options and not isinstance(environment, str):
        raise TextEnvError(
            f"'{min(options)}' is an option for gymnasium.make, which is only called for an environment id. "
            "Pass an id, or set the option inside your function."
        )
    make = partial(gymnasium.make, environment, **options) if isinstance(environment, str) else environment
    try:
        with closing(make()) as example:
            space, step_limit = example.action_space, example.spec and example.spec.max_episode_steps
            is_builtin = type(example.unwrapped).__module__.startswith("gymnasium.envs.")
    except gymnasium.error.Error as error:
        raise TextEnvError(f"Gymnasium cannot create {environment}: {error}") from None
    converter, to_text = Actions(space, actions, gymnasium.spaces), describe or default_parts
    takes_info = describe is not None and _needs_two_arguments(describe)
    # Making an environment can take longer than an episode. Gymnasium's own keep nothing over a reset.
    idle, is_reusable = SimpleQueue[Any](), is_builtin and isinstance(environment, str)

    class Environment(Simulation):
        env: Any = None

        def start(self, seed: int) -> Any:
            try:
                self.env = idle.get_nowait()
            except Empty:
                self.env = make()
            return as_result(self._observe(*self.env.reset(seed=seed)))

        @tool
        def act(self, action: converter.hint) -> Outcome:  # type: ignore[name-defined]
            observation, reward, terminated, truncated, info = self.env.step(converter.read(action))
            text = as_result([*self._observe(observation, info), f"Reward: {float(reward):g}"])
            done = bool(terminated or truncated)
            return Outcome(text, done, float(reward), truncated=done and not terminated)

        act.__doc__ = f"Take one step. {converter.description}"

        if converter.can_list:

            def legal_calls(self) -> list[Call]:
                return converter.calls(self._mask)

        def _observe(self, observation: Any, info: Mapping[str, Any]) -> list[Any]:
            self._mask, frames = info.get("action_mask"), rendered(self.env)
            described = to_text(observation, info) if takes_info else to_text(observation)  # type: ignore[call-arg]
            parts = parts_in(described)
            if not isinstance(parts[0], str):
                return parts if np.array_equal(frames, parts[:1]) else frames + parts
            is_hidden = parts == [""] and self.env.render_mode == "rgb_array"
            return frames if is_hidden else [*frames, f"Observation: {parts[0]}", *parts[1:]]

        @classmethod
        @cache
        def worst_case(cls) -> WorstCase | None:
            return _sampled_worst_case(make)

        def close(self) -> None:
            if self.env is not None and is_reusable and self.env.render_mode in (None, "ansi"):
                idle.put(self.env)
            elif self.env is not None:
                self.env.close()

    def random_policy(question: str) -> Generator[Call, str, None]:
        action_space, transcript = copy.deepcopy(space), question
        for step in count():
            action_space.seed(random.Random(f"{step} {transcript}").getrandbits(31))
            transcript += yield converter.call(np.ravel(action_space.sample()).tolist())

    # Gymnasium's own environments never wait, so they need neither threads nor a time limit.
    limits = {"max_turns": step_limit or _DEFAULT_MAX_TURNS} | ({"tool_timeout": None} if is_builtin else {})
    return Task(
        simulation=Environment,
        instructions=instructions
        or "Act in the environment, step by step, to earn as much reward as you can.",
        policies={**({} if converter.can_list else {"random": random_policy}), **(policies or {})},
        defaults=with_users(_DEFAULTS | limits, defaults),
    )


def _needs_two_arguments(function: Callable[..., str]) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function, such as `str`, may have no signature.
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return len(positional) > 1 and (
        positional[1].default is positional[1].empty or positional[1].name == "info"
    )


def _sampled_worst_case(make: Callable[[], Any]) -> WorstCase | None:
    """Return the lowest rewards of seeded random play, or None if none of them is negative."""
    turn = ending = 0.0
    deadline = time.monotonic() + _SAMPLING_SECONDS
    with closing(make()) as env:
        actions, is_over, refusals = copy.deepcopy(env.action_space), True, 0
        actions.seed(0)
        for step in range(_SAMPLED_STEPS):
            if step and time.monotonic() > deadline:
                break
            if is_over:
                env.reset(seed=step)
            try:
                _, reward, terminated, truncated, _ = env.step(actions.sample())
            except Exception:  # Some environments refuse an illegal move in this way.
                refusals += 1
                is_over = refusals % _MAX_REFUSALS == 0
                continue
            is_over, refusals = terminated or truncated, 0
            if terminated:
                ending = min(ending, float(reward))
            else:
                turn = min(turn, float(reward))
    return WorstCase(turn, ending) if turn or ending else None
