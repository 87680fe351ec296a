"""Formatting numbers, counts and commands as text."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..records.plurals import counted

_BARS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 40


def format_estimate(summary: Mapping[str, Any], sign: str = "") -> str:
    """Format a `mean` with its `ci95`. A `sign` of "+" marks positive numbers too."""
    mean = f"{summary['mean']:{sign}z.3f}"
    if summary["ci95"] is None:
        return f"{mean} (one problem, so no interval)"
    low, high = summary["ci95"]
    return f"{mean} (95% interval {low:{sign}z.3f} to {high:{sign}z.3f})"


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


def format_tool_use(calls: float, errors: Mapping[str, float]) -> str:
    return f"{counted(round(calls), 'call')}, {counted(round(sum(errors.values())), 'error')}" + (
        f" ({format_counts(errors)})" if errors else ""
    )
