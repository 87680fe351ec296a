"""Writes a chat log as the contexts that an episode with the same turns would have had."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ..records.episode import Call
from ..records.history import TextHistory
from ..records.segment import Segment, joined
from ..tasks.data.chats.conversations import Conversation, Message
from ..tasks.data.chats.padding import without_padding
from ..tasks.task import Task
from .codec import Codec, FarTooLong
from .dialect import Dialect, ParsedTurn, Tools
from .openings import turns_of
from .tools import arguments

_LoggedTurn = tuple[Message, list[Call], str | None]
"""An assistant's message, its calls with their results, and the user's response to it."""


class Unwritable(Exception):
    """A turn's text would mean something else in this dialect. The message is a clause about the logs."""

    def __init__(self, reason: str = "have a turn with a marker or a special token in its text") -> None:
        super().__init__(reason)


class ThinkingIsOff(Unwritable):
    """A turn has thinking, but the model is not allowed to think."""


def write_log(
    messages: Sequence[Message], dialect: Dialect, codec: Codec, task: Task, tools: Tools
) -> list[TextHistory]:
    """Return the contexts, in which only the assistant's turns are the model's.

    A later user message begins a new context, just as a row of data with that conversation would. For a
    simulation it is a response to the turn instead, as from `after_turn`.
    """
    messages = [_without_end_tokens(message, dialect, codec) for message in without_padding(messages, tools)]
    past = [_as_past(message, dialect) for message in messages]
    histories = [
        _written(past[:position], turns, dialect, codec, task, tools, is_log=True)
        for position, turns in _contexts(messages, task)
    ]
    for history in histories:
        history.complete()
    return histories


def write_prompt(
    messages: Sequence[Message], dialect: Dialect, codec: Codec, task: Task, tools: Tools, limit: int | None
) -> Segment:
    """Return the context in which the model would write the turn after these messages.

    Raise `FarTooLong` as soon as it has twice `limit` tokens.
    """
    position, turns = _contexts([*messages, {"role": "assistant", "content": ""}], task)[-1]
    try:
        history = _written(messages[:position], turns[:-1], dialect, codec, task, tools, limit)
    except (Unwritable, NotImplementedError):  # An opening can show any text, in every dialect.
        history = _written(messages, [], dialect, codec, task, tools)
    return joined("prompt", history.segments)


def _without_end_tokens(message: Message, dialect: Dialect, codec: Codec) -> Message:
    """A log that was decoded from tokens may have its BOS and its end tokens, which the dialect writes."""
    text = codec.without_bos(message["content"])
    if message["role"] == "assistant":
        text = _without_ending(text, dialect, codec)
    return message | {"content": text}


def _as_past(message: Message, dialect: Dialect) -> Message:
    """The template cannot remove this thinking itself, because it gets the markers as ordinary text."""
    if message["role"] != "assistant" or not dialect.hides_past_thinking:
        return message
    return message | {"content": _with_thinking_apart(ParsedTurn(answer=message["content"]), dialect).answer}


def _without_ending(text: str, dialect: Dialect, codec: Codec) -> str:
    """Remove the tokens that end a turn, and any padding after them."""
    ends = [getattr(codec.tokenizer, name, None) for name in ("eos_token", "pad_token")]
    while True:
        own = dialect.ending_of(stripped := text.rstrip())
        candidates = filter(None, [*ends, own if own in (*dialect.markers, *dialect.stop_strings) else ""])
        if (end := next(filter(stripped.endswith, candidates), None)) is None:
            return text
        text = stripped.removesuffix(end)


def _contexts(messages: Sequence[Message], task: Task) -> list[tuple[int, list[_LoggedTurn]]]:
    """Return, for each context, how many messages its opening shows, and its turns."""
    contexts: list[tuple[int, list[_LoggedTurn]]] = []
    turns = list(turns_of(messages))
    position, is_open = 0, False
    for index, (message, calls) in enumerate(turns):
        if message["role"] == "assistant":
            if not is_open:
                contexts.append((position, []))
            following = [later["role"] for later, _ in turns[index + 1 : index + 3]]
            is_answered = not calls and task.simulation is not None and following == ["user", "assistant"]
            is_open = is_answered or (bool(calls) and following[:1] == ["assistant"])
            contexts[-1][1].append((message, calls, turns[index + 1][0]["content"] if is_answered else None))
        position += 1 + len(calls)
    return contexts


def _written(
    opening: Sequence[Message],
    turns: Sequence[_LoggedTurn],
    dialect: Dialect,
    codec: Codec,
    task: Task,
    tools: Tools,
    limit: int | None = None,
    is_log: bool = False,
) -> TextHistory:
    if all(message["role"] == "system" for message in opening):
        raise Unwritable
    history = TextHistory.from_segments([dialect.opening(codec, task, tools, Conversation(list(opening)))])
    for message, calls, note in turns:
        thought = str(message.get("reasoning_content", ""))
        said = message["content"]
        parsed = ParsedTurn(calls, None if calls else said, said if calls else "", thought)
        is_trained = message.get("weight") != 0
        append_turn(history, parsed, note, dialect, codec, tools, is_trained, is_log and is_trained)
        if limit and history.token_count > 2 * limit:
            raise FarTooLong(f"The messages leave no room in a context of {limit} tokens.")
    return history


def append_turn(
    history: TextHistory,
    parsed: ParsedTurn,
    note: str | None,
    dialect: Dialect,
    codec: Codec,
    tools: Tools,
    is_trained: bool = True,
    must_think: bool = False,
) -> None:
    """Append a turn, and then its calls' results or the `note` that responds to it.

    Several calls take one turn each if the dialect allows only one call per turn. If the model
    cannot think, the turn's thinking is left out, or with `must_think` it is refused.
    """
    together = len(parsed.calls) if dialect.several_calls else 1
    others = (ParsedTurn([call]) for call in parsed.calls[together:])
    for turn in chain([replace(parsed, calls=parsed.calls[:together])], others):
        following = dialect.following(history.segments[-1].text)
        text = _text_of(turn, following, codec, tools, must_think)
        segment = codec.segment("model", text)
        history.add(segment if is_trained else replace(segment, source="prompt"))
        if turn.calls or note is not None:
            history.add(following.reply(codec, text, turn.calls, note or ""))


def _text_of(logged: ParsedTurn, dialect: Dialect, codec: Codec, tools: Tools, must_think: bool) -> str:
    """Write a turn, and check that it would be read as it was logged. Its text may include its thinking."""
    content, parsed = logged.answer or logged.said, _with_thinking_apart(logged, dialect)
    calls = (f"{call.name} {call.arguments}" for call in parsed.calls)
    for data in parsed.answer or parsed.said, parsed.thought, *calls:
        if codec.quote(data) != data or any(marker in data for marker in dialect.reserved):
            raise Unwritable
    read = dialect.read(text := dialect.write(parsed, tools), tools)
    if not _has_moves_of(read, parsed, tools) or (parsed.answer or "").strip() not in (read.answer or ""):
        raise Unwritable("have a turn that this dialect would read as another")
    has_lost_thinking = parsed.thought.strip() not in read.thought
    if has_lost_thinking and must_think:
        raise ThinkingIsOff
    if parsed is logged or logged.thought or has_lost_thinking or dialect.opens_thinking:
        return text
    # The log may teach a format of its own, so it stays as it is unless the dialect would rewrite it.
    verbatim = dialect.write(logged, tools)
    position = verbatim.find(content.strip())
    is_kept = position == 0 if dialect.answer_replaces_text else position >= 0
    as_read = dialect.read(verbatim, tools)
    return (
        verbatim
        if is_kept and as_read.thought == read.thought and _has_moves_of(as_read, parsed, tools)
        else text
    )


def _with_thinking_apart(logged: ParsedTurn, dialect: Dialect) -> ParsedTurn:
    content, thinking = logged.answer or logged.said, dialect.thinking
    if thinking is None or thinking.end not in content:
        return logged
    inline, said = thinking.split_reply(content)
    thought = "\n".join(dict.fromkeys(filter(None, [logged.thought.strip(), inline])))
    if logged.calls:
        return replace(logged, said=said.strip(), thought=thought)
    return replace(logged, answer=said.strip(), thought=thought)


def _has_moves_of(read: ParsedTurn, logged: ParsedTurn, tools: Tools) -> bool:
    """A format that writes values as text may change their types, so only the strings are compared."""
    if len(read.calls) != len(logged.calls) or (read.answer is None) != (logged.answer is None):
        return False
    for new, old in zip(read.calls, logged.calls, strict=True):
        values = arguments.to_write(new, tools)
        pairs = ((value, values.get(key)) for key, value in arguments.to_write(old, tools).items())
        if new.error or any(isinstance(a, str) and isinstance(b, str) and a != b for a, b in pairs):
            return False
    return True
