"""The browser application: its tabs, its global keys, and live updates while a run is training."""

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Static, TabbedContent, TabPane

from text_env import Run, TextEnvError, printable

from .. import verdict
from ..colours import MODES
from ..listing import Reader, run_labels
from .panes import Compare, Curves, DisplayOptions, Episodes, Findings

_TABS = "curves", "episodes", "compare", "findings"
_MODE_KEYS = dict(zip("savlkd", MODES, strict=True))


class Browser(App[None]):
    """A terminal application that shows one run in four tabs: curves, episodes, compare and findings."""

    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012  (as Textual declares it)
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number), f"tab('{name}')", show=False) for number, name in enumerate(_TABS, 1)),
        Binding("c", "next_mode", "Colour"),
        *(Binding(key, f"mode('{mode}')", show=False) for key, mode in _MODE_KEYS.items()),
        Binding("p", "fold", "Prompt"),
        Binding("t", "toggle_dark", "Theme"),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(self, run: Run, mode: str = "source", poll_seconds: float = 1.0) -> None:
        """`mode` is the initial colour mode. The run folder is checked for changes every `poll_seconds`."""
        super().__init__()
        self.folder, self.options = run, DisplayOptions(mode)
        self._poll_seconds = poll_seconds
        self._file_stats: object = None
        reader = Reader(run)
        self.curves, self.findings = Curves(run), Findings(reader)
        self.episodes, self.compare = Episodes(reader, self.options), Compare(reader, self.options)

    def compose(self) -> ComposeResult:
        yield Static(id="headline", markup=False)
        with TabbedContent():
            for number, name in enumerate(_TABS, 1):
                yield TabPane(f"{number} {name.title()}", getattr(self, name), id=name)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.reload_if_changed()
        self.action_tab("curves")
        self.set_interval(self._poll_seconds, self.reload_if_changed)

    def reload_if_changed(self) -> None:
        """Reload the run if a step has finished, an episode file has appeared, or the run has finished."""
        run = self.folder
        # Evaluation files grow line by line, which does not change their folder's modification time.
        held_out = map(run.file, ("before", "warm", "after", "eval"))
        watched = [*run.path.glob("*.json*"), run.path / "episodes", *held_out]
        file_stats = [(path.stat().st_mtime_ns, path.stat().st_size) for path in watched if path.exists()]
        if file_stats == self._file_stats:
            return
        self._file_stats = file_stats
        try:
            lines = run.metrics
            state = verdict.progress(run, len(lines))
            if not run.finished and "max_steps" in run.config:
                state = f"step {len(lines)} of {run.config['max_steps']}"
            title = Text.assemble(
                (run_labels([run])[0], "bold"), "  ", "  ·  ".join([state, verdict.description(run)])
            )
            self.query_one("#headline", Static).update(title)
            for pane in (self.curves, self.episodes, self.compare, self.findings):
                pane.update(lines)
        except TextEnvError as error:
            self.notify(printable(str(error)), severity="error", markup=False, timeout=60)
        count = f" ({self.findings.count})" if self.findings.count else ""
        self.query_one(TabbedContent).get_tab("findings").label = f"4 Findings{count}"

    def action_tab(self, name: str) -> None:
        self.set_focus(None)  # otherwise the focused widget would reactivate its tab
        self.query_one(TabbedContent).active = name
        self.on_tabbed_content_tab_activated()

    def on_tabbed_content_tab_activated(self) -> None:
        focus_targets = self.curves.keys, self.episodes.entries, self.compare.pairs, self.findings
        self.set_focus(focus_targets[_TABS.index(self.query_one(TabbedContent).active)])

    def action_mode(self, mode: str) -> None:
        self.options.mode = mode
        self._redraw()

    def action_next_mode(self) -> None:
        modes = list(MODES)
        self.action_mode(modes[(modes.index(self.options.mode) + 1) % len(modes)])

    def action_fold(self) -> None:
        self.options.folded = not self.options.folded
        self.episodes.refold()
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
