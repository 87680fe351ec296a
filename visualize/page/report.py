"""Builds the HTML report, which embeds the runs' curves and as many episodes as fit in a size budget."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import chain
from typing import Any

from text_env import Entry, Run, printable
from text_env.formatting import counted

from .. import colours, verdict
from ..curves import MAX_POINTS, MetricLines, main_keys, mean_curve, metric_keys
from ..listing import Reader, format_score, gain, run_labels
from ..query import GRAMMAR
from ..ranking import ranking
from ..seeds import SeedGroup, comparisons, seed_groups
from .pictures import Pictures
from .selection import Selection, gaps

EPISODE_BYTES = 12_000_000
"""The size budget for the transcripts of all runs together. Curves add a few hundred kilobytes per run."""
_MAX_SKIPPED = 10  # After an episode that does not fit, a shorter one still may.
# These become one script, in this order.
_SCRIPTS = "elements", "state", "overview", "chart", "curves", "query", "list", "reader", "main"
_MAX_CURVES = 60


def report(runs: Sequence[Run], mode: str = "source", episode_bytes: int = EPISODE_BYTES) -> str:
    """Return the report's HTML. `mode` is the initial colour mode. The runs share `episode_bytes` equally."""
    metrics, groups = [run.metrics for run in runs], seed_groups(runs)
    data = {
        "mode": mode,
        "modes": {name: asdict(colour_mode) for name, colour_mode in colours.MODES.items()},
        "colours": {
            name: getattr(colours, name.upper()) for name in ("low", "zero", "high", "sources", "lines")
        },
        "grammar": GRAMMAR,
        "ranking": asdict(ranking(groups)) if len(runs) > 1 else None,
        "main": main_keys(metrics),
        "groups": [_group_data(group, runs, metrics) for group in groups],
        "comparisons": comparisons(groups),
        "runs": [
            _run_data(run, label, lines, episode_bytes // len(runs))
            for run, label, lines in zip(runs, run_labels(runs), metrics, strict=True)
        ],
    }
    page, style, *scripts = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", *(f"{script}.js" for script in _SCRIPTS))
    )
    script = "\n".join(['"use strict";', *scripts])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The data is inserted last, so that text in it is never mistaken for a placeholder.
    for name, part in {"style": style, "script": script, "digest": digest, "data": _json(data)}.items():
        page = page.replace(f"@{name}@", part)
    return page


def _group_data(group: SeedGroup, runs: Sequence[Run], metrics: Sequence[MetricLines]) -> dict[str, Any]:
    indices = [index for index, run in enumerate(runs) if any(run is member for member in group.runs)]
    lines = [metrics[index] for index in indices]
    keys = metric_keys(list(chain.from_iterable(lines)))[:_MAX_CURVES]
    curves = {key: mean_curve(lines, key) for key in keys}
    drawn = {key: _rounded(asdict(curve)) for key, curve in curves.items() if curve.points}
    return {"label": group.label, "runs": indices, "earlyEnds": group.early_ends, "curves": drawn}


def _run_data(run: Run, label: str, lines: MetricLines, budget: int) -> dict[str, Any]:
    """Return one run's data for the page's scripts, with as many episodes as fit in `budget` bytes."""
    findings, selection = run.findings(), Selection(run, lines)
    examples = [entry for finding in findings for entry in finding.examples]
    pictures = Pictures(run)
    kept, prompts = _fitting_episodes(Reader(run), chain(examples, selection.by_priority()), budget, pictures)
    for baseline, pairs in selection.pairs.items():
        for pair in pairs:
            if pair[1] in kept:
                kept[pair[1]].setdefault("gains", {})[baseline] = gain(pair)
    order = {name: index for index, name in enumerate(selection.names)}
    entries = sorted(kept, key=lambda entry: (order[entry.name], entry.number))
    coverage, extra_metrics = selection.coverage(entries), len(metric_keys(lines)) - _MAX_CURVES
    curve_notes = ["Each point is the mean of several steps."] * (len(lines) > MAX_POINTS)
    curve_notes += [f"The report has no room for {counted(extra_metrics, 'metric')}."] * (extra_metrics > 0)
    return {
        "label": label,
        "description": f"{verdict.description(run)} · {verdict.progress(run, len(lines))}",
        "isEvaluation": verdict.is_evaluation(run),
        "verdict": list(map(asdict, verdict.verdict(run))),
        "findings": [
            {
                "text": printable(finding.text),
                "baseline": finding.baseline,
                "examples": [entries.index(e) for e in finding.examples if e in kept],
            }
            for finding in findings
        ],
        "limitsOfFindings": verdict.limits_of_findings(run, len(findings)),
        "curveNotes": curve_notes,
        "files": list(map(asdict, coverage)),
        "gaps": gaps(coverage),
        "prompts": prompts,
        "pictures": pictures.kept,
        "episodes": [kept[entry] for entry in entries],
    }


def _fitting_episodes(
    reader: Reader, entries: Iterable[Entry], budget: int, pictures: Pictures
) -> tuple[dict[Entry, dict[str, Any]], list[str]]:
    """Return the data of the first entries that fit, and the shared prompt lines, which are stored once.

    A block is `[label, content, index of its shared lines]`. Its content is a string or a list of tokens.
    """
    kept: dict[Entry, dict[str, Any]] = {}
    prompts, skipped = {"": 0}, 0
    for entry in entries:
        if entry in kept:
            continue
        blocks = reader.blocks(entry)
        new_prompts = sorted({block.shared for block in blocks} - prompts.keys())
        prompt_ids = prompts | {text: len(prompts) + index for index, text in enumerate(new_prompts)}
        episode = {
            "step": printable(entry.label),
            "number": entry.number,
            "score": entry.score,
            "scoreText": format_score(entry),
            "end": printable(entry.end),
            "turns": entry.turns,
            "errors": entry.errors,
            "tools": sorted({name for (name, _), _ in entry.calls}),
            "blocks": [
                [b.label, [[t.text, *_numbers(t.numbers)] for t in b.tokens] or b.text, prompt_ids[b.shared]]
                for b in blocks
            ],
        }
        new_pictures = pictures.new_in(block.shared + block.text for block in blocks if not block.tokens)
        if (size := len(_json([episode, *new_prompts, new_pictures]))) <= budget:
            pictures.kept |= new_pictures
            kept[entry], prompts, budget = episode, prompt_ids, budget - size
        elif (skipped := skipped + 1) == _MAX_SKIPPED:
            break
    return kept, list(prompts)


def _numbers(numbers: dict[str, float]) -> list[float | None]:
    """Return a token's numbers in the order of `MODES`, without `source`. A missing number is None."""
    return [float(f"{numbers[name]:.3g}") if name in numbers else None for name in list(colours.MODES)[1:]]


def _rounded(value: Any) -> Any:
    """Round every float in a nested structure to seven significant digits, to make the report smaller."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _json(value: Any) -> str:
    """Serialise to JSON with `<` escaped, so that text from a run cannot close the `<script>` element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
