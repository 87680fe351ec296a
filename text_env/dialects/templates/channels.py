"""Reads turns in OpenAI's Harmony format, where a turn is several messages, each in a channel.

A message is `<|channel|>NAME<|message|>TEXT`. Thinking is in the channel `analysis`, the answer is in
`final`, and a message whose header has `to=functions.NAME` is a call.
"""

import re
from dataclasses import dataclass

CHANNEL, MESSAGE, END = "<|channel|>", "<|message|>", "<|end|>"
NEXT_MESSAGE = "<|start|>assistant"
THINKING_MARKERS = f"{CHANNEL}analysis{MESSAGE}", END
CALL = re.compile(rf"(?:\A|{re.escape(NEXT_MESSAGE)})\s*to=.*", re.DOTALL)
"""A message whose recipient precedes its channel. It is a call even in the channel `analysis`."""
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")


@dataclass(frozen=True)
class ChannelMessage:
    text: str
    recipient: str | None
    """The name of the tool, if the message is a call."""
    is_final: bool


def is_header(text: str) -> bool:
    """Return whether `text` ends in the header of a message in a channel."""
    return CHANNEL in text and text.endswith(MESSAGE)


def with_preamble(turn: str, text: str) -> str:
    """Put a message for the user between a turn's thinking and its call."""
    return turn.replace(END, f"{END}{NEXT_MESSAGE}{CHANNEL}commentary{MESSAGE}{text}{END}", 1)


def messages_of(turn: str) -> list[ChannelMessage]:
    """Split a turn that has neither its thinking nor its end token."""
    messages = []
    for part in turn.split(END):
        header, has_header, text = part.partition(MESSAGE)
        if not has_header and CHANNEL not in part:
            header, text = "", part.replace(NEXT_MESSAGE, "")
        recipient = _RECIPIENT.search(header)
        messages.append(ChannelMessage(text, recipient and recipient[1], f"{CHANNEL}final" in header))
    return messages


def text_of(turn: str) -> str:
    """Return a turn's final message. Without one, return its other messages that are not calls."""
    messages = [message for message in messages_of(turn) if message.recipient is None]
    return "\n".join(message.text for message in [m for m in messages if m.is_final] or messages)
