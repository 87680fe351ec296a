"""Decides who plays each character, and has them reply."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...config.seeds import keyed_seed
from ...config.settings import PlaySettings
from ...dialects.dialect import Dialect
from ...endpoints.endpoint import Endpoint, endpoint_for
from ...errors import unknown
from ...records.episode import Episode, Problem
from ...tasks.characters import POLICY, RANDOM, START, Ask, checked_characters
from ...tasks.task import Task
from ..execution.task_code import CharacterFailed, CharacterOverflowed
from ..failures import FailureLimit
from ..loop import EpisodeLoop
from ..players.player import Player
from ..state import EpisodeState
from .speakers import Cue, EndpointSpeaker, FunctionSpeaker, Speaker, stand_in


class StandIns:
    """A cast that loads no model and calls no server. Functions play as usual, and others have a stand-in.

    Its replies depend only on the problem and the question. They are kept in `replies`, so that a function
    which samples gives a repeated episode the same ones.
    """

    def __init__(self, replies: dict[str, str] | None = None) -> None:
        self.replies = {} if replies is None else replies

    def prepare(self, task: Task, problems: Iterable[Problem]) -> None:
        """Load whoever these problems need. Call it outside an engine's session."""

    async def reply(self, loop: EpisodeLoop | None, state: EpisodeState, ask: Ask) -> str:
        assert state.task is not None
        problem, player = state.episode.problem, state.task.characters[ask.name]
        seed = keyed_seed(repr([problem, len(state.episode.replies), ask.name, ask.messages, ask.moves]))
        if (text := self.replies.get(str(seed))) is None:
            speaker = FunctionSpeaker(player) if callable(player) else stand_in
            text = self.replies.setdefault(str(seed), await speaker(Cue(ask, seed, state, loop)))
        return text

    def record(self, episodes: Iterable[Episode]) -> None:
        """Note how a batch of episodes went."""


class StoredCast(StandIns):
    """Repeats the replies of stored episodes, which are known by the sampling seeds of their replays."""

    def __init__(self, stored: Mapping[int | None, Episode]) -> None:
        self._stored = stored

    async def reply(self, loop: EpisodeLoop | None, state: EpisodeState, ask: Ask) -> str:
        stored = self._stored[state.seed]
        for reply in stored.replies[len(state.episode.replies) :][:1]:
            if reply.name == ask.name:
                return reply.text
        if stored.unscored is None and "cutoff" in stored.notes:
            raise CharacterOverflowed(stored.notes["cutoff"])
        raise CharacterFailed(stored.unscored or f"The stored episode has no further reply of {ask.name}.")


class Cast(StandIns):
    """`player` is the current policy, if it has an engine. `start` names the starting model."""

    def __init__(
        self, task: Task, settings: PlaySettings, player: Player, dialect: Dialect, start: str | None = None
    ) -> None:
        self._settings, self._player, self._dialect = settings, player, dialect
        self._start = start or settings.model.name_or_path
        flags = settings.characters
        self._recast = checked_characters("characters", flags.players)
        self._recast_held_out = checked_characters("eval_characters", flags.eval_players)
        names = [name for member in task.members.values() for name in member.characters]
        for name in {*self._recast, *self._recast_held_out}.difference(names) if names else ():
            raise unknown("character", name, names)
        self._speakers: dict[Any, Speaker] = {}
        self._failures = FailureLimit("A character", settings.rollout.max_failures)
        self._reasons: dict[int, str] = {}

    def prepare(self, task: Task, problems: Iterable[Problem]) -> None:
        for problem in {(problem.task, problem.split): problem for problem in problems}.values():
            member = task.for_problem(problem)
            for name in member.characters:
                if (key := _key(player := self._player_of(name, member, problem))) not in self._speakers:
                    self._speakers[key] = self._speaker(player, member)

    async def reply(self, loop: EpisodeLoop | None, state: EpisodeState, ask: Ask) -> str:
        episode = state.episode
        assert state.task is not None
        assert episode.problem is not None
        player = self._player_of(ask.name, state.task, episode.problem)
        seed = keyed_seed(state.seed or 0, "character", len(episode.replies))
        try:
            return await self._speakers[_key(player)](Cue(ask, seed, state, loop))
        except CharacterFailed as failure:
            self._reasons[id(episode)] = str(failure)
            raise

    def record(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self._failures.record(self._reasons.pop(id(episode), None) and episode.unscored)

    def _player_of(self, name: str, task: Task, problem: Problem) -> Any:
        """On held-out problems, nobody changes with training, so that a gain is the policy's own."""
        player = self._recast.get(name, task.characters[name])
        if problem.split != "train":
            fixed = task.eval_characters | self._recast_held_out
            player = fixed.get(name, START if player == POLICY else player)
        return player

    def _speaker(self, player: Any, task: Task) -> Speaker:
        settings, own = self._settings, self._settings.characters
        if player == RANDOM or (player == POLICY and self._player.engine is None):
            return stand_in
        if isinstance(player, Endpoint):
            return EndpointSpeaker(player, own)
        if callable(player):
            return FunctionSpeaker(player)
        is_recast = player in (*self._recast.values(), *self._recast_held_out.values())
        if own.endpoint and is_recast and player not in (POLICY, START):
            return EndpointSpeaker(
                endpoint_for(settings.requests, own.endpoint, player, own.key_variable), own
            )
        from ...models.policy import Policy  # These import torch, which the others do not need.
        from ..players.model import ModelPlayer
        from .local import LocalSpeaker

        if isinstance(model := self._player, ModelPlayer) and player in (POLICY, START):
            if player == POLICY:
                return LocalSpeaker(model, model.engine, self._dialect, own)
            policy: Policy | None = getattr(model.engine, "policy", None)
            has_adapter = policy and hasattr(policy.model, "disable_adapter") and not policy.is_sharded
            if policy and has_adapter and policy.base_name == self._start.partition("@")[0]:
                return LocalSpeaker.of_base(model, policy, self._dialect, own)
        return LocalSpeaker.load(self._start if player == START else player, task, settings, player == START)


def _key(player: Any) -> Any:
    return player if isinstance(player, str) else id(player)
