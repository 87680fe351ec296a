"""A scripted policy as a player, so that baselines and demonstrations go through the real episode loop."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary, proxy

from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, ParsedTurn
from ...errors import TextEnvError, unknown, users_code
from ...records.episode import Call
from ...tasks.simulated_user import Say
from ...tasks.task import Task
from ..scheduler import wait_for_batch
from ..state import EpisodeState
from .player import Player, Stop, WrittenTurn

Script = Generator[Any, Any, Any]
"""Yields its moves, is sent their results, and returns its answer.

A move is a `Call`, a list of calls, a `Say`, a `ParsedTurn`, the literal text of a turn, or `Stop()`.
"""
ScriptFactory = Callable[[EpisodeState], Script]


class ScriptedPlayer(Player):
    """Starts a script for each episode, and writes its moves in the dialect.

    The episodes move in a fixed order, as a model's batch does, so a random generator that their scripts
    share gives the same draws every time.
    """

    def __init__(
        self,
        new_script: ScriptFactory,
        tokenizer: Any = None,
        context_window: int | None = None,
        eos_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer, self.context_window, self.eos_ids = tokenizer, context_window, frozenset(eos_ids)
        self._new_script = new_script
        self._turns: WeakKeyDictionary[EpisodeState, Iterator[str | ParsedTurn | Stop]] = WeakKeyDictionary()

    @classmethod
    def of_task(cls, task: Task, name: str, **options: Any) -> Self:
        """Play one of the task's named policies."""
        return cls(task_script(task, name), **options)

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn | Stop:
        await wait_for_batch()
        with users_code("The scripted policy"):
            turn = next(self._turns[state], None) if state in self._turns else None
            # A program may ask again after an answer, and the script then starts over.
            if turn is None and (state not in self._turns or state.asks_anew):
                # The script gets a weak proxy, because the value would otherwise keep its own key alive.
                self._turns[state] = _turns(self._new_script(proxy(state)), proxy(state), dialect)
                turn = next(self._turns[state], None)
            if turn is None or isinstance(turn, Stop):
                return turn or Stop()
            if isinstance(turn, ParsedTurn):
                for call in turn.calls:
                    dialect.check_writable(call, codec, "The scripted policy's call")
                turn = dialect.write(turn, state.tools)
            return WrittenTurn([codec.segment("model", turn)])


def task_script(task: Task, name: str) -> ScriptFactory:
    """Adapt one of a task's policies. Like a model, it sees only the problem's text."""
    if name not in task.policies:
        raise unknown("policy", name, task.policies)

    def script(state: EpisodeState) -> Script:
        policy, problem = (state.task or task).policies[name], state.episode.problem
        offered = {"legal_calls": lambda: state.legal_calls, "seed": problem and problem.seed}
        names = inspect.signature(policy).parameters.values()
        wanted = [p.name for p in names if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
        return policy(state.opening, **{name: offered[name] for name in wanted if name in offered})

    return script


def _turns(script: Script, state: EpisodeState, dialect: Dialect) -> Iterator[str | ParsedTurn | Stop]:
    """Yield the script's turns, and send it the results that the episode has recorded for each move."""
    if not isinstance(script, Generator):
        raise TextEnvError("A scripted policy must be a generator that yields its calls.")
    reply: str | list[str] | None = None
    while True:
        try:
            move = script.send(reply)
        except StopIteration as finished:
            yield ParsedTurn(answer="" if finished.value is None else str(finished.value))
            return
        results, resets = [], state.resets
        for part in _split_into_turns(move, dialect):
            yield part
            turn = state.episode.turns[-1]
            results += [call.result or "" for call in turn.calls if call.error != "not_run"] or [turn.note]
            if state.resets > resets:
                results[-1] = state.opening  # After a context reset, a model would see only the new text.
                break
        reply = results if isinstance(move, list) else results[-1]


def _split_into_turns(move: Any, dialect: Dialect) -> list[str | ParsedTurn | Stop]:
    """Several calls take one turn each if the dialect allows only one call per turn."""
    if isinstance(move, Say):
        return [ParsedTurn(answer=move.text)]
    if isinstance(move, str | Stop):
        return [move]
    if not isinstance(turn := move, ParsedTurn):
        turn = ParsedTurn(move if isinstance(move, list) else [move])
        if not turn.calls or not all(isinstance(call, Call) for call in turn.calls):
            raise TextEnvError(
                f"A scripted policy yields a Call, a list of them or text, but it yielded {move!r:.80}."
            )
    if dialect.several_calls:
        return [turn]
    return [replace(turn, calls=turn.calls[:1]), *(ParsedTurn([call]) for call in turn.calls[1:])]
