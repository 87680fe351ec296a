"""The terminal that commands write to. Output is live on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..formatting import printable

Item = TypeVar("Item")


class Display:
    """Prints text as it is: neither rich markup nor terminal escapes in it have any effect."""

    def __init__(self, stderr: bool = False, quiet: bool = False, home: Path | None = None) -> None:
        """`home` is the directory in which the command was started."""
        self.in_notebook, self._home = Console().is_jupyter, home or Path.cwd()
        # In a notebook, rich would make a separate block of HTML for every line.
        self.console = Console(
            stderr=stderr,
            quiet=quiet,
            markup=False,
            emoji=False,
            highlight=False,
            force_jupyter=False,
            force_interactive=False if self.in_notebook else None,
        )

    def path(self, path: Path) -> Path:
        """Return a path as the user would type it."""
        return path.relative_to(self._home) if path.is_relative_to(self._home) else path

    def say(self, text: str, style: str = "") -> None:
        # Soft wrapping keeps a command or a path in one piece, so that it can be copied.
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def fields(self, fields: Mapping[str, str]) -> None:
        """Print one line per field, with the names aligned."""
        width = max(map(len, fields))
        for name, text in fields.items():
            line = Text.assemble((printable(f"{name:>{width}}  "), "bold"), printable(text))
            self.console.print(line, soft_wrap=True)

    def labelled(self, label: str, text: str, style: str) -> None:
        """Print a text that wraps next to its label."""
        grid = Table.grid()
        grid.add_column(style=style, no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(Text(label), Text(printable(text)))
        self.console.print(grid)

    def track(self, items: Iterable[Item], total: int, title: str, unit: str) -> Iterator[Item]:
        """Yield the items while showing a progress bar."""
        with self.progress(total, title, unit) as advance:
            for item in items:
                yield item
                advance()

    @contextmanager
    def progress(self, total: int, title: str, unit: str) -> Iterator[Callable[[], None]]:
        """Show a progress bar, and yield a function that advances it by one."""
        if not self.console.is_interactive:
            if not self.in_notebook:
                self.say(f"{title}: {total} {unit} ...")
            yield lambda: None
            return
        with self.progress_bar() as progress:
            yield partial(progress.advance, progress.add_task(printable(title), total=total))

    def progress_bar(self, *extra: TextColumn) -> Progress:
        columns = (
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(30),
            MofNCompleteColumn(),
        )
        return Progress(
            *columns, TimeElapsedColumn(), *extra, console=self.console, transient=True, refresh_per_second=1
        )
