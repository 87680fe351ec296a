"""Numbers, counts, commands and other people's text, as the commands and the viewers show them."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

_BARS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 40
# Control characters other than tab and newline, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def format_estimate(summary: Mapping[str, Any], sign: str = "") -> str:
    """Format a `mean` with its `ci95`. A `sign` of "+" marks positive numbers too."""
    numbers = summary["mean"], *(summary["ci95"] or ())
    # Small rewards get more digits, or they would all be shown as 0.000.
    digits = next((digits for digits in range(3, 10) if round(max(map(abs, numbers)), digits - 1)), 3)
    mean, *bounds = (f"{number:{sign}z.{digits}f}" for number in numbers)
    return (
        f"{mean} (95% interval {' to '.join(bounds)})" if bounds else f"{mean} (one problem, so no interval)"
    )


def format_number(number: float) -> str:
    """Write four significant digits, and all of a whole part. `formatNumber` in the report does the same."""
    if 1000 <= abs(number) < 1e9:
        return f"{number:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number:z.4g}")


def format_trend(rewards: Sequence[float]) -> str:
    """Draw a whole run as a sparkline, in which each bar is the mean of an equal span of steps."""
    count = min(len(rewards), _TREND_WIDTH)
    means = [
        fmean(rewards[i * len(rewards) // count : (i + 1) * len(rewards) // count]) for i in range(count)
    ]
    low, high = min(means), max(means)
    bars = "".join(_BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means)
    return f"{bars}  ({low:.3g} to {high:.3g})"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h {minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m {seconds:02d}s"


def format_command(*arguments: str) -> str:
    """Format a `text-env` command, quoted for this platform's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["text-env", *arguments])


def format_counts(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def format_tool_use(calls: float, errors: Mapping[str, float], cut: float = 0) -> str:
    text = f"{counted(round(calls), 'call')}, {counted(round(sum(errors.values())), 'error')}"
    text += f" ({format_counts(errors)})" if errors else ""
    return text + (f", {counted(round(cut), 'result')} cut by max_tool_response" if cut else "")


def printable(text: str) -> str:
    """Replace each character that a terminal would act on with its Python escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 step` and `1,200 steps`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_ranges(numbers: Iterable[int]) -> str:
    """Write numbers as in `1 to 3, 5`."""
    groups = groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
