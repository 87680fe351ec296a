"""Wraps a simulator that owns its loop as a task. It runs in a greenlet, which pauses at each decision."""

import random
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass
from threading import Lock
from typing import Any

import greenlet
import numpy as np

from text_env import BadArguments, Call, Episode, Outcome, Simulation, Task, TextEnvError, WorstCase, tool

from .defaults import with_users

Simulator = Callable[[int, Callable[..., Any]], Any]
_MAX_DECISIONS, _PROBED_DECISIONS = 10_000, 20
_DEFAULTS = {"history": 0, "max_turns": _MAX_DECISIONS}
_UNNAMED = "outcome"  # The name of a reward that is a plain number.
_NO_DEFAULT: Any = object()
_GLOBAL_GENERATORS = Lock()


def decision_task(
    simulator: Simulator,
    *,
    instructions: str | None = None,
    policies: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """Create a task from a function that runs a whole simulation, and calls `decide` for each decision.

    `decide(text, options, default=..., reward=...)` returns the option that the model has chosen. The
    `default` options make up the policy named `default`. `reward` is any reward since the last decision.

    Args:
        simulator: A function of a seed and `decide`. It returns the final reward, as a number or named
            components. Its first decisions are run once now, to see how it gives rewards and draws numbers.
        instructions: The text that explains the rules and the goal to the model.
        policies: Scripted baselines to offer in addition to `default` and `random`.
        defaults: The task's default settings.
    """
    gives_rewards, uses_global_generators = _probe(simulator)

    class Decisions(Simulation):
        run: _Run | None = None

        def start(self, seed: int) -> str:
            self.run, self._seed = _Run(simulator, seed, uses_global_generators), seed
            self.run.resume()
            return self.run.decision.text if self.run.decision else "There is nothing to decide."

        def legal_calls(self) -> list[Call]:
            assert self.run is not None
            if (decision := self.run.decision) is None:
                return [_DefaultCall("choose", {"option": "end"})]
            kinds = {label: _DefaultCall if label == decision.default else Call for label in decision.options}
            return [kind("choose", {"option": label}) for label, kind in kinds.items()]

        @tool
        def choose(self, option: str) -> Outcome:
            """Choose one of the options."""
            assert self.run is not None
            if decision := self.run.decision:
                if (label := option.strip()) not in decision.options:
                    raise BadArguments(f"Choose one of: {' | '.join(decision.options)}")
                self.run.resume(decision.options[label])
            decision, reward = self.run.decision, self.run.take_rewards()
            return Outcome(decision.text if decision else "The simulation has ended.", not decision, reward)

        def finish(self, episode: Episode) -> Any:
            """If the model has stopped early, the remaining decisions are random, so it escapes no cost."""
            run, draw = self.run, random.Random(self._seed)
            assert run is not None
            for _ in range(_MAX_DECISIONS):
                if run.decision is None:
                    return run.final_reward()
                run.resume(draw.choice(list(run.decision.options.values())))
            raise TextEnvError(f"The simulator has not returned after {_MAX_DECISIONS:,} further decisions.")

        @classmethod
        def worst_case(cls) -> WorstCase:
            return WorstCase()

        def close(self) -> None:
            if self.run is not None:
                self.run.close()

    # A final reward also bills earlier decisions, which the critic cannot see, so it must not be relied on.
    credit = {"turn_gamma": 0.99} if gives_rewards else {"turn_gamma": 1.0, "turn_lam": 1.0}
    return Task(
        simulation=Decisions,
        instructions=instructions
        or "Choose one of the options each time, to earn as much reward as you can.",
        policies={"default": _default_policy, **(policies or {})},
        defaults=with_users(_DEFAULTS | credit, defaults),
    )


class _DefaultCall(Call):
    """The call for the option that the simulator's own rule would choose."""


def _default_policy(text: str, *, legal_calls: Callable[[], list[Call]]) -> Generator[Call, str, None]:
    while call := next((call for call in legal_calls() if isinstance(call, _DefaultCall)), None):
        text = yield call
    raise TextEnvError(f"The policy `default` needs `default=` in each `decide`: {text!r:.80}")


@dataclass(frozen=True)
class _Decision:
    text: str
    options: dict[str, Any]
    """The options by their texts."""
    default: str | None


class _Run:
    """One run of a simulator. With `isolated`, it has its own state of the global random generators."""

    def __init__(self, simulator: Simulator, seed: int, isolated: bool) -> None:
        self.decision: _Decision | None = None
        self.has_given_rewards = self._has_returned = False
        self._rewards: dict[str, float] = {}
        self._result: Any = None
        self._greenlet = greenlet.greenlet(lambda _: simulator(seed, self._decide))
        self._greenlet.gr_context = copy_context()
        self._generators: Any = None
        if isolated:
            self._generators = (
                random.Random(f"global {seed}").getstate(),
                np.random.RandomState([seed % 2**32, 1]).get_state(),
            )

    def resume(self, option: Any = None) -> None:
        """Run the simulator until its next decision or its end."""
        self.decision = None
        try:
            with self._own_generators() if self._generators else nullcontext():
                result = self._greenlet.switch(option)
        except TextEnvError:
            raise
        except Exception as error:  # It is a fault of the task, and no result to show to the model.
            place = traceback.extract_tb((error.__cause__ or error).__traceback__ or error.__traceback__)[-1]
            raise TextEnvError(
                f"The simulator raised {type(error).__name__}: {error} "
                f"({place.filename}, line {place.lineno})"
            ) from error
        if self._greenlet.dead:
            self._result, self._has_returned = result, True

    @property
    def generators_key(self) -> Any:
        """A value that changes when the simulator draws from a global generator, or seeds one."""
        assert self._generators is not None
        python, (_, words, position, *_) = self._generators
        return python, np.asarray(words).tobytes(), position

    def take_rewards(self) -> dict[str, float] | None:
        rewards, self._rewards = self._rewards, {}
        return rewards or None

    def final_reward(self) -> Any:
        if not self._has_returned:
            raise TextEnvError("The simulator was stopped before it returned.")
        if self._result is None and not self.has_given_rewards:
            raise TextEnvError("The simulator must return the episode's reward, but returned None.")
        if not self._rewards or not isinstance(self._result, Mapping | float | int | np.number | None):
            return {} if self._result is None else self._result
        self._add(self._result)
        return self._rewards

    def close(self) -> None:
        """Unwind a simulator that is still paused, so that its `finally` blocks run."""
        with suppress(greenlet.error):  # After a time-out, it belongs to another thread.
            self._greenlet.throw()

    def _decide(
        self, text: Any, options: Iterable[Any], default: Any = _NO_DEFAULT, reward: Any = None
    ) -> Any:
        if greenlet.getcurrent() is not self._greenlet or (caller := self._greenlet.parent) is None:
            raise TextEnvError("`decide` must be called on the thread that the simulator was started on.")
        listed = [] if isinstance(options, str) else list(options)
        by_label = {str(option).strip(): option for option in listed}
        if not listed or len(by_label) < len(listed) or any(" object at 0x" in label for label in by_label):
            raise TextEnvError(
                f"`decide` needs a list of options with different texts, but got {listed or options!r:.200}."
            )
        label = next(
            (label for label, option in by_label.items() if option is default or option == default), None
        )
        if label is None and default is not _NO_DEFAULT:
            raise TextEnvError(f"The default {default!r:.80} is not one of the options {listed!r:.200}.")
        self._add(reward)
        self.has_given_rewards |= reward is not None
        self.decision = _Decision(f"{text}\nOptions: {' | '.join(by_label)}", by_label, label)
        return caller.switch()

    def _add(self, reward: Any) -> None:
        parts = reward if isinstance(reward, Mapping) else {} if reward is None else {_UNNAMED: reward}
        for name, value in parts.items():
            self._rewards[name] = self._rewards.get(name, 0.0) + value

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        with _GLOBAL_GENERATORS:
            outer = _swap_generators(self._generators)
            try:
                yield
            finally:
                self._generators = _swap_generators(outer)


def _swap_generators(states: Any) -> Any:
    earlier = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return earlier


def _probe(simulator: Simulator) -> tuple[bool, bool]:
    """Return whether the simulator passes rewards to `decide`, and whether it uses a global generator."""
    if not callable(simulator):
        raise TextEnvError(
            f"decision_task takes a function of a seed and `decide`, but got {simulator!r:.80}."
        )
    with closing(_Run(simulator, 0, isolated=True)) as run:
        before = run.generators_key
        run.resume()
        for _ in range(_PROBED_DECISIONS):
            if decision := run.decision:
                run.resume(decision.options[decision.default or next(iter(decision.options))])
        return run.has_given_rewards, run.generators_key != before
