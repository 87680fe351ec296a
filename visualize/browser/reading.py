"""The widgets that show a transcript in the browser, with a cursor that moves over the model's tokens."""

from bisect import bisect_left, bisect_right
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Static

from ..transcript import Transcript, describe


class TranscriptPanel(Vertical):
    """A transcript, with its legend and the numbers of the token under the cursor below it."""

    def compose(self) -> ComposeResult:
        self.legend, self.numbers = Static(markup=False), Static(markup=False)
        self.view = TranscriptView(self.numbers)
        yield from (self.view, self.legend, self.numbers)

    def show(self, title: str, transcript: Transcript, folded: bool) -> None:
        self.border_title = Text(title)
        self.legend.update(transcript.legend() if transcript.blocks else "")
        self.view.show(transcript, folded)


class TranscriptView(ScrollView, can_focus=True):
    """A scrollable transcript with a token cursor. It writes the current token's numbers to `numbers`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", "Token", key_display="← →"),
        Binding("right", "step(1)", show=False),
        Binding("shift+up", "line(-1)", show=False),
        Binding("shift+down", "line(1)", show=False),
    ]

    def __init__(self, numbers: Static) -> None:
        super().__init__()
        self.transcript = Transcript([], "source")
        self.cursor = 0
        self._numbers = numbers
        self._folded, self._seeks_match = True, False
        self._strips: list[Strip] = []
        self._token_lines: list[int] = []  # for each token, the line on which it starts

    def show(self, transcript: Transcript, folded: bool) -> None:
        if transcript.blocks is not self.transcript.blocks or transcript.found != self.transcript.found:
            self.cursor, self._seeks_match = 0, True
            self.scroll_home(animate=False, immediate=True)
        self.transcript, self._folded = transcript, folded
        self.on_resize()

    def on_resize(self) -> None:
        if (width := self.scrollable_content_region.width) < 12:  # the widget is not visible
            return
        console, table = self.app.console, self.transcript.table(self._folded)
        lines = console.render_lines(
            table, console.options.update(width=width, height=None), style=self.rich_style
        )
        self._strips = [Strip(line) for line in lines]
        first_line = {_token_index(part): y for y, line in reversed(list(enumerate(lines))) for part in line}
        self._token_lines = []
        # A space token at a line wrap is not drawn on any line, so it gets the previous token's line.
        for index in range(len(self.transcript.tokens)):
            self._token_lines.append(first_line.get(index, self._token_lines[-1] if self._token_lines else 0))
        self.virtual_size = Size(width, len(lines))
        self._select_token(self.cursor)
        matches = (
            y for y, line in enumerate(lines) if any(p.style and "found" in p.style.meta for p in line)
        )
        if self._seeks_match and (first := next(matches, 0)) >= self.size.height:
            self.call_after_refresh(self.scroll_to, y=first - 1, animate=False)
        self._seeks_match = False

    def render_line(self, y: int) -> Strip:
        if (index := self.scroll_offset.y + y) >= len(self._strips):
            return Strip.blank(self.size.width, self.rich_style)
        cursor = Style(underline=True, bold=True, reverse=self.has_focus)
        return Strip(
            Segment(part.text, (part.style or Style()) + cursor)
            if _token_index(part) == self.cursor
            else part
            for part in self._strips[index]
        )

    def on_click(self, event: events.Click) -> None:
        self._select_token(event.style.meta.get("token", self.cursor))

    def action_step(self, offset: int) -> None:
        """Move the cursor by `offset` tokens. If it is off screen, move it to the first visible token."""
        top = self.scroll_offset.y
        if self._token_lines and not top <= self._token_lines[self.cursor] < top + self.size.height:
            self._move_cursor(bisect_left(self._token_lines, top))
        else:
            self._move_cursor(self.cursor + offset)

    def action_line(self, offset: int) -> None:
        """Move the cursor to the next (`offset` > 0) or previous line that contains a model token."""
        if self._token_lines:
            line = self._token_lines[self.cursor]
            self._move_cursor(
                bisect_right(self._token_lines, line)
                if offset > 0
                else bisect_left(self._token_lines, line) - 1
            )

    def _move_cursor(self, index: int) -> None:
        if self._token_lines:
            self._select_token(max(min(index, len(self._token_lines) - 1), 0))
            self.scroll_to_region(
                Region(0, self._token_lines[self.cursor], 1, 1), animate=False, immediate=True
            )

    def _select_token(self, index: int) -> None:
        self.cursor, tokens = index, self.transcript.tokens
        self._numbers.update(describe(tokens[index]) if tokens else "")
        self.refresh()


def _token_index(part: Segment) -> int | None:
    return part.style.meta.get("token") if part.style else None
