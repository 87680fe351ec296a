"""A model at an OpenAI-compatible endpoint as a player. Its turns have no token ids to train on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...config.groups import DialectSettings, SamplingSettings
from ...config.seeds import keyed_seed
from ...dialects.codec import Codec
from ...dialects.dialect import Dialect
from ...dialects.selection import thinking_for
from ...dialects.served import Served
from ...endpoints.endpoint import Endpoint
from ...endpoints.replies import MalformedCall, NoReply, Reply, TimedOut, TooLong
from ..execution.threads import ThreadPool
from ..failures import FailureLimit
from ..scheduler import result_of
from ..state import EpisodeState
from .player import Player, Stop, WrittenTurn


class EndpointPlayer(Player):
    """Sends one chat request per turn. It uses the API's tool calls if `native_calls`, and else lines."""

    dialect: Served

    def __init__(
        self,
        endpoint: Endpoint,
        sampling: SamplingSettings,
        dialect: DialectSettings,
        native_calls: bool,
        max_failures: int,
    ) -> None:
        self.dialect = Served(native_calls, thinking_for(dialect))
        self._endpoint, self._pool = endpoint, ThreadPool(endpoint.concurrency)
        self._options: dict[str, Any] = {
            "max_completion_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "thinking_token_budget": dialect.thinking_token_budget,
            "chat_template_kwargs": dialect.chat_template_kwargs or None,
        }
        self._failures = FailureLimit("The endpoint", max_failures)
        self._replies: dict[EpisodeState, list[Reply]] = {}

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn | Stop:
        self._count_ended_episodes()
        ask = partial(self._endpoint.chat, self._messages(state), **self._options_for(state))
        try:
            reply = await result_of(self._pool.submit(ask))
        except MalformedCall as error:
            reply = error.reply
        except NoReply as error:
            # A conversation that the model itself made too long is scored. Too long a prompt is a failure.
            if isinstance(error, TooLong) and state.follows_a_turn:
                return Stop("max_length")
            if isinstance(error, TimedOut) and await self._starts_a_reply(ask):
                return Stop("timeout")  # The server works, so the model went on for too long.
            self._replies.pop(state, None)
            self._count_ended_episodes()
            self._failures.record(str(error))
            return Stop(unscored=str(error))
        self._replies.setdefault(state, []).append(reply)
        text, parsed = self.dialect.parse_reply(reply, state.tools)
        return WrittenTurn([codec.segment("model", text)], parsed)

    async def _starts_a_reply(self, ask: Callable[..., Reply]) -> bool:
        try:
            await result_of(self._pool.submit(partial(ask, max_completion_tokens=1)))
        except NoReply as error:
            return isinstance(error, MalformedCall)
        return True

    def _options_for(self, state: EpisodeState) -> dict[str, Any]:
        asked, tools = state.turn_options, self.dialect.schemas(state.tools)
        seed = keyed_seed(state.seed or 0, len(state.episode.turns))
        limit = self._options["max_completion_tokens"]
        options = {
            **self._options,
            **asked.sampling,
            "tools": tools,
            "seed": seed % 2**31 if asked.seed is None else asked.seed,
            "max_completion_tokens": min(asked.token_limit or limit, limit),
            "stop": list(asked.stop) or None,
        }
        if tools and (call := asked.required_call) is not None:
            options["tool_choice"] = {"type": "function", "function": {"name": call}} if call else "required"
        if asked.reply_schema is not None:
            described = {"name": "reply", "schema": asked.reply_schema}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        return options | {"top_k": options["top_k"] or None}

    def _messages(self, state: EpisodeState) -> list[dict[str, Any]]:
        """Return the conversation of the current context."""
        assert state.task is not None
        opening, numbers = state.visible
        messages = self.dialect.initial_messages(state.task, state.tools, opening)
        for number in numbers:
            turn, reply = state.episode.turns[number], self._replies[state][number]
            messages += self.dialect.turn_messages(reply, turn.calls, turn.note, number)
        return messages

    def _count_ended_episodes(self) -> None:
        """Count each episode that has ended since the last call as a success, and forget its replies.

        One reply is not a success, because a server may fail every episode at a later turn.
        """
        for state in [state for state in self._replies if state.episode.end is not None]:
            del self._replies[state]
            self._failures.record(None)
