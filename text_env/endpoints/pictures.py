"""Sends the pictures of a conversation as `image_url` parts."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ..records.picture import Picture, data_url, parts_of, pictures_in, without_pictures


def with_picture_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """OpenAI's API takes no picture in a tool's result, so those follow the results as a user's message."""
    sent: list[Mapping[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        moved: list[Picture] = []
        for message in group:
            if not isinstance(text := message.get("content"), str) or not (pictures := pictures_in(text)):
                sent.append(message)
            elif are_results:
                sent.append({**message, "content": without_pictures(text)})
                moved += pictures
            else:
                sent.append({**message, "content": list(map(_part, parts_of(text)))})
        sent += [{"role": "user", "content": list(map(_part, moved))}] if moved else []
    return sent


def _part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part.data, part.kind)}}
