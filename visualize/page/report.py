"""The data of a page: every curve, and as many episodes as fit its size."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import chain
from typing import Any

from text_env import Entry, Run, printable

from .. import colours
from ..curves import MOST_POINTS, curve, keys_of, main_keys
from ..listing import ORDERS, Reader, headline, labels, training

EPISODE_BYTES = 12_000_000
"""For the transcripts of all the runs. Curves add a few hundred kilobytes a run."""
_SPREAD = 100  # steps that give their best, middle and worst episodes before any gives more
_PAIRS = 20
_CURVES = 60


def report(runs: Sequence[Run], mode: str = "source", episode_bytes: int = EPISODE_BYTES) -> str:
    metrics = [run.metrics for run in runs]
    data = {
        "mode": mode,
        "modes": {name: asdict(own) for name, own in colours.MODES.items()},
        "colours": {
            name: getattr(colours, name.upper()) for name in ("low", "zero", "high", "sources", "lines")
        },
        "main": main_keys(metrics),
        "runs": [
            _run(run, label, lines, episode_bytes // len(runs))
            for run, label, lines in zip(runs, labels(runs), metrics, strict=True)
        ],
    }
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The data goes in last, so that nothing in it can pass for a placeholder.
    for name, part in {"style": style, "script": script, "digest": digest, "data": _json(data)}.items():
        page = page.replace(f"@{name}@", part)
    return page


def _run(run: Run, label: str, lines: list[dict[str, Any]], budget: int) -> dict[str, Any]:
    reader, findings = Reader(run), run.findings()
    prompts: dict[str, int] = {"": 0}
    kept: dict[Entry, dict[str, Any]] = {}
    whole, misses = True, 0
    for entry in chain((entry for finding in findings for entry in finding.examples), _by_interest(run)):
        if entry in kept:
            continue
        blocks = reader.blocks(entry)
        new = {block.shared for block in blocks} - prompts.keys()
        places = prompts | {text: len(prompts) + index for index, text in enumerate(new)} if new else prompts
        episode = {
            "step": printable(entry.label),
            "number": entry.number,
            "problem": printable(str(entry.problem)),
            "score": entry.score,
            "end": printable(entry.end),
            "turns": entry.turns,
            "errors": entry.errors.total(),
            "blocks": [
                [b.label, [[t.text, *_numbers(t.numbers)] for t in b.tokens] or b.text, places[b.shared]]
                for b in blocks
            ],
        }
        if (size := len(_json([episode, *new]))) <= budget:
            kept[entry], prompts, budget = episode, places, budget - size
        else:  # one that is very long need not keep the next ones out
            whole, misses = False, misses + 1
            if misses == 10:
                break
    order = {name: place for place, name in enumerate(run.names)}
    entries = sorted(kept, key=lambda entry: (order[entry.name], entry.number))
    trained = len(training([entry.name for entry in entries]))
    total = int(sum(line.get("episodes") or 0 for line in lines))
    left_out = (
        f"To stay small, this page holds {trained:,} of the {total:,} training episodes and "
        f"{len(entries) - trained:,} held-out ones: first the findings' examples, "
        f"{_PAIRS} held-out problems, and the best, middle and worst episodes of up to {_SPREAD} steps. "
        "text-env view shows the rest."
    )
    keys = keys_of(lines)
    notes = [f"This page holds all {len(entries):,} episodes." if whole else left_out]
    notes += ["A point of a curve is the mean of several steps."] * (len(lines) > MOST_POINTS)
    notes += [f"{len(keys) - _CURVES} further metrics are left out."] * (len(keys) > _CURVES)
    return {
        "label": label,
        "headline": headline(run) + ["not finished"] * (not run.finished),
        "curves": {key: _rounded(asdict(curve(lines, key))) for key in keys[:_CURVES]},
        "findings": [
            {"text": printable(own.text), "examples": [entries.index(e) for e in own.examples if e in kept]}
            for own in findings
        ],
        "steps": len(lines),
        "leftOut": " ".join(notes),
        "prompts": list(prompts),
        "episodes": [kept[entry] for entry in entries],
    }


def _by_interest(run: Run) -> Iterator[Entry]:
    """Lazily, so that the files of a long run are mostly never opened."""
    names = run.names
    held_out = [run.entries(name)[:_PAIRS] for name in ("before", "warm", "after") if name in names]
    steps = training(names)
    # Bit-reversed, so that wherever the room runs out, the steps so far are spread evenly.
    spread = sorted(range(len(steps)), key=lambda index: f"{index:032b}"[::-1])
    for place, index in enumerate([-1, *spread[:_SPREAD]] if steps else []):
        ranked = sorted(run.entries(steps[index]), key=ORDERS["best first"])
        yield from ranked[:1] + ranked[len(ranked) // 2 :][:1] + ranked[-1:]
        yield from (entry for entries in held_out for entry in entries[place : place + 1])
    yield from chain.from_iterable(held_out)
    for name in [*(steps[index] for index in spread), *sorted(set(names) - set(steps))]:
        yield from run.entries(name)


def _numbers(numbers: dict[str, float]) -> list[float | None]:
    """In the order of the modes, after `source`."""
    return [round(numbers[name], 3) if name in numbers else None for name in list(colours.MODES)[1:]]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _json(value: Any) -> str:
    """With no `<`, so that no text can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
