"""The browser's four panes. The application calls each pane's `update` when the run has new data."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rich.text import Text
from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option
from textual.worker import get_current_worker

from text_env import Entry, Run, TextEnvError, printable
from text_env.formatting import counted

from .. import listing, verdict
from ..chart import chart, step_at
from ..curves import Curve, MetricLines, curve, metric_keys
from ..listing import ORDERS, Reader
from ..query import NOT_SEARCHED, Filter
from ..tokens import Block
from ..transcript import Transcript
from .reading import TranscriptPanel
from .rows import Rows

ALL_STEPS = "all steps"


@dataclass
class DisplayOptions:
    """The transcript display settings that all panes share: the colour mode and prompt folding."""

    mode: str
    folded: bool = True


class Chart(Widget):
    """A chart of one metric that fills the widget. Its readout follows the pointer."""

    lines: MetricLines = ()
    key = "reward/mean"
    step: float | None = None
    """The step that the readout shows. By default, it is the last."""

    @property
    def curve(self) -> Curve:
        return curve(self.lines, self.key, 2 * self.size.width + 2)

    @property
    def exact(self) -> Curve:
        return curve(self.lines, self.key, len(self.lines) + 1)

    def render(self) -> Text:
        return chart(self.curve, self.size.width, self.size.height, self.step, self.exact)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if (offset := event.get_content_offset(self)) and (shown := self.curve).points:
            self.step = step_at(shown, self.size.width, offset.x)
            self.refresh()

    def move(self, offset: int) -> None:
        if steps := (shown := self.exact).steps:
            index = steps.index(shown.nearest(self.step)) + offset
            self.step = None if index >= len(steps) - 1 else steps[max(index, 0)]
            self.refresh()


class Curves(Vertical):
    """The first tab: the held-out result, and a list of metrics next to a chart of the selected one."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)", "Step", key_display="← →", priority=True),
        Binding("right", "move(1)", show=False, priority=True),
    ]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def compose(self) -> ComposeResult:
        self.keys = Rows(printable, "keys")
        self.keys.border_title = "metric"
        yield Static(id="verdict", markup=False)
        yield Horizontal(self.keys, Vertical(Chart(id="chosen"), Chart(id="reward")))

    def update(self, lines: MetricLines) -> None:
        self.query_one("#verdict", Static).update(verdict.for_terminal(self._run))
        self.query_one(Horizontal).display = not verdict.is_evaluation(self._run)
        for widget in self.query(Chart):
            widget.lines = lines
        self.keys.show(metric_keys(lines), self.keys.current)
        self.draw()

    @on(Rows.Moved)
    def draw(self) -> None:
        """Draw the selected metric. If it is not the reward, also draw the reward below it."""
        chosen, reward = self.query(Chart)
        chosen.key = self.keys.current or reward.key
        reward.display = chosen.key != reward.key
        chosen.refresh()
        reward.refresh()

    def action_move(self, offset: int) -> None:
        for widget in self.query(Chart):
            widget.move(offset)


class Episodes(Container):
    """The second tab: a list of steps, the selected step's episodes, and the selected transcript."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("o", "order", "Sort"),
        # With priority, the filter box gets the focus before the next key press is handled.
        Binding("slash", "filter", "Filter", priority=True),
        Binding("n", "next(1)", "Next", key_display="n b"),
        Binding("b", "next(-1)", show=False),
        Binding("enter", "enter", "Read"),
        Binding("escape", "back", "Back"),
    ]

    def __init__(self, reader: Reader, options: DisplayOptions) -> None:
        super().__init__()
        self.reader, self.options = reader, options
        self._order = next(iter(ORDERS))
        self._filter = Filter("")
        self._found: list[Entry] = []
        self._scanned_files: list[str] = []  # the episode files that `_found` was read from
        self._entry_to_select: Entry | None = None
        self._blocks: list[Block] = []
        self._lines: MetricLines = ()
        self._rewards: dict[int, Any] = {}

    def compose(self) -> ComposeResult:
        self.steps, self.entries = Rows(self._step_row, "steps"), Rows(listing.row, "entries")
        self.steps.border_title, self.entries.border_title = "step, reward", listing.HEADER[3:]
        self.search = Input(
            placeholder=" / filter: reward<0.5  end:max_turns  error:any  tool:NAME  word  'a phrase'",
            compact=True,
        )
        self.panel = TranscriptPanel()
        with Vertical(id="lists"):
            yield Horizontal(self.steps, self.entries)
            yield self.search
        yield self.panel

    def update(self, lines: MetricLines) -> None:
        self._lines = lines
        self._rewards = {line["step"]: line.get("reward/mean") for line in lines}
        names, current = self.reader.run.names, self.steps.current
        latest = next(reversed(listing.training_files(names) or names), None)
        self.steps.show([ALL_STEPS, *names] if names else [], current or latest)
        if current == ALL_STEPS and self._scanned_files:  # the last file may have grown since it was scanned
            last = self._scanned_files[-1]
            steps = listing.training_files(names)
            self._scan(
                steps, [entry for entry in self._found if entry.name != last], len(self._scanned_files) - 1
            )
        elif current in names[-2:]:
            self.reload_entries()

    def go_to(self, entry: Entry) -> None:
        """Clear the filter and select the given episode."""
        self._filter, self.search.value = Filter(""), ""
        self._entry_to_select = entry
        self.steps.show(self.steps.items, entry.name)
        self.reload_entries()

    @on(Rows.Moved, "#steps")
    def reload_entries(self) -> None:
        name = self.steps.current
        self._scanned_files = []
        self._scan(
            listing.training_files(self.steps.items) if name == ALL_STEPS else [name] if name else [], [], 0
        )

    @work(thread=True, exclusive=True)
    def _scan(self, names: list[str], found: list[Entry], start: int) -> None:
        """Add the matching episodes of the files `names[start:]` to `found`, and then show them.

        This runs in a thread, because reading all the steps of a long run takes many seconds.
        """
        worker = get_current_worker()
        try:
            for done, name in enumerate(names[start:], start):
                if worker.is_cancelled:
                    return
                if done % 100 == 99:
                    self.app.call_from_thread(self._set_status, f"reading {done + 1} of {len(names)} steps")
                found += self._filter.entries(self.reader, [name], self.options.folded)
        except TextEnvError as error:
            self.notify(printable(str(error)), severity="error", markup=False)
        if not worker.is_cancelled:
            self.app.call_from_thread(self._show_entries, found, names)

    def _show_entries(self, found: list[Entry], names: list[str]) -> None:
        self._found, self._scanned_files = found, names
        self.entries.show(
            sorted(found, key=ORDERS[self._order]), self._entry_to_select or self.entries.current
        )
        self._entry_to_select = None
        place = listing.scope(names) + " (stored in part)" * bool(listing.unstored(self._lines, names))
        self._set_status(f"{counted(len(found), 'episode')} in {place}, {self._order}")
        self.draw()

    def _set_status(self, text: str) -> None:
        self.entries.border_subtitle = text

    @on(Rows.Moved, "#entries")
    def load_selected(self) -> None:
        self._blocks = _load_blocks(self, self.reader, self.entries.current)
        self.draw()

    def draw(self) -> None:
        entry = self.entries.current
        blocks = self._blocks if entry else [Block("", self._why_empty())]
        transcript = Transcript(blocks, self.options.mode, found=self._filter.pattern)
        self.panel.show(printable(str(entry or "No episode")), transcript, self.options.folded)

    def _why_empty(self) -> str:
        if not self.steps.items:
            return ""
        others = "an evaluation" if self.steps.current == ALL_STEPS else f"'{ALL_STEPS}' or an evaluation"
        sentences = [
            f"No episode matches in {listing.scope(self._scanned_files)}.",
            f"The filter's terms are: {self._filter}." * bool(self._filter.terms),
            listing.unstored(self._lines, self._scanned_files),
            f"Press Esc to choose {others}.",
            NOT_SEARCHED * bool(self._filter.texts and self.options.folded),
        ]
        return " ".join(filter(None, sentences))

    def refold(self) -> None:
        """Search again, because folded lines are not searched."""
        if self._filter.texts:
            self.reload_entries()

    def on_descendant_focus(self) -> None:
        self.set_class(self.panel.has_focus_within, "reading")

    def action_order(self) -> None:
        self._order = [*ORDERS, *ORDERS][[*ORDERS].index(self._order) + 1]
        self._show_entries(self._found, self._scanned_files)
        self.entries.action_move(-len(self._found))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (action == "enter" and self.panel.has_focus_within)

    def action_enter(self) -> None:
        (self.entries if self.steps.has_focus else self.panel.view).focus()

    def action_back(self) -> None:
        (self.steps if self.entries.has_focus else self.entries).focus()

    def action_next(self, offset: int) -> None:
        self.entries.action_move(offset)

    def action_filter(self) -> None:
        self.screen.set_focus(self.search)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self._filter = Filter(event.value)
        except TextEnvError as error:
            return self.notify(printable(str(error)), severity="error", markup=False)
        self.entries.focus()
        self.reload_entries()

    def _step_row(self, name: str) -> str:
        kind, _, number = name.rpartition("-")
        if not number.isdecimal():
            return printable(name)
        reward = self._rewards.get(int(number))
        return f"{int(number):>5} " + (
            "validation" if kind != "step" else "" if reward is None else f"{reward:z.3f}"
        )


class Compare(Vertical):
    """The third tab: one held-out problem before and after training, side by side."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("o", "order", "Sort"),
        Binding("w", "warm", "Warm start"),
    ]

    def __init__(self, reader: Reader, options: DisplayOptions) -> None:
        super().__init__()
        self.reader, self.options = reader, options
        self._baseline, self._worst_first = "before", False
        self._had_warm_start = bool(reader.run.config.get("warm_start"))
        self._blocks: list[list[Block]] = [[], []]

    def compose(self) -> ComposeResult:
        self.pairs = Rows(_pair_row, "pairs")
        yield self.pairs
        yield Horizontal(TranscriptPanel(), TranscriptPanel())

    def update(self, lines: MetricLines = ()) -> None:
        pairs = listing.by_gain(self.reader.pairs(self._baseline), self._worst_first)
        order = f"{'smallest' if self._worst_first else 'largest'} gain first"
        empty_title = "Nothing to compare until the run has been evaluated after training"
        self.pairs.border_title = (
            f"held-out problems, {self._baseline} and after, {order}" if pairs else empty_title
        )
        self.pairs.show(pairs, self.pairs.current)
        self.refresh_bindings()

    @on(Rows.Moved)
    def load_selected(self) -> None:
        self._blocks = [
            _load_blocks(self, self.reader, entry) for entry in self.pairs.current or (None, None)
        ]
        self.draw()

    def draw(self) -> None:
        panels, titles = self.query(TranscriptPanel), [self._baseline, "after"]
        for index, entry in enumerate(self.pairs.current or ()):
            titles[index] += f": reward {listing.format_score(entry)}"
        for panel, title, blocks, beside in zip(
            panels, titles, self._blocks, self._blocks[::-1], strict=True
        ):
            panel.show(title, Transcript(blocks, self.options.mode, beside), self.options.folded)

    def action_order(self) -> None:
        self._worst_first = not self._worst_first
        self.update()
        self.pairs.action_move(-len(self.pairs.items))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "warm" or self._had_warm_start

    def action_warm(self) -> None:
        """Switch the left side between the model before training and the model after its warm start."""
        self._baseline = "warm" if self._baseline == "before" else "before"
        self.update()


class Findings(OptionList):
    """The fourth tab: the problems that the diagnostic checks found, each with links to example episodes."""

    @dataclass
    class Chosen(Message):
        """Posted when the user selects an example episode."""

        entry: Entry

    def __init__(self, reader: Reader) -> None:
        super().__init__(markup=False)
        self.reader = reader
        self.count = 0
        self._examples: list[Entry | None] = []

    def update(self, lines: MetricLines) -> None:
        findings, options, self._examples = self.reader.run.findings(), [], []
        for finding in findings:
            options.append(Option(Text(printable(finding.text), "bold")))
            options += [
                Option(Text(f"  see episode {e.number} of {listing.scope([e.name])}"))
                for e in finding.examples
            ]
            options.append(Option("", disabled=True))
            self._examples += [next(iter(finding.examples), None), *finding.examples, None]
        limits = verdict.limits_of_findings(self.reader.run, len(findings))
        cursor, self.count = self.highlighted or 0, len(findings)
        self.set_options([*options, Option(limits, disabled=True)])
        self.highlighted = min(cursor, len(options) - 2) if options else None

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if entry := self._examples[event.option_index]:
            self.post_message(self.Chosen(entry))


def _load_blocks(pane: Widget, reader: Reader, entry: Entry | None) -> list[Block]:
    """Load an episode's blocks. If that fails, show the error as a notification and return no blocks."""
    try:
        return reader.blocks(entry) if entry else []
    except TextEnvError as error:
        pane.notify(printable(str(error)), severity="error", markup=False)
        return []


def _pair_row(pair: tuple[Entry, Entry]) -> str:
    first, second = pair
    scores = f"{listing.format_score(first):>8} → {listing.format_score(second):<8}"
    change = "" if (gain := listing.gain(pair)) is None else f"{gain:+z.3f}"
    return printable(f"{first.number:>4} {scores} {change:>7}  {first.end} → {second.end}")
