"""The non-interactive views, which print to standard output for pipes and logs."""

import heapq
import re
import sys
from argparse import Namespace
from collections.abc import Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from text_env import Entry, Run, TextEnvError, printable
from text_env.formatting import counted, format_ranges

from . import listing, verdict
from .chart import chart
from .curves import curve
from .listing import ORDERS, Reader
from .query import NOT_SEARCHED, Filter
from .ranking import ranking
from .seeds import seed_groups
from .tokens import Block
from .transcript import Transcript


def show(run: Run, flags: Namespace) -> None:
    """Print the view that the flags select: an overview, a table of episodes, transcripts or a comparison."""
    if flags.step == "":
        raise TextEnvError("--step is empty. Give it a step, such as 12 or last.")
    prints_transcripts = flags.episode or flags.best or flags.worst or flags.color_by
    if flags.unfold and not prints_transcripts and flags.compare is None:
        raise TextEnvError(
            "--unfold only affects transcripts, and none is selected. Add --episode, --best, --worst or "
            "--compare, or remove --unfold."
        )
    query = Filter(flags.filter or "")
    printer = _Printer(run, flags.color_by or "source", not flags.unfold, query.pattern)
    step = flags.step or ("last" if flags.episode or (flags.color_by and flags.filter is None) else None)
    if flags.compare is not None:
        if flags.filter is not None or flags.step not in (None, "before", "warm"):
            raise TextEnvError(
                "--compare does not accept --filter, and its --step must be 'before' or 'warm'. "
                "Remove or change that flag."
            )
        return printer.compare(flags.step or "before", flags.compare)
    count = flags.best or flags.worst
    if step is None and not count and flags.filter is None:
        printer.overview()
        if not verdict.is_evaluation(run):  # An evaluation has no curve, so its episodes are listed instead.
            return
    step = "eval" if verdict.is_evaluation(run) and not flags.step else step
    names = (
        listing.training_files(run.names)
        if step is None or (count and not flags.step and step != "eval")
        else [listing.resolve_step(run, step)]
    )
    entries = query.entries(printer.reader, names, printer.folded)
    no_match = _no_match_message(names, query, flags)
    if unstored := listing.unstored(run.metrics, names):
        print(unstored, file=sys.stderr)
    if count:
        chosen = heapq.nsmallest(count, entries, key=ORDERS["best first" if flags.best else "worst first"])
    elif flags.episode or flags.color_by:
        matches = list(entries)
        chosen = [entry for entry in matches if entry.number == (flags.episode or matches[0].number)][:1]
        if matches and not chosen and not flags.filter:
            raise TextEnvError(
                f"This step has no episode {flags.episode}. Choose one from 1 to {matches[-1].number}."
            )
    else:
        printer.table(matches := list(entries), no_match)
        if matches and flags.filter:  # A pipe gets only the table.
            print(
                f"The filter matches {counted(len(matches), 'episode')} in {listing.scope(names)}.",
                f"Its terms are: {query}.",
                file=sys.stderr,
            )
        return
    if not chosen:
        raise TextEnvError(no_match if names else f"{run.path} has no training episodes yet.")
    for entry in chosen:
        printer.print(printer.episode(entry, printer.reader.blocks(entry)))


def show_ranking(runs: Sequence[Run]) -> None:
    ranked, console = ranking(seed_groups(runs)), Console(markup=False, emoji=False, highlight=False)
    table = Table(
        *(Column(title, overflow="fold") for title in ranked.columns),
        box=SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for label, settings, *others in ranked.rows:
        table.add_row(*map(Text, [label, settings.replace(", ", "\n"), *others]))
    table.columns[1].no_wrap = console.width >= 60  # The scores give way, because they wrap between words.
    console.print(table, "", *ranked.notes, sep="\n")


def _no_match_message(names: list[str], query: Filter, flags: Namespace) -> str:
    sentences = [f"No episode matches in {listing.scope(names)}."]
    if query.terms:
        sentences.append(f"The filter's terms are: {query}.")
    if not flags.step and names != ["eval"]:
        sentences.append("Pass --step to search an evaluation.")
    if query.texts and not flags.unfold:
        sentences.append(NOT_SEARCHED)
    return " ".join(sentences)


class _Printer:
    def __init__(self, run: Run, mode: str, folded: bool, found: re.Pattern[str] | None) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)
        self.run, self.reader = run, Reader(run)
        self.mode, self.folded, self.found = mode, folded, found

    def overview(self) -> None:
        write, lines = self.console.print, self.run.metrics
        title = printable(f"{self.run.path}: {verdict.progress(self.run, len(lines))}")
        write(Text(title, "bold"), soft_wrap=True)
        write(verdict.description(self.run), verdict.for_terminal(self.run), "", sep="\n")
        if verdict.is_evaluation(self.run):
            return
        write(chart(curve(lines, "reward/mean"), min(self.console.width, 100), 12), "")
        findings = self.run.findings()
        for finding in findings:
            write(printable(finding.text), *(f"  {entry}" for entry in finding.examples), "", sep="\n")
        if limits := verdict.limits_of_findings(self.run, len(findings)):
            write(limits)

    def table(self, entries: list[Entry], empty_message: str) -> None:
        self.console.print(listing.HEADER, style="bold", soft_wrap=True)
        self.console.out("\n".join(map(listing.row, entries)) or empty_message)

    def compare(self, baseline: str, choice: int | str) -> None:
        """Print a held-out problem before and after training. `choice` is its number, `best` or `worst`."""
        if not (pairs := self.reader.pairs(baseline)):
            raise TextEnvError(
                f"{self.run.path} has no held-out episodes to compare. --compare needs a run that was "
                f"evaluated on the same problems at both '{baseline}' and 'after'."
            )
        ranked = listing.by_gain(pairs, worst_first=choice == "worst")
        if (
            pair := next((pair for pair in ranked if choice in ("best", "worst", pair[0].number)), None)
        ) is None:
            numbers = format_ranges(before.number for before, _ in pairs)
            raise TextEnvError(
                f"There is no held-out problem {choice} to compare. Choose one from {numbers}."
            )
        table = Table.grid(padding=(0, 2), expand=True)
        table.add_column(ratio=1)
        table.add_column(ratio=1)
        blocks = list(map(self.reader.blocks, pair))
        table.add_row(*map(self.episode, pair, blocks, blocks[::-1]))
        self.print(table)

    def print(self, view: Table | Group) -> None:
        """Print the view without the trailing spaces that rich adds to a table's lines."""
        with self.console.capture() as capture:
            self.console.print(view)
        try:
            print("\n".join(line.rstrip(" ") for line in capture.get().split("\n")))
        except BrokenPipeError:  # A reader such as `head` has had enough.
            self.console.on_broken_pipe()

    def episode(self, entry: Entry, blocks: Sequence[Block], beside: Sequence[Block] = ()) -> Group:
        transcript = Transcript(blocks, self.mode, beside, self.found)
        title = Text(
            f"{printable(str(entry))}{f': reward {listing.format_score(entry)}' * bool(beside)}", "bold"
        )
        parts = title, transcript.table(self.folded), transcript.legend()
        return Group(*parts, *filter(None, [transcript.extremes()]))
