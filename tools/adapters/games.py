"""Wraps a two-player game of PettingZoo as a task for self-play."""

import random
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from text_env import Call, Episode, Outcome, Simulation, Task, TextEnvError, WorstCase, tool

from ..extras import require
from .defaults import with_users
from .gym_text import as_json

# Without a large bonus for entropy, both sides settle on one line of play, and never meet another.
_DEFAULTS = {
    "history": 0,
    "turn_gamma": 1.0,
    "entropy_coef": 0.1,
    "max_steps": 150,
    "max_turns": 200,
    "tool_timeout": None,
}

_SEATS = "first", "second"


def pettingzoo_task(
    game: str | Callable[[], Any],
    *,
    describe: Callable[[Any], str] | None = None,
    instructions: str | None = None,
    opponent: Any = "policy",
    eval_opponent: Any = "random",
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """Create a task whose only tool, `move`, makes a move. The seed chooses the model's seat.

    Args:
        game: The id of a turn-based game, such as `classic/tictactoe-v3`, or a function that creates one. It
            must have two players, and an `action_mask`.
        describe: A function that converts a player's observation to text. The default names the occupied
            places of a board with one plane for each player, and otherwise writes JSON.
        instructions: The text that explains the rules to the model.
        opponent: Who plays the character `opponent` in training.
        eval_opponent: Who plays it on held-out problems.
        defaults: The task's default settings.
    """
    pettingzoo = require("pettingzoo", "pettingzoo pygame-ce")
    make = partial(pettingzoo.make, "aec", game) if isinstance(game, str) else game
    try:
        with closing(make()) as example:
            example.reset(seed=0)
            players, (observation, *_, info) = len(example.possible_agents), example.last()
    except Exception as error:  # PettingZoo has errors of its own, and a game may lack a library.
        raise TextEnvError(f"PettingZoo cannot create {game}: {error}") from None
    if players != 2 or _split(observation, info)[1] is None:
        raise TextEnvError(f"{game} must have two players, and an action_mask that lists its legal moves.")
    idle, to_text = SimpleQueue[Any](), describe or _board_text

    class Game(Simulation):
        env: Any = None

        def start(self, seed: int) -> str:
            try:
                self.env = idle.get_nowait()
            except Empty:
                self.env = make()
            self.env.reset(seed=seed)
            self._seat, self._total = random.Random(seed).randrange(2), 0.0
            self._agent = self.env.possible_agents[self._seat]
            self._let_opponent_move()
            return self._view()

        @tool
        def move(self, action: int) -> Outcome:
            """Make one of the legal moves."""
            if Call("move", {"action": action}) not in self.legal_calls():
                return Outcome(f"That move is not legal.\n{self._view()}")
            before = self._total
            self._step(action)
            self._let_opponent_move()
            return Outcome(self._view(), self._is_over, self._total - before)

        def legal_calls(self) -> list[Call]:
            return [Call("move", {"action": int(action)}) for action in np.flatnonzero(self._observe()[1])]

        def finish(self, episode: Episode) -> dict[str, float]:
            episode.metrics[f"lost as {_SEATS[self._seat]} player"] = self._total < 0 or not self._is_over
            return {}

        @classmethod
        def worst_case(cls) -> WorstCase:
            """Leaving a game costs as much as losing it."""
            return WorstCase(ending=-1.0)

        def close(self) -> None:
            if self.env is not None and isinstance(game, str):
                idle.put(self.env)  # Making a game can take longer than playing it.
            elif self.env is not None:
                self.env.close()

        @property
        def _is_over(self) -> bool:
            return any(self.env.terminations.values()) or any(self.env.truncations.values())

        def _let_opponent_move(self) -> None:
            while not self._is_over and self.env.agent_selection != self._agent:
                arguments: Any = self.ask("opponent", self._view(), self.legal_calls()).arguments
                self._step(arguments["action"])

        def _step(self, action: int) -> None:
            self.env.step(action)
            self._total += float(self.env.rewards[self._agent])

        def _observe(self) -> tuple[Any, Any]:
            agent = self._agent if self._is_over else self.env.agent_selection
            return _split(self.env.observe(agent), self.env.infos[agent])

        def _view(self) -> str:
            return to_text(self._observe()[0])

    return Task(
        simulation=Game,
        instructions=instructions or "Win the game against the other player.",
        characters={"opponent": opponent},
        eval_characters={"opponent": eval_opponent},
        defaults=with_users(_DEFAULTS, defaults),
    )


def _split(observation: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return an observation without its mask of legal moves, and that mask."""
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return observation.get("observation", observation), observation["action_mask"]
    return observation, info.get("action_mask")


def _board_text(observation: Any) -> str:
    planes = np.asarray(observation)
    if planes.ndim != 3 or planes.shape[-1] != 2:
        return as_json(observation)
    owners = ("mine" if own else "theirs" if other else "free" for own, other in planes.reshape(-1, 2))
    return "Board:" + "".join(f" {owner} {place}" for place, owner in enumerate(owners))
