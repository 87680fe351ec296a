"""Renders an episode's blocks as coloured text for the terminal.

Text labels repeat what the colours show, so a transcript can also be read without colour.
"""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from rich.style import Style
from rich.table import Table
from rich.text import Text

from .colours import MODES, SOURCES, shade
from .tokens import Block, Token

_FOUND = Style(bold=True, reverse=True, meta={"found": True})


class Transcript:
    """An episode's transcript and its legend, coloured by one of `MODES`.

    `beside` is the episode that this one is compared with. The two share one colour scale. `found` is the
    pattern of a search, whose matches are highlighted.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        mode: str,
        beside: Sequence[Block] = (),
        found: re.Pattern[str] | None = None,
    ) -> None:
        self.blocks, self.mode, self.found = blocks, mode, found
        self.tokens = [token for block in blocks for token in block.tokens]
        self._numbers = [token.numbers[mode] for token in self.tokens if mode in token.numbers]
        self._scale = MODES[mode].scale(t.numbers.get(mode) for b in (*blocks, *beside) for t in b.tokens)

    def table(self, folded: bool = True) -> Table:
        """Render the transcript. If `folded` is true, shared prompt lines are replaced by their count.

        The style of each model token stores the token's index in `self.tokens` as `meta["token"]`. The
        browser uses it to place the cursor.
        """
        table, index = Table.grid(padding=(0, 1), expand=True), 0
        table.add_column(
            justify="right", no_wrap=True, width=max([7, *(len(block.label) for block in self.blocks)])
        )
        table.add_column(overflow="fold", ratio=1)
        for block in self.blocks:
            label, text = Text(block.label, "bold"), Text()
            if block.shared and folded:
                text.append(f"({block.shared.count(chr(10))} shared lines folded)\n", "italic")
            elif block.shared:
                text.append(block.shared, self._style(block.label))
            start, seen_text = len(text) if folded else 0, False
            for token in block.tokens:
                style = self._token_style(token) + Style(meta={"token": index})
                # Newlines at the start of a turn are shown as ↵ only, so that they do not add empty rows.
                seen_text = seen_text or bool(token.text.strip())
                text.append(token.text.replace("\n", "↵\n" if seen_text else "↵") or "∅", style)
                index += 1
            if not block.tokens:
                text.append(block.text.strip("\n"), self._style(block.label))
            text.remove_suffix("\n")
            for match in self.found.finditer(text.plain, start) if self.found else ():
                text.stylize(_FOUND, *match.span())
            if numbers := [token.numbers[self.mode] for token in block.tokens if self.mode in token.numbers]:
                text.append(f" {fmean(numbers):+z.2f}", "italic")
            table.add_row(label, text)
        return table

    def legend(self) -> Text:
        mode = MODES[self.mode]
        text = Text.assemble((f"{mode.title}: ", "bold"))
        if self.mode == "source":
            unused = {"character"} - {block.label for block in self.blocks}
            keys = [Text(name, self._style(name)) for name in ("prompt", *SOURCES) if name not in unused]
            return text + Text(" ").join(keys) + ". Only model tokens are trained."
        if not self._numbers:
            return text + f"none in this episode, because {mode.missing_reason}."
        text.append(f"{mode.low_label} ")
        for fraction in (-1, -0.5, 0, 0.5, 1)[: 5 if mode.high_label else 3]:
            number = fraction * self._scale
            text.append(f" {number:+.2g} " if number else " 0 ", f"#000000 on {shade(number, self._scale)}")
        return text + f" {mode.high_label}"

    def extremes(self) -> Text:
        """List the tokens with the lowest and highest numbers, for output that has no colour."""
        ranked = sorted(
            (t for t in self.tokens if self.mode in t.numbers), key=lambda t: t.numbers[self.mode]
        )
        groups = {
            "lowest": ranked[: min(len(ranked) // 2, 5)],
            "highest": ranked[len(ranked) // 2 :][::-1][:5],
        }
        lines = (
            f"{name}: " + ", ".join(f"{_quoted(token)} {token.numbers[self.mode]:+z.2f}" for token in tokens)
            for name, tokens in groups.items()
            if tokens
        )
        return Text(
            "\n".join([*lines, "The number after each turn is the mean over its tokens."]) if ranked else ""
        )

    def _style(self, label: str) -> str:
        if label in SOURCES and self.mode == "source":
            return f"#000000 on {SOURCES[label]}"
        return "dim" if label in ("prompt", *SOURCES) else "bold" if label == "reward" else "italic"

    def _token_style(self, token: Token) -> Style:
        if self.mode in token.numbers:
            return Style(color="#000000", bgcolor=shade(token.numbers[self.mode], self._scale))
        return Style.parse(self._style("model") if self.mode == "source" else "none")


def describe(token: Token) -> Text:
    """Format a token and all of its numbers as one line."""
    text = Text(_quoted(token), "bold")
    details = Text(f" ({len(token.ids)} tokens)" if len(token.ids) > 1 else "")
    for name, number in token.numbers.items():
        probability = f" ({math.exp(min(number, 0)):.0%})" if name == "logprob" else ""
        details.append(f"  {name} {number:+z.3f}{probability}")
    return Text.assemble(text, details)


def _quoted(token: Token) -> str:
    text = token.text.replace("\n", "↵")
    return f'"{text if len(text) <= 14 else "…" + text[-13:]}"'
