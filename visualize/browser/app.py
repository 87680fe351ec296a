"""The browser's frame: its tabs and keys, and following a run as it trains."""

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Static, TabbedContent, TabPane

from text_env import Run, TextEnvError, printable

from ..colours import MODES
from ..listing import Reader, headline, labels
from .panes import Compare, Curves, Episodes, Findings, Look

_TABS = "curves", "episodes", "compare", "findings"
_MODE_KEYS = dict(zip("savlk", MODES, strict=True))


class Browser(App[None]):
    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012  (Textual's declaration)
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number), f"tab('{name}')", show=False) for number, name in enumerate(_TABS, 1)),
        Binding("c", "next_mode", "Colour"),
        *(Binding(key, f"mode('{mode}')", show=False) for key, mode in _MODE_KEYS.items()),
        Binding("p", "fold", "Prompt"),
        Binding("t", "toggle_dark", "Theme"),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(self, run: Run, mode: str = "source", seconds: float = 1.0) -> None:
        """The folder is looked at again every so many `seconds`."""
        super().__init__()
        self.folder, self.look = run, Look(mode)
        self._seconds = seconds
        self._stamp: object = None
        reader = Reader(run)
        self.curves, self.findings = Curves(), Findings(reader)
        self.episodes, self.compare = Episodes(reader, self.look), Compare(reader, self.look)

    def compose(self) -> ComposeResult:
        yield Static(id="headline", markup=False)
        with TabbedContent():
            for number, name in enumerate(_TABS, 1):
                yield TabPane(f"{number} {name.title()}", getattr(self, name), id=name)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.follow()
        self.action_tab("curves")
        self.set_interval(self._seconds, self.follow)

    def follow(self) -> None:
        """Read again if a step has ended, a file of episodes has appeared, or the run has finished."""
        run = self.folder
        # These grow line by line, which does not touch their folder.
        held_out = map(run.file, ("before", "warm", "after", "eval"))
        watched = [*run.path.glob("*.json*"), run.path / "episodes", *held_out]
        stamp = [(own.stat().st_mtime_ns, own.stat().st_size) for own in watched if own.exists()]
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            lines = run.metrics
            state = f"{len(lines)} steps" if run.finished else "under way"
            if not run.finished and "max_steps" in run.config:
                state = f"step {len(lines)} of {run.config['max_steps']}"
            what, *scores = headline(run)
            said = Text.assemble((labels([run])[0], "bold"), "  ", "  ·  ".join([state, *scores, what]))
            self.query_one("#headline", Static).update(said)
            for pane in (self.curves, self.episodes, self.compare, self.findings):
                pane.update(lines)
        except TextEnvError as error:
            self.notify(printable(str(error)), severity="error", markup=False, timeout=60)
        count = f" ({self.findings.count})" if self.findings.count else ""
        self.query_one(TabbedContent).get_tab("findings").label = f"4 Findings{count}"

    def action_tab(self, name: str) -> None:
        self.set_focus(None)  # or the focused widget would pull its own tab back
        self.query_one(TabbedContent).active = name
        self.on_tabbed_content_tab_activated()

    def on_tabbed_content_tab_activated(self) -> None:
        first = self.curves.keys, self.episodes.entries, self.compare.pairs, self.findings
        self.set_focus(first[_TABS.index(self.query_one(TabbedContent).active)])

    def action_mode(self, mode: str) -> None:
        self.look.mode = mode
        self._redraw()

    def action_next_mode(self) -> None:
        modes = list(MODES)
        self.action_mode(modes[(modes.index(self.look.mode) + 1) % len(modes)])

    def action_fold(self) -> None:
        self.look.folded = not self.look.folded
        self._redraw()

    def action_toggle_dark(self) -> None:
        super().action_toggle_dark()
        self.call_after_refresh(self._redraw)

    def on_findings_chosen(self, event: Findings.Chosen) -> None:
        self.episodes.go_to(event.entry)
        self.action_tab("episodes")

    def _redraw(self) -> None:
        self.episodes.draw()
        self.compare.draw()
