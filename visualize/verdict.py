"""The sentences with which every viewer opens: what a run is, and whether its training helped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from text_env import Run, printable
from text_env.formatting import counted, format_estimate

from .listing import EVALUATIONS

_STYLES = {"rise": "bold", "fall": "bold red", "unclear": "bold yellow"}


@dataclass(frozen=True)
class Statement:
    text: str
    outcome: str = ""
    """For a gain, this is `rise`, `fall` or `unclear`."""


def is_evaluation(run: Run) -> bool:
    """Return whether `text-env eval` wrote the run, which then has no training steps."""
    return run.file("eval").exists()


def description(run: Run) -> str:
    """Return the task, the model and the algorithm."""
    config = run.shareable_config
    options = "".join(f" {key}={value}" for key, value in (config.get("task_args") or {}).items())
    task, model = (
        re.split(r"[/\\]", str(config.get("task")))[-1],
        model_name(config.get("model_name_or_path")),
    )
    parts = [f"{task if config.get('task') else 'A task'}{options}", model]
    return printable(", ".join(parts + [str(config.get("algorithm")).upper()] * ("algorithm" in config)))


def model_name(model: Any) -> str:
    """Return a model's name without its folder or its owner. A run's model is named after that run."""
    parts = re.split(r"[/\\]+", str(model or "?").rstrip("/\\"))
    length = 3 if parts[-2:-1] == ["checkpoints"] else 2 if parts[-1] in ("final", "base", "start") else 1
    return "/".join(parts[-length:])


def progress(run: Run, steps: int) -> str:
    length = "an evaluation" if is_evaluation(run) else counted(steps, "step")
    return f"{length}, {'finished' if run.finished else 'not finished'}"


def verdict(run: Run) -> list[Statement]:
    """Return the held-out gains, and then the scores behind them."""
    if not run.finished:
        return [Statement("The run has not finished, so it has no held-out result yet.")]
    summary = run.summary
    if "eval" in summary:
        return _evaluation(summary["eval"])
    gains = [Statement(str(gain), gain.outcome) for gain in run.gains()]
    scores = [f"{summary[name]['mean']:z.3f} {when}" for name, when in EVALUATIONS.items() if name in summary]
    details = [f"The held-out score was {', '.join(scores)}."] * bool(scores)
    if "final_step" in summary:
        details.append(f"The final model is that of step {summary['final_step']}, where validation was best.")
    return (gains or [Statement(_why_no_gain(summary))]) + [Statement(" ".join(details))] * bool(details)


def _why_no_gain(summary: Mapping[str, Any]) -> str:
    if summary.get("steps") == 0 and "warm_start" not in summary:
        return "The run took no training step."
    differ = "before" in summary and "after" in summary
    reason = "evaluated on different problems" if differ else "not evaluated both"
    return (
        f"Whether training helped is unknown, because the model was {reason} before and after it. "
        "To find out, use text-env eval --run RUN --against start."
    )


def for_terminal(run: Run) -> Text:
    """Return the verdict with a line for each statement. The words carry the outcome, as does the colour."""
    return Text("\n").join(Text(line.text, _STYLES.get(line.outcome, "")) for line in verdict(run))


def limits_of_findings(run: Run, count: int) -> str:
    """Say that there are no findings, or which checks had too little data. `count` counts the findings."""
    if is_evaluation(run):
        return "The diagnostic checks apply only to training runs."
    return run.unchecked() or ("" if count else "No findings: the run passes every diagnostic check.")


def _evaluation(result: Mapping[str, Any]) -> list[Statement]:
    sample = f"{counted(result['problems'], 'problem')} of the {result['split']} split"
    score = Statement(printable(f"The score was {format_estimate(result)}, on {sample}."))
    if not (difference := result.get("difference")):
        return [score]
    low, high = difference["ci95"] or (0, 0)
    text = f"The difference from {result['against']['name']} was {format_estimate(difference, '+')}."
    text += " The interval includes 0." * bool(difference["ci95"] and low <= 0 <= high)
    return [score, Statement(printable(text), "rise" if low > 0 else "fall" if high < 0 else "unclear")]
