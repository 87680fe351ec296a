"""The `text-env view` command. It imports each viewer only when needed, so that it starts quickly."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from text_env import TextEnvError, printable

from .colours import MODES
from .destination import check_destination


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `TextEnvError` on a usage error, instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise TextEnvError(f"{message[0].upper()}{message[1:]}. See text-env view --help.")


def view(arguments: Sequence[str]) -> None:
    """Browse a run, print its episodes, or write an HTML report or a plot."""
    flags = _parser().parse_args(arguments)
    from text_env import Run

    if len(filters := flags.filter or [None]) > 1:
        raise TextEnvError("--filter is given more than once. Put all of the terms in one quoted query.")
    (flags.filter,) = filters
    runs = [Run.open(path) for path in flags.runs]
    selection = flags.step, flags.episode, flags.best, flags.worst, flags.filter, flags.compare
    has_selection = any(flag is not None for flag in selection)
    if flags.html or flags.plot:
        if has_selection:
            raise TextEnvError(
                "--html and --plot show whole runs, so they cannot select episodes. "
                "Remove --step, --episode, --best, --worst, --filter and --compare."
            )
        if flags.unfold or (flags.color_by and not flags.html):
            raise TextEnvError(
                "--unfold has no effect on --html or --plot, and --color_by has no effect on --plot. "
                "Remove the flag."
            )
        paths = [path for path in (flags.html, flags.plot) if path]
        if len({os.path.realpath(path) for path in paths}) < len(paths):
            raise TextEnvError("--html and --plot name the same file. Give each a file of its own.")
        for path in paths:
            check_destination(path, runs)
        if flags.plot:
            from .plot import plot

            _write(flags.plot, lambda: plot(runs, flags.plot.suffix))
        if flags.html:
            from .page.report import report

            _write(flags.html, lambda: report(runs, flags.color_by or "source").encode())
        from .seeds import comparisons, seed_groups

        for sentence in comparisons(seed_groups(runs)):
            print(sentence)
    elif len(runs) > 1:
        if has_selection or flags.color_by or flags.unfold:
            raise TextEnvError(
                "Several runs are shown as a table, without episodes. Pass one run, or add --html."
            )
        from .printing import show_ranking

        show_ranking(runs)
    elif has_selection or not (sys.stdin.isatty() and sys.stdout.isatty()):
        from .printing import show

        show(runs[0], flags)
    else:
        from .browser.app import Browser

        browser = Browser(runs[0], flags.color_by or "source")
        browser.options.folded = not flags.unfold
        browser.run()


def _parser() -> _Parser:
    description = (
        "Open a run in an interactive terminal browser. "
        "If you select episodes or pipe the output, the command prints text instead."
    )
    parser = _Parser("text-env view", description=description, allow_abbrev=False)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="The run folder to show. Several are compared in a table."
    )

    selection = parser.add_argument_group(
        "selecting episodes to print", "Use at most one of --episode, --best, --worst and --compare."
    )
    selection.add_argument(
        "--step",
        metavar="STEP",
        help="List the episodes of this step. STEP is a number, last, before (the evaluation before "
        "training), warm (after the warm start), after (after training) or validation-N.",
    )
    selection.add_argument(
        "--filter",
        action="append",
        metavar="TEXT",
        help="Keep only the episodes that match this query, such as "
        "'reward<0.5 end:max_turns error:any tool:NAME word \"a phrase\"'.",
    )
    add_number = partial(
        selection.add_mutually_exclusive_group().add_argument, type=_positive_int, metavar="N"
    )
    add_number("--episode", help="Print episode N of --step, or of the last step. The first episode is 1.")
    add_number(
        "--best",
        nargs="?",
        const=1,
        help="Print the N best episodes of --step, or of all training steps. N defaults to 1.",
    )
    add_number("--worst", nargs="?", const=1, help="Print the N worst episodes, in the same way as --best.")
    add_number(
        "--compare",
        nargs="?",
        const="best",
        type=lambda text: text if text in ("best", "worst") else _positive_int(text),
        help="Print held-out problem N before and after training, side by side. N may also be best, the "
        "default, or worst, which select the problem with the largest or the smallest gain.",
    )

    add = parser.add_argument_group("writing a file").add_argument
    add("--html", type=Path, metavar="FILE", help="Write an HTML report that works offline.")
    add("--plot", type=Path, metavar="FILE", help="Plot the training curves to a .png or .svg file.")

    add = parser.add_argument_group("transcript display").add_argument
    add("--color_by", "--color-by", choices=list(MODES), help="Colour the tokens by this property. [source]")
    add("--unfold", action="store_true", help="Also show the prompt lines that all episodes share.")
    return parser


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, but got '{text}'")
    return int(text)


def _write(path: Path, render: Callable[[], bytes]) -> None:
    content = render()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise TextEnvError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    print(f"Wrote {printable(str(path))} ({len(content) / 1e6:.2f} MB).")
