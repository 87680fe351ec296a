"""`text-env view`. Each kind of view is imported only when it is asked for, to start quickly."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from text_env import TextEnvError, printable

from .colours import MODES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TextEnvError(f"{message[0].upper()}{message[1:]}. See text-env view --help.")


def view(arguments: Sequence[str]) -> None:
    """Browse a run, print its episodes, or write a report of it."""
    flags = _parser().parse_args(arguments)
    from text_env import Run

    runs = [Run.open(path) for path in flags.runs]
    choice = flags.step, flags.episode, flags.best, flags.worst, flags.filter, flags.compare
    printing = any(flag is not None for flag in choice)
    if flags.html or flags.plot:
        if printing:
            raise TextEnvError("--html and --plot show whole runs, so they take no choice of episodes.")
        if flags.unfold or (flags.color_by and not flags.html):
            raise TextEnvError("--unfold is for printed episodes, and --color_by for those and --html.")
        if flags.plot:
            from .plot import plot

            _write(flags.plot, lambda: plot(runs, flags.plot.suffix))
        if flags.html:
            from .page.report import report

            _write(flags.html, lambda: report(runs, flags.color_by or "source").encode())
    elif len(runs) > 1:
        raise TextEnvError("Several runs can be overlaid with --html or --plot; other views take one.")
    elif printing or not (sys.stdin.isatty() and sys.stdout.isatty()):
        from .printing import show

        show(runs[0], flags)
    else:
        from .browser.app import Browser

        Browser(runs[0], flags.color_by or "source").run()


def _parser() -> _Parser:
    about = "Browse a run. In a pipe, or with a choice of episodes, print instead."
    parser = _Parser("text-env view", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="A run folder; several for --html or --plot.")
    add("--step", metavar="N", help="A step's episodes; also last, before, warm, after or validation-N.")
    add("--filter", metavar="WORDS", help="Such as 'reward<0.5 end:max_turns error:any some text'.")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--episode", type=_count, metavar="N", help="One episode of the step, counted from 1.")
    one(
        "--best",
        type=_count,
        nargs="?",
        const=1,
        metavar="N",
        help="The N best, of the step or all training.",
    )
    one("--worst", type=_count, nargs="?", const=1, metavar="N", help="The N worst.")
    one(
        "--compare",
        type=_count,
        nargs="?",
        const=0,
        metavar="N",
        help="Held-out problem N, before and after.",
    )
    add("--color_by", "--color-by", choices=list(MODES), help="What colours the tokens. [source]")
    add("--unfold", action="store_true", help="Print the lines of a prompt that episodes share.")
    add("--html", type=Path, metavar="FILE", help="Write a page that works offline.")
    add("--plot", type=Path, metavar="FILE", help="Write the curves, as .png or .svg.")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1")
    return int(text)


def _write(path: Path, make: Callable[[], bytes]) -> None:
    content = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise TextEnvError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {printable(str(path))} ({len(content) / 1e6:.2f} MB).")
