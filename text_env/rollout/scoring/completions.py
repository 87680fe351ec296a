"""Shows an episode as the prompt and the completion that a TRL reward function expects."""

import re
from typing import Any

from ...records.episode import Episode, Turn
from ...records.history import TextHistory
from ...records.picture import is_picture_token
from ...records.segment import Segment
from ...tasks.data.chats.conversations import Conversation, Message
from ...tasks.data.rows import Row
from ...tasks.task import Task

# Markers such as Harmony's are special tokens, which TRL never shows to a reward function. `<think>` is none.
_SPECIAL_TOKEN = re.compile(r"<\|[^<>]*>|<[^<>]*\|>|\[/?THINK\]")


def prompt_and_completion(episode: Episode, question: Row | None, task: Task) -> tuple[Any, Any]:
    """Both are texts if the row's `question` is a text. Otherwise both are lists of messages."""
    prompt = question["question"] if question else episode.openings[0]
    if question and not isinstance(prompt, Conversation):
        text = "".join(segment.text for segment in _completion_segments(episode))
        last = episode.turns[-1] if episode.turns else Turn(0, 0, "")
        if not last.calls and _is_parsed(last, task, has_tools=False):
            return prompt, text.removesuffix(last.text) + last.said
        return prompt, text.removesuffix(last.ending)
    messages = prompt.messages if isinstance(prompt, Conversation) else [{"role": "user", "content": prompt}]
    turns = [message for turn in episode.turns for message in _messages(turn, task)]
    return messages, turns or [{"role": "assistant", "content": ""}]


def completion_ids(episode: Episode) -> list[int]:
    ids = (token for segment in _completion_segments(episode) for token in segment.token_ids)
    return [token for token in ids if not is_picture_token(token)]


def _completion_segments(episode: Episode) -> list[Segment]:
    return [segment for history in episode.histories for segment in _after_prompt(history)]


def _after_prompt(history: TextHistory) -> list[Segment]:
    """The results of the last turn are left out, because the model never read them."""
    segments = history.segments[1:]
    while segments and segments[-1].source == "tool":
        segments.pop()
    return segments


def _is_parsed(turn: Turn, task: Task, has_tools: bool) -> bool:
    """TRL separates an answer from its thinking only with tools. Without any, format rewards read both."""
    if not task.rules.parses_answers_for_reward_funcs:
        return False
    markup = turn.text.removesuffix(turn.ending).replace(turn.thought, "", 1).replace(turn.said, "", 1)
    return bool(_SPECIAL_TOKEN.search(markup) or (has_tools and (turn.thought or "</think>" in markup)))


def _messages(turn: Turn, task: Task) -> list[Message]:
    calls = [call for call in turn.calls if call.error != "malformed"]
    messages: list[Message] = [{"role": "assistant", "content": turn.text.removesuffix(turn.ending)}]
    if calls or (not turn.calls and _is_parsed(turn, task, bool(task.tool_names))):
        messages[0] |= {"content": turn.said} | ({"reasoning_content": turn.thought} if turn.thought else {})
    if calls:
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
        messages[0]["tool_calls"] = [{"type": "function", "function": f} for f in functions]
    messages += [{"role": "tool", "name": call.name, "content": call.result or ""} for call in turn.calls]
    return messages + [{"role": "user", "content": turn.note}] * bool(turn.note)
