"""A person at a terminal as a player. They are shown what a model would be shown."""

import json
import re
import shlex
from collections.abc import Callable

from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, ParsedTurn, Tools
from ...dialects.tools import arguments
from ...errors import TextEnvError, unknown
from ...records.episode import Call, Turn
from ...tasks.tools.tool import Tool
from ..state import EpisodeState
from .player import Player, Stop, WrittenTurn

_COMMANDS = """\
Type a tool's name and its arguments: in order, as name=value, or as a JSON object.
help [TOOL] describes the tools, answer TEXT gives an answer, and quit ends the episode."""


class PersonPlayer(Player):
    """`read_line` raises EOFError at the end of the input. `show` takes a text and a rich style."""

    def __init__(self, read_line: Callable[[], str], show: Callable[[str, str], None]) -> None:
        self._read_line = read_line
        self._show = show
        self._resets_shown = 0

    async def take_turn(
        self, state: EpisodeState, dialect: Dialect, codec: Codec, max_length: int | None
    ) -> WrittenTurn | Stop:
        self._show_news(state)
        while True:
            try:
                move = self._parse(self._read_line(), state.tools)
            except EOFError:
                return Stop()
            except TextEnvError as error:  # A typing mistake does not cost a turn.
                self._show(str(error), "red")
                continue
            if isinstance(move, Stop):
                return move
            if move is not None and not _is_legal(move, state):
                self._show(f"That is not a legal call. {_choices(state)}", "red")
            elif move is not None:
                return WrittenTurn([codec.segment("model", dialect.write(move, state.tools))])

    def show_results(self, turn: Turn) -> None:
        for call in turn.calls:
            self._show(call.result or "", "red" if call.error else "")
        if turn.note and not turn.calls:
            self._show(turn.note, "")

    def _show_news(self, state: EpisodeState) -> None:
        """Show the rules before the first turn, and otherwise what the last turn caused."""
        turns = state.episode.turns
        if not turns:
            assert state.task is not None
            prompt = state.task.prompt
            if rules := state.task.instructions or (prompt if isinstance(prompt, str) else None):
                self._show(rules.strip() + "\n", "")
            self._show("\n".join([*map(arguments.signature, state.tools.values()), ""]), "cyan")
            self._show(_COMMANDS, "dim")
        else:
            self.show_results(turns[-1])
            if rewards := [reward for reward in state.episode.rewards if reward.turn == len(turns) - 1]:
                parts = ", ".join(f"{reward.name} {reward.value:.3f}" for reward in rewards)
                self._show(f"Earned {sum(reward.value for reward in rewards):.3f}: {parts}", "magenta")
        if state.resets > self._resets_shown or not turns:
            self._show("\n" + state.opening.strip(), "bold")
        self._resets_shown = state.resets
        if state.legal_calls:
            self._show(_choices(state), "cyan")

    def _parse(self, line: str, tools: Tools) -> ParsedTurn | Stop | None:
        """Return None if the line takes no turn. A command that has a tool's name needs a slash."""
        if (call := re.fullmatch(r"\s*(\w+)\((.*)\)\s*", line)) and call[1] in tools:
            raise TextEnvError(f"Leave out the brackets and commas, as in: {call[1]} name=value")
        word, rest, *_ = *line.strip().split(maxsplit=1), "", ""
        if word in tools:
            return ParsedTurn([Call(word, _arguments(tools[word], rest))])
        command = word.removeprefix("/")
        if command == "answer":
            return ParsedTurn(answer=rest)
        if command in ("quit", "exit"):
            return Stop()
        if command in ("help", "?"):
            self._show(_help(tools, rest), "cyan")
        elif command:
            raise unknown("tool", word, tools)
        return None


def _is_legal(move: ParsedTurn, state: EpisodeState) -> bool:
    if state.legal_calls is None:
        return True
    typed = [(call.name, arguments.to_write(call, state.tools)) for call in move.calls]
    return any([(call.name, call.arguments)] == typed for call in state.legal_calls)


def _choices(state: EpisodeState) -> str:
    """List the legal calls as a person would type them."""
    calls = state.legal_calls or []
    typed = (
        f"{call.name} {arguments.to_query(arguments.to_write(call, state.tools), state.tools[call.name])}"
        for call in calls
    )
    return f"Choose from: {' | '.join(text.strip() for text in typed)}"


def _help(tools: Tools, name: str) -> str:
    if name and name not in tools:
        raise unknown("tool", name, tools)
    return (
        arguments.manual(tools[name])
        if name
        else "\n".join([*map(arguments.manual, tools.values()), _COMMANDS])
    )


def _arguments(tool: Tool, typed: str) -> str | dict[str, str]:
    names = tool.parameters
    if len(names) > 1 and typed.startswith("{"):
        try:
            json.loads(typed)
        except ValueError as error:
            raise TextEnvError(f"That is not JSON: {error}.") from None
        return typed
    if len(names) == 1 and not typed.startswith(f"{names[0]}="):
        return typed
    try:
        words = shlex.split(typed)
    except ValueError as error:
        raise TextEnvError(f"{error}.") from None
    named, positional = {}, []
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.isidentifier():
            named[key] = value
        else:
            positional.append(word)
    unnamed = [name for name in names if name not in named]
    if len(positional) > len(unnamed):
        raise TextEnvError(f"Too many arguments; quote one that has spaces. {arguments.signature(tool)}")
    return dict(zip(unnamed, positional, strict=False)) | named
