"""Passages from a folder of text or a table."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from text_env import TextEnvError, read_table

PASSAGE_CHARACTERS = 500
_TEXT_FILES = (".txt", ".md", ".rst")


def read_passages(source: Path) -> list[str]:
    if not source.exists():
        raise TextEnvError(f"The corpus {source} does not exist.")
    if source.is_dir():
        files = sorted(
            path for path in source.rglob("*") if _is_text(path.relative_to(source)) and path.is_file()
        )
    else:
        files = [source]
    passages = []
    for file in files:
        documents = [("", _text(file))] if file.suffix.lower() in _TEXT_FILES else _records(file)
        passages += [
            f"{title}: {part}" if title else part for title, text in documents for part in _split(text)
        ]
    if not passages:
        raise TextEnvError(
            f"{source} holds no text. A folder is searched for {', '.join(_TEXT_FILES)} files."
        )
    return passages


def _is_text(relative: Path) -> bool:
    return relative.suffix.lower() in _TEXT_FILES and not any(part.startswith(".") for part in relative.parts)


def _text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TextEnvError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise TextEnvError(f"Cannot read {file}: {error.strerror}.") from None
    return text


def _records(file: Path) -> Iterator[tuple[str, str]]:
    """Each row's title and text."""
    for row in read_table(file, ["text", "contents", "title"]):
        if not isinstance(text := row.get("text") or row.get("contents", row.get("text")), str):
            raise TextEnvError(f'{row.place} must have a "text" string.')
        yield " ".join(str(row.get("title") or "").split()), text


def _split(text: str) -> Iterator[str]:
    """Paragraphs, with long ones cut between words."""
    for paragraph in re.split(r"\n\s*\n", text):
        yield from textwrap.wrap(" ".join(paragraph.split()), PASSAGE_CHARACTERS, break_on_hyphens=False)
