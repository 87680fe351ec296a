"""Draws segments as a coloured table. Each row is also labelled, so it can be read without colour."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..formatting import printable
from .picture import is_picture_token
from .segment import Segment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTER_STYLE = "black on dark_sea_green2"


class Transcript:
    """A table that is built row by row, and that rich can print.

    `colours` has a rich style for each source of a segment, and for `reward`.
    """

    def __init__(self, colours: Mapping[str, str]) -> None:
        self.colours = colours
        self._table = Table.grid(padding=(0, 2))
        self._table.add_column(justify="right", style="bold", no_wrap=True)
        self._table.add_column(overflow="fold")

    def __rich__(self) -> Table:
        return self._table

    def add_row(self, label: str, text: str, style: str = "", suffix: str = "") -> None:
        # The style of a whole Text would also paint the cell's padding. A span paints only its characters.
        self._table.add_row(label, Text.assemble((printable(text), style), suffix))

    def add_text(self, segments: Sequence[Segment], first_prompt: str = "") -> None:
        """Add a context's segments. Its first lines are folded if `first_prompt` already showed them."""
        for index, segment in enumerate(segments):
            text = segment.text
            if index == 0 and (shared := segment.shared_lines(first_prompt)):
                count = shared.count("\n")
                self.add_row(segment.source, f"({count} lines as in context 1)", "italic")
                text = text.removeprefix(shared)
            # Each row starts a new line anyway, so newlines at a segment's edges need a visible sign.
            core, leading = text.strip("\n"), len(text) - len(text.lstrip("\n"))
            text = "↵" * leading + core + "↵" * (len(text) - len(core) - leading)
            self.add_row(segment.source, text, self.colours[segment.source])

    def add_replies(self, replies: Sequence[str]) -> None:
        for reply in replies:
            self.add_row("character", reply, _CHARACTER_STYLE)

    def add_tokens(self, segments: Sequence[Segment], tokenizer: "PreTrainedTokenizerBase | None") -> None:
        """Add a context's segments, with a space between tokens."""
        for segment in segments:
            style = self.colours[segment.source]
            tokens = (Text(printable(name), style) for name in _token_names(segment, tokenizer))
            self._table.add_row(segment.source, Text.assemble(Text(" ").join(tokens)))

    def legend(self) -> Text:
        keys = [Text(name, style) for name, style in self.colours.items()]
        return Text.assemble("Legend: ", Text(" | ").join(keys), ". Only model tokens are trained.")

    def html(self) -> str:
        """Render the table for a notebook. The CSS classes stop MathJax from reading $...$ as maths."""
        console = Console(record=True, file=io.StringIO(), width=100, force_jupyter=False)
        console.print(self._table)
        frame = '<pre class="tex2jax_ignore mathjax_ignore" style="line-height:1.3">{code}</pre>'
        return console.export_html(inline_styles=True, code_format=frame)


def _token_names(segment: Segment, tokenizer: "PreTrainedTokenizerBase | None") -> list[str]:
    if tokenizer is not None and not any(map(is_picture_token, segment.token_ids)):
        return [str(name) for name in tokenizer.convert_ids_to_tokens(segment.token_ids)]
    if segment.token_texts is None:
        return [str(token) for token in segment.token_ids]
    return [text.replace(" ", "␣").replace("\n", "↵") or "…" for text in segment.token_texts]
