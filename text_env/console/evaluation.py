"""Showing the summary of an evaluation."""

from collections.abc import Collection, Mapping
from typing import Any

from ..formatting import counted, format_counts, format_estimate, format_tool_use
from .display import Display

Summary = Mapping[str, Any]
# The names of the lines that `eval` and `train` print beside a task's statistics.
_FIELD_NAMES = {
    *("task", "player", "score", "over", "components", "metrics", "levels", "unscored", "ends", "tools"),
    *("against", "difference", "before", "warm", "after", "gain", "by RL"),
}


def show_score(display: Display, label: str, summary: Summary) -> None:
    display.say(f"{label}: {format_estimate(summary)}")
    for name, text in task_scores(summary).items():
        display.say(f"  {name}: {text}")
    for name, statistic in summary["statistics"].items():
        if isinstance(statistic, Mapping):
            display.say(f"  {name}: {format_estimate(statistic)}")


def show_evaluation(display: Display, result: Summary) -> None:
    """Show the result of `text-env eval`."""
    fields = {"task": str(result["task"]), "player": result["player"], "score": format_estimate(result)}
    fields["over"] = f"{sample_size(result)} of the {result['split']} split"
    for key in ("components", "metrics", "levels"):
        if result[key].keys() - ({"reward"} if key == "components" else set()):
            fields[key] = ", ".join(f"{name} {value:z.3f}" for name, value in result[key].items())
    if result["unscored"]:
        fields["unscored"] = f"for example: {result['unscored_example']}"
    fields["ends"] = format_counts(result["ends"])
    fields["tools"] = format_tool_use(result["tool_calls"], result["tool_errors"], result["cut_results"])
    for name, rate in result.get("trials", {}).items():
        gap = result.get("difference", {}).get("trials", {}).get(name)
        fields[name] = format_estimate(rate) + (
            f", a difference of {format_estimate(gap, '+')}" if gap else ""
        )
    fields |= task_statistics(result)
    if "against" in result:
        fields["against"] = f"{format_estimate(result['against'])}: {result['against']['name']}"
        fields["difference"] = format_estimate(result["difference"], "+")
    display.fields(fields | task_scores(result, result.get("difference")))
    if "tasks" not in result and (notice := sum_notice(result["components"])):
        display.say(notice, "dim")


def task_scores(summary: Summary, difference: Summary | None = None) -> dict[str, str]:
    """Format the score of each task in a mix, and its paired difference if there is one."""
    differences = (difference or {}).get("tasks", {})
    return {
        f"task {name}": format_estimate(score)
        + (f", a difference of {format_estimate(differences[name], '+')}" if name in differences else "")
        for name, score in summary.get("tasks", {}).items()
    }


def sum_notice(components: Collection[str]) -> str | None:
    """Say that several rewards are added up. Other libraries train on one key of a dict and log the rest."""
    if len(components) < 2:
        return None
    return (
        f"The score is the sum of {len(components)} rewards: {' + '.join(components)}. "
        "To log a number without adding it, put it in episode.metrics."
    )


def sample_size(summary: Summary) -> str:
    unscored = f" ({summary['unscored']} unscored)" if summary["unscored"] else ""
    return f"{counted(summary['episodes'], 'episode')}{unscored} on {counted(summary['problems'], 'problem')}"


def task_statistics(summary: Summary) -> dict[str, str]:
    """Format what the task's `statistics` function returned, under names that hide no other line."""

    def text(value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else format_estimate(value)
            if isinstance(value, Mapping)
            else f"{value:z.3f}"
        )

    return {
        f"{name} (statistic)" if name in _FIELD_NAMES else name: text(value)
        for name, value in summary["statistics"].items()
    }
