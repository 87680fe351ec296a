"""Each method is a generator that trains one step for each item that it yields."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import Any

from text_env import Episode, Problem, TextEnvError, TextHistory
from text_env.algorithms.actions import contexts_of
from text_env.algorithms.sft import SFT
from text_env.models.policy import Context
from text_env.rollout.players.player import Player, Stop, WrittenTurn
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.state import EpisodeState
from text_env.training.trainer import Trainer
from text_env.training.warm_start import _without_targets

from .gigpo import GiGPO

Steps = Iterator[object]
_REPLAYED, _BUFFER = 16, 256
_SFT_RATE = 1e-3


class Switching(Player):
    """The model plays, except where `other` returns a stored turn or another player."""

    def __init__(self, model: Player, other: Callable[[EpisodeState], WrittenTurn | Player | None]) -> None:
        self._model, self._other = model, other
        self.tokenizer, self.engine, self.eos_ids = model.tokenizer, model.engine, model.eos_ids
        self.context_window, self.max_new_tokens = model.context_window, model.max_new_tokens

    async def take_turn(self, state: EpisodeState, *arguments: Any) -> WrittenTurn | Stop:
        choice = self._other(state) or self._model
        return choice if isinstance(choice, WrittenTurn) else await choice.take_turn(state, *arguments)


def plain(trainer: Trainer, draw: random.Random) -> Steps:
    while True:
        yield trainer.step()


def by_turn(trainer: Trainer, draw: random.Random) -> Steps:
    trainer.algorithm = GiGPO(**vars(trainer.algorithm))
    return plain(trainer, draw)


def branched(trainer: Trainer, draw: random.Random) -> Steps:
    """A group is one episode and its continuations from a random turn. Earlier turns get no loss."""
    size = trainer.algorithm.episodes_per_problem
    for step in count():
        trunks = list(trainer.play(trainer.problems.draw(trainer.settings.batch_size // size), step))
        forks = [(trunk, draw.randrange(len(trunk.turns))) for trunk in trunks]
        plans = {draw.getrandbits(62): fork for fork in forks for _ in range(size - 1)}

        def replayed(state: EpisodeState, plans: Any = plans) -> WrittenTurn | None:
            (trunk, fork), number = plans[state.seed], len(state.episode.turns)
            if number >= fork:
                return None
            turn = trunk.turns[number]
            stored = TextHistory.from_segments(trunk.histories[turn.context].segments[: turn.segment + 1])
            if stored.token_ids[: len(state.history.token_ids)] != state.history.token_ids:
                raise TextEnvError("The simulation does not replay exactly.")
            return WrittenTurn(deepcopy(stored.last_turn))

        problems = [trunk.problem for trunk, _ in plans.values()]
        branches, episodes = iter(_play(trainer, replayed, problems, list(plans))), []
        for trunk, fork in forks:
            for episode in trunk, *(next(branches) for _ in range(size - 1)):
                for turn in episode.turns[:fork]:
                    episode.histories[turn.context].segments[turn.segment].source = "forced"
                episodes.append(episode)
        yield trainer.learn(episodes)


def takeover(trainer: Trainer, draw: random.Random, model_plays: bool = True) -> Steps:
    """The expert continues from a random context that the model reached. Its turns get the SFT loss."""
    expert = ScriptedPlayer.of_task(trainer.task, "expert")
    for group in trainer.optimizer.param_groups:
        group["lr"] = _SFT_RATE
    while True:
        problems = trainer.problems.draw(trainer.settings.batch_size)
        starts = {draw.getrandbits(62): draw.randrange(4) * model_plays for _ in problems}

        def player(state: EpisodeState, starts: Any = starts) -> Player | None:
            return expert if state.context >= starts[state.seed] else None

        episodes = zip(_play(trainer, player, problems, list(starts)), starts.values(), strict=True)
        yield _imitate(trainer, [contexts_of(replace(e, histories=e.histories[k:])) for e, k in episodes], 4)


def demonstrations(trainer: Trainer, draw: random.Random) -> Steps:
    """The control for `takeover`: the expert plays from the start, as in a longer warm start."""
    return takeover(trainer, draw, model_plays=False)


def self_imitation(trainer: Trainer, draw: random.Random) -> Steps:
    """After each GRPO step, SFT replays some recent episodes that were the best of their group."""
    buffer, size = deque[Episode](maxlen=_BUFFER), trainer.algorithm.episodes_per_problem
    while True:
        episodes, _ = trainer.step()
        for group in (episodes[start : start + size] for start in range(0, len(episodes), size)):
            best = max(group, key=lambda episode: episode.score or 0)
            buffer += [best] * ((best.score or 0) > fmean(episode.score or 0 for episode in group))
        chosen = draw.sample(buffer, min(len(buffer), _REPLAYED))
        yield _imitate(trainer, list(map(contexts_of, chosen)), _REPLAYED)


def _play(trainer: Trainer, other: Any, problems: Sequence[Problem], seeds: list[int]) -> list[Episode]:
    environment = trainer.environment.with_player(Switching(trainer.environment.player, other))
    trainer.rollouts._send_weights()
    return environment.play(trainer.task, problems, seeds)


def _imitate(trainer: Trainer, episodes: list[list[Context]], batch_size: int) -> None:
    options = replace(trainer.update.options, temperature=1, epochs=1, mini_batch_size=batch_size)
    if examples := [list(map(_without_targets, contexts)) for contexts in episodes if contexts]:
        replace(trainer.update, options=options)(SFT(), examples, seed=0)


METHODS: dict[str, Callable[[Trainer, random.Random], Steps]] = {
    "ppo": plain,
    "grpo": plain,
    "branched": branched,
    "gigpo": by_turn,
    "self-imitation": self_imitation,
    "takeover": takeover,
    "demonstrations": demonstrations,
}
