"""A dialect's end of turn and its thinking budget, as a token-level stop condition for an engine."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..records.episode import Call
from .codec import Codec, is_unfinished
from .dialect import Dialect, ParsedTurn, Tools
from .thinking import find_outside

_ANY_TOOL = "Zq7tool"


@dataclass(frozen=True)
class TurnOptions:
    """What is asked of one turn, beyond the player's own settings."""

    token_limit: int | None = None
    stop: tuple[str, ...] = ()
    required_call: str | None = None
    """The tool that the turn must call. It is empty if any tool will do, and None if no call is required."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """A `temperature`, `top_k` or `top_p` that replaces the player's."""
    seed: int | None = None
    reply_schema: Mapping[str, Any] | None = None
    """A turn without calls must be JSON that follows this schema."""
    has_strict_tools: bool = False
    """Whether every call must follow its tool's schema."""
    allows_several_calls: bool = True

    def beginning(self, dialect: Dialect, tools: Tools) -> str:
        """Return the text that a required call begins with, for an engine that has no constraints."""
        if self.required_call is None:
            return ""
        before, _, after = dialect.write(ParsedTurn([Call(_ANY_TOOL, {})]), tools).partition(_ANY_TOOL)
        # Without the character after it, the name could go on and become another tool's.
        return before + (self.required_call and self.required_call + after[:1])


class TurnStopCondition:
    """Tracks stop strings and thinking markers during decoding.

    It matches on text, because one token can end one marker and begin the next. When the thinking budget is
    used up, it forces the tokens that close the thinking block.
    """

    def __init__(
        self, dialect: Dialect, codec: Codec, stops: Sequence[str] = (), beginning: str = ""
    ) -> None:
        """The turn also ends at any of `stops`, and is forced to start with `beginning`."""
        self.forced = deque(codec.segment("forced", beginning).token_ids if beginning else ())
        self.stop_strings: Sequence[str] = (*dialect.stop_strings, *stops)
        self._stops = stops
        self.is_thinking = dialect.opens_thinking
        self.dialect, self.codec = dialect, codec
        self._thinking_tokens, self._budget = 0, dialect.thinking.budget if dialect.thinking else None
        self._earlier_text = ""  # The text outside thinking blocks, up to the last marker.
        self.text = ""  # The text since the last marker.
        self._partial_character: list[int] = []  # The tokens of a character whose last bytes are missing.
        self._enforce_budget()

    def limit_thinking(self, tokens: int) -> bool:
        """Lower the thinking budget to `tokens`, before the turn begins. Return whether any is left."""
        self._budget = max(0, tokens if self._budget is None else min(self._budget, tokens))
        self._enforce_budget()
        return self._budget > 0

    def should_stop(self, token: int) -> bool:
        """Receive the next token, and return whether it ends the turn. Nothing in a thinking block does."""
        self._partial_character.append(token)
        new_text, was_thinking = self.codec.piece(self._partial_character), self.is_thinking
        unfinished = new_text if is_unfinished(new_text, len(self._partial_character)) else ""
        if not unfinished:
            self._partial_character = []
            self._track_markers(new_text)
        self._thinking_tokens += was_thinking and self.is_thinking
        self._enforce_budget()
        visible_text = self._earlier_text + self.text + unfinished
        has_stop = any(stop in visible_text[-len(new_text) - len(stop) :] for stop in self._stops)
        return not self.is_thinking and (has_stop or self.dialect.is_over(visible_text, len(new_text)))

    def _track_markers(self, new_text: str) -> None:
        self.text += new_text
        while (thinking := self.dialect.thinking) is not None:
            marker = thinking.end if self.is_thinking else thinking.start
            index = self.text.find(marker, max(len(self.text) - len(new_text) - len(marker), 0))
            if index >= 0 and not self.is_thinking:
                index = find_outside(self.text, marker, self.dialect.call_pattern)
            if index < 0:
                return
            self._earlier_text += "" if self.is_thinking else self.text[:index]
            self.text, self.is_thinking = self.text[index + len(marker) :], not self.is_thinking

    def _enforce_budget(self) -> None:
        thinking = self.dialect.thinking
        if thinking is None or self._budget is None:
            return
        if self.is_thinking and self._thinking_tokens >= self._budget and not self.forced:
            self.forced.extend(self.codec.segment("forced", thinking.forced_end).token_ids)
