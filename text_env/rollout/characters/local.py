"""A local model that plays a character. The replies of all episodes are generated in one batch."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Self

import torch

from ...config.groups import CharacterSettings
from ...config.settings import PlaySettings
from ...dialects.chat import Chat
from ...dialects.codec import Codec, FarTooLong
from ...dialects.dialect import Dialect
from ...dialects.openings import opening_messages, plain_opening
from ...dialects.selection import select_dialect
from ...dialects.stopping import TurnOptions, TurnStopCondition
from ...dialects.thinking import Thinking
from ...dialects.tools.arguments import named
from ...engines.engine import Engine, Generation, GenerationRequest, SamplingParams
from ...engines.local import LocalEngine
from ...errors import TextEnvError
from ...models import machine
from ...models.loading.source import ModelSource, eos_ids
from ...models.policy import Policy
from ...records.episode import Call
from ...runs.base_model import base_of
from ...runs.folder import model_in
from ...runs.trained import precision_of
from ...tasks.characters import move_text
from ...tasks.data.chats.conversations import Conversation
from ...tasks.defaults import as_trained
from ...tasks.task import Task
from ..execution.task_code import CharacterFailed, CharacterOverflowed
from ..fitting import fit_to_model
from ..players.model import ModelPlayer
from ..scheduler import generate, generate_with
from ..state import NextTurn
from .speakers import Cue

_ASSISTANT = "\nAssistant:"


class LocalSpeaker:
    """It chats in its own template, and makes moves in `dialect`, as it would in training."""

    def __init__(
        self, like: ModelPlayer, engine: Engine, dialect: Dialect, settings: CharacterSettings
    ) -> None:
        sampling, self._max_tokens = SamplingParams(settings.temperature), settings.max_tokens
        self._player = ModelPlayer(engine, like.tokenizer, sampling, like.max_new_tokens, like.eos_ids)
        self._dialect, self._codec, self._lock = dialect, Codec(like.tokenizer, dialect.markers), Lock()

    @classmethod
    def of_base(
        cls, player: ModelPlayer, policy: Policy, dialect: Dialect, settings: CharacterSettings
    ) -> Self:
        """Play the policy without its adapter, in a second tree of modules that shares the frozen weights."""
        shared = {id(weight): weight for weight in policy.model.parameters() if not weight.requires_grad}
        twin: Any = deepcopy(policy.model, shared)
        twin.base_model.disable_adapter_layers()
        return cls(player, _engine(twin, policy.fast), dialect, settings)

    @classmethod
    def load(cls, name: str, task: Task, settings: PlaySettings, is_start: bool) -> Self:
        """Any model but the starting one keeps the format and the precision that it was trained in."""
        name, machines = str(model_in(Path(name))) if Path(name).is_dir() else name, settings.model
        source = ModelSource.open(name, machines.trust_remote_code, base_of(name))
        if not is_start:
            task, settings = as_trained(name, task, settings.replace(**precision_of(name)), ())
        source.tower.processor.size = settings.dialect.picture_size
        device = machine.set_up(machines.device, machines.num_threads).device
        model = source.load(settings.model.dtype, device, settings.model.load_in_4bit)
        engine, ends = _engine(model, machines.fast_path), eos_ids(model, source.tokenizer)
        settings = fit_to_model(settings, task, source.tokenizer, engine.context_window)
        limit = settings.sampling.max_new_tokens
        dialect = select_dialect(settings.dialect, task, source.tokenizer, ends, limit)
        player = ModelPlayer(engine, source.tokenizer, SamplingParams(), limit, ends)
        return cls(player, engine, dialect, settings.characters)

    async def __call__(self, cue: Cue) -> str:
        try:
            return await (self._chat(cue) if cue.ask.legal_calls is None else self._move(cue))
        except FarTooLong:
            raise CharacterOverflowed(f"The messages do not fit the context of {cue.ask.name}.") from None

    async def _chat(self, cue: Cue) -> str:
        (dialect, codec), conversation = self._chat_format, Conversation(cue.ask.messages)
        stops: tuple[str, ...]
        if isinstance(dialect, Chat):
            messages = opening_messages(
                "", conversation, dialect.template.has_system, codec.quote, "template"
            )
            prompt, stops = codec.quoted("prompt", dialect.template.render(messages)), ()
        else:
            prompt, stops = plain_opening(codec, "", conversation, _ASSISTANT, lambda said, _: said), ("\n",)
        room, stop = self._room(prompt.token_ids), TurnStopCondition(dialect, codec, stops)
        request = self._player.request(prompt.token_ids, None, (cue.seed,), stop, dialect.end_ids)
        ids = (
            await self._generate(cue, replace(request, max_new_tokens=min(room, self._max_tokens)))
        ).token_ids
        text = dialect.split(codec.decode([token for token in ids if token not in request.eos_ids]))[1]
        return (
            dialect.template.text_of(text) if isinstance(dialect, Chat) else text.partition("\n")[0]
        ).strip()

    async def _move(self, cue: Cue) -> str:
        ask, task = cue.ask, cue.state.task
        assert task is not None
        dialect = self._dialect.for_task(task)
        ids = dialect.opening(self._codec, task, ask.tools, Conversation(ask.messages)).token_ids
        self._room(ids)
        turn = NextTurn(ids, ask.tools, TurnOptions(), (cue.seed,), list(ask.legal_calls or ()))
        generation = await self._generate(cue, self._player.request_for(turn, dialect, self._codec, None))
        for call in dialect.read(self._codec.decode(generation.token_ids), ask.tools).calls:
            if call.name in ask.tools:
                return move_text(Call(call.name, named(ask.tools[call.name], call.arguments)))
        raise CharacterFailed(f"{ask.name} had no room to finish its move.")

    def _room(self, prompt_ids: list[int]) -> int:
        window = self._player.context_window
        if (room := window - len(prompt_ids) if window else self._max_tokens) < 1:
            raise FarTooLong
        return room

    async def _generate(self, cue: Cue, request: GenerationRequest) -> Generation:
        """The current policy's replies join the batch of its own turns."""
        if cue.loop and cue.loop.player.engine is self._player.engine:
            return await generate(request)
        return await generate_with(self._serve, request)

    def _serve(self, requests: Sequence[GenerationRequest]) -> list[Generation]:
        with self._lock:  # An agent may play on several threads.
            return self._player.engine.generate(requests)

    @cached_property
    def _chat_format(self) -> tuple[Dialect, Codec]:
        """A model without a chat template writes one line after `Assistant:`."""
        player, dialect = self._player, Dialect()
        if isinstance(self._dialect, Chat):
            dialect = self._dialect
        elif player.tokenizer.chat_template:
            with suppress(TextEnvError):
                dialect = Chat(player.tokenizer, Thinking(), {}, eos_ids=player.eos_ids)
        return dialect, Codec(player.tokenizer, dialect.markers, player.context_window)


def _engine(model: torch.nn.Module, fast_path: bool) -> LocalEngine:
    with torch.random.fork_rng([]):  # A new critic draws its weights, which must not change the run's draws.
        engine = LocalEngine(Policy(model, fast_path), None)
    engine.fuse_weights = False  # That would copy the weights again for every batch of replies.
    return engine
