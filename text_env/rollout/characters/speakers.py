"""Those who play a character without a local model."""

import inspect
import random
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from ...config.groups import CharacterSettings
from ...dialects.openings import shown_messages
from ...endpoints.endpoint import Endpoint
from ...endpoints.replies import MalformedCall, NoReply, TooLong
from ...errors import TextEnvError
from ...records.episode import Call
from ...tasks.characters import Ask, move_text
from ..execution.task_code import CharacterFailed, CharacterOverflowed
from ..loop import EpisodeLoop
from ..scheduler import result_of
from ..state import EpisodeState


class Cue(NamedTuple):
    """A question, and all that its reply may depend on."""

    ask: Ask
    seed: int
    state: EpisodeState
    loop: EpisodeLoop | None
    """It is None if the episode is only started, to see its opening."""


class Speaker(Protocol):
    async def __call__(self, cue: Cue) -> str:
        """Return a text, or one of `cue.ask.moves`. Raise `CharacterFailed` if there is no reply."""


async def stand_in(cue: Cue) -> str:
    """Make a random move, or say something that commits to nothing."""
    return random.Random(cue.seed).choice(cue.ask.moves or ["I see."])


@dataclass(frozen=True)
class FunctionSpeaker:
    """A function of the messages. Keyword-only parameters `legal_calls`, `seed` and `row` are filled in."""

    function: Callable[..., Any]

    async def __call__(self, cue: Cue) -> str:
        call = partial(self._call, cue)
        return await result_of(cue.loop.pool.submit(call)) if cue.loop else call()

    def _call(self, cue: Cue) -> str:
        ask, task, problem = cue.ask, cue.state.task, cue.state.episode.problem
        row = task.row(problem) if task and problem else None
        offered = {"legal_calls": ask.legal_calls, "seed": cue.seed, "row": row}
        parameters = inspect.signature(self.function).parameters.values()
        wanted = {
            p.name: offered[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in offered
        }
        try:
            reply = self.function(ask.messages, **deepcopy(wanted))
        except Exception as error:
            raise CharacterFailed(f"{ask.name} failed with {type(error).__name__}: {error!s:.300}") from None
        if not isinstance(reply, str if ask.legal_calls is None else Call):
            kind = "text" if ask.legal_calls is None else "one of its legal_calls"
            raise TextEnvError(f"The function that plays {ask.name} must return {kind}, not {reply!r:.80}.")
        return move_text(reply) if isinstance(reply, Call) else reply


@dataclass(frozen=True)
class EndpointSpeaker:
    endpoint: Endpoint
    settings: CharacterSettings

    async def __call__(self, cue: Cue) -> str:
        assert cue.loop is not None
        ask, moves = cue.ask, cue.ask.moves
        messages = shown_messages(ask.messages, "api", str)
        if moves:
            rules = cue.state.task and cue.state.task.instructions
            listed = (f"{number}. {move}" for number, move in enumerate(moves, 1))
            parts: tuple[Any, ...] = (
                rules,
                messages[-1]["content"],
                "\n".join(["Reply with only the number of your move.", *listed]),
            )
            messages[-1]["content"] = "\n\n".join(filter(None, parts))
        options: dict[str, Any] = {
            "temperature": self.settings.temperature,
            "max_completion_tokens": self.settings.max_tokens,
        }
        chat = partial(self.endpoint.chat, messages, seed=cue.seed % 2**31, **options)
        try:
            text = (await result_of(cue.loop.pool.submit(chat))).text.rpartition("</think>")[2].strip()
        except (NoReply, MalformedCall) as error:
            kind = CharacterOverflowed if isinstance(error, TooLong) else CharacterFailed
            raise kind(f"{ask.name} gave no reply: {error}") from None
        number = int(found[0]) if (found := re.search(r"\d{1,9}", text)) else 0
        return moves[number - 1] if 0 < number <= len(moves) else text
