"""Chooses the constraint of a turn, and lets the model think before it applies."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeVar

from ...config.groups import ConstraintMode
from ...errors import TextEnvError
from ...records.episode import Call
from ...records.segment import TokenSet
from ..codec import Codec
from ..dialect import Dialect, ParsedTurn, Tools
from ..stopping import TurnOptions, TurnStopCondition
from .grammar import CallGrammar, JsonAnswer
from .matching import AfterOpening, Grammar, Vocabulary, all_but
from .trie import Trie

Value = TypeVar("Value")
_THOUGHT, _ANSWER = "Zq7thought", "Zq7answer"
_MAX_CACHED = 2**14
_TOKENS_FOR_A_CALL = 512  # Thinking must leave this many, or half the turn, for a call of unknown length.


class Matcher(Protocol):
    @property
    def allowed(self) -> TokenSet | None: ...
    def advance(self, token: int) -> bool: ...


class _Form(NamedTuple):
    """What a grammar allows."""

    tools: Tools
    several_calls: bool = False
    reply_schema: Mapping[str, Any] | None = None
    is_lenient: bool = False


class TurnConstraint:
    """Follows a matcher, except inside a thinking block. After the block, another matcher takes over."""

    def __init__(
        self,
        stop: TurnStopCondition,
        first: Matcher,
        after_thinking: Callable[[str], Matcher],
        while_thinking: TokenSet | None,
    ) -> None:
        """`after_thinking` takes any text that has already followed the block."""
        self._stop, self._after_thinking, self._while_thinking = stop, after_thinking, while_thinking
        self._matcher = None if stop.is_thinking else first
        self.allowed = self._matcher.allowed if self._matcher else while_thinking

    def advance(self, token: int) -> bool:
        if self._stop.is_thinking or self._stop.forced:
            self._matcher = None
        elif self._matcher is None:
            self._matcher = self._after_thinking(self._stop.text)
        elif self._matcher.advance(token):
            return True
        self.allowed = self._matcher.allowed if self._matcher else self._while_thinking
        return False


class Constraints:
    """Builds the constraints of one model's turns, and keeps what later turns can use again."""

    def __init__(
        self, mode: ConstraintMode, tokenizer: Any, eos_ids: frozenset[int], engine_applies_them: bool = True
    ) -> None:
        self.mode, self._tokenizer, self._eos_ids = mode, tokenizer, eos_ids
        self._engine_applies_them = engine_applies_them
        self._cache: dict[Hashable, Any] = {}

    def for_request(
        self,
        options: TurnOptions,
        dialect: Dialect,
        codec: Codec,
        tools: Tools,
        legal_calls: Sequence[Call] | None,
        max_new_tokens: int,
        room: int,
    ) -> tuple[TurnStopCondition, TurnConstraint | None]:
        """Return how a turn ends, and its constraint. What a client asks for applies in every mode."""
        stop, required = TurnStopCondition(dialect, codec, options.stop), options.required_call
        # The server has checked that the strict schemas can be enforced whole.
        form = _Form(tools, options.allows_several_calls and dialect.several_calls, is_lenient=True)
        if required is not None and self._can_enforce_schemas:
            form = _Form({required: tools[required]}, is_lenient=True) if required else form
            return stop, self._whole_turn(stop, form, room)
        if required is not None:
            return TurnStopCondition(dialect, codec, options.stop, options.beginning(dialect, tools)), None
        if options.reply_schema is not None:
            if not self._engine_applies_them:
                raise TextEnvError("vLLM cannot apply a response_format. Leave out --use_vllm.")
            return stop, self._whole_turn(stop, form._replace(reply_schema=options.reply_schema), room)
        if options.has_strict_tools and self.mode != "required" and self._can_enforce_schemas:
            return stop, self._after_opening(stop, form)
        return stop, self.for_turn(stop, tools, legal_calls, max_new_tokens, room)

    def for_turn(
        self,
        stop: TurnStopCondition,
        tools: Tools,
        legal_calls: Sequence[Call] | None,
        max_new_tokens: int,
        room: int,
    ) -> TurnConstraint | None:
        """`room` is the turn's own limit, which is below `max_new_tokens` if its context is nearly full."""
        if self.mode != "off" and legal_calls is not None:
            trie = partial(self._trie, stop.dialect, stop.codec, tools, legal_calls)
            if (longest := trie(None, "").longest) > max_new_tokens:
                raise TextEnvError(
                    f"A legal call takes {longest} tokens, but max_new_tokens is {max_new_tokens}. Raise it."
                )
            return self._with_thinking(stop, trie, room, lambda: trie("", "").longest)
        if self.mode in ("off", "legal") or not tools:
            return None
        if self.mode == "required":
            return self._whole_turn(stop, _Form(tools), room)
        return self._after_opening(stop, _Form(tools, stop.dialect.several_calls))

    def _whole_turn(self, stop: TurnStopCondition, form: _Form, room: int) -> TurnConstraint:
        grammar = partial(self._grammar, stop.dialect, form)
        return self._with_thinking(stop, grammar, room, lambda: min(_TOKENS_FOR_A_CALL, room // 2))

    def _after_opening(self, stop: TurnStopCondition, form: _Form) -> TurnConstraint:
        opening = stop.dialect.call_opening
        begun = partial(AfterOpening, self._grammar(stop.dialect, form, None, "", opening), opening)
        return TurnConstraint(stop, begun(lambda: stop.text), lambda _: begun(lambda: stop.text), None)

    def _with_thinking(
        self,
        stop: TurnStopCondition,
        calls: Callable[[str | None, str], Trie | Grammar],
        room: int,
        call_tokens: Callable[[], int],
    ) -> TurnConstraint:
        """Offer a thinking model its block, which cannot end the turn and is closed in time for a call."""
        dialect, opening, in_block = stop.dialect, "", None
        if (thinking := dialect.thinking) and dialect.may_think:
            markers = len(stop.codec.segment("forced", thinking.start + thinking.forced_end).token_ids)
            if stop.limit_thinking(room - call_tokens() - markers - 2) and not dialect.opens_thinking:
                opening = self._cached(("opening", dialect), partial(_thinking_opening, dialect))
            ends = self._eos_ids | dialect.end_ids
            in_block = self._cached(ends, partial(all_but, ends, len(self._tokenizer)))
        return TurnConstraint(
            stop, calls(None, opening).matcher(), lambda t: calls(t, "").matcher(), in_block
        )

    def _trie(
        self,
        dialect: Dialect,
        codec: Codec,
        tools: Tools,
        calls: Sequence[Call],
        after: str | None,
        instead: str,
    ) -> Trie:
        def tokens(call: Call) -> list[int]:
            dialect.check_writable(call, codec, "The legal call")
            return codec.segment("model", _written(dialect, tools, after, ParsedTurn([call]))).token_ids

        def build() -> Trie:
            pairs = zip(keys, calls, strict=True)
            listed = [self._cached((dialect, after, key), partial(tokens, call)) for key, call in pairs]
            return Trie([*listed, codec.segment("model", instead).token_ids] if instead else listed)

        keys = tuple((tools[call.name].fingerprint, repr(call.arguments)) for call in calls)
        return self._cached((dialect, after, instead, keys), build)

    def _grammar(
        self, dialect: Dialect, form: _Form, after: str | None, instead: str, opening: str = ""
    ) -> Grammar:
        """Return the grammar of a turn, or of the rest of a turn that has `opening`."""
        tools = form.tools

        def write(calls: Sequence[Call]) -> str:
            text = _written(dialect, tools, after, ParsedTurn(list(calls)))
            return text.partition(opening)[2] if opening else text

        def compiled(names: Sequence[str]) -> Grammar:
            grammar, answer = (
                CallGrammar(write, self._vocabulary.special, dialect.reserved, form.is_lenient),
                None,
            )
            if form.reply_schema is not None:
                before, _, rest = _written(dialect, tools, after, ParsedTurn(answer=_ANSWER)).partition(
                    _ANSWER
                )
                answer = JsonAnswer(before, form.reply_schema, rest)
            lark = grammar.lark([tools[name] for name in names], form.several_calls, instead, answer)
            return Grammar(lark, self._vocabulary)

        def build(names: Sequence[str]) -> Grammar:
            try:
                return compiled(names)
            except TextEnvError:
                raise
            except ValueError as error:
                for name in names if len(names) > 1 else ():
                    build([name])
                raise TextEnvError(
                    f"The schema of {', '.join(names) or 'the reply'} cannot be compiled into a constraint: "
                    f"{error}. Simplify it{'' if form.is_lenient else ', or pass --constrain off'}."
                ) from None

        key = dialect, after, instead, opening, repr(form[1:]), *(tool.fingerprint for tool in tools.values())
        return self._cached(key, partial(build, list(tools)))

    @cached_property
    def _can_enforce_schemas(self) -> bool:
        with suppress(TextEnvError):
            return self._engine_applies_them and bool(self._vocabulary)
        return False

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def _cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if (value := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            value = self._cache[key] = compute()
        return value


def _written(dialect: Dialect, tools: Tools, after: str | None, turn: ParsedTurn) -> str:
    """Return the text of a turn. With `after`, return what follows its thinking and that text."""
    if after is None or dialect.thinking is None:
        return dialect.write(turn, tools)
    text = dialect.write(replace(turn, thought=_THOUGHT), tools)
    rest = text.partition(dialect.thinking.end)[2] or text
    return rest.lstrip() if after.isspace() and after.endswith("\n") else rest.removeprefix(after)


def _thinking_opening(dialect: Dialect) -> str:
    """Return the text that opens a thinking block. It is empty if the prompt has closed the block already."""
    assert dialect.thinking is not None
    text = dialect.write(ParsedTurn([Call("tool", {})], thought=_THOUGHT), {})
    before, start, _ = text.partition(_THOUGHT)[0].partition(dialect.thinking.start)
    return before + start if start and _THOUGHT in text else ""
