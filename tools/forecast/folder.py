"""A user's own cases, from a folder of soundings, discussions, text products and outcomes."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from text_env import TextEnvError, read_table

from .cases import Case
from .formats import Report, read_json_lines, read_listing
from .sars import LARGE

_MODEL_RUN = re.compile(r"[^_]+_(.+)_(\d{10})Z.*\.jsonl", re.IGNORECASE)
_TEXTS = re.compile(r"(afd|radar|satellite)([_\W].*)?\.txt", re.IGNORECASE)
# A SARS file's suffix is its station's name, so soundings cannot be chosen by theirs.
_OTHER_FILES = re.compile(
    r"(readme|licen[cs]e|outcomes|thumbs|desktop)(\..*)?|.*\.(md|py|ya?ml|json|png|gif|jpe?g|pdf|zip|xlsx?)",
    re.IGNORECASE,
)
_OUTCOMES = re.compile(r"outcomes\.(csv|tsv|jsonl?|parquet)", re.IGNORECASE)
_CLOCK = re.compile(r"_([01]\d|2[0-3])([0-5]\d)Z?\.txt$", re.IGNORECASE)
_UNKNOWN = "", "na", "nan", "n/a", "none", "null"
_YES_OR_NO = {"1": True, "yes": True, "true": True, "0": False, "no": False, "false": False}


@dataclass(frozen=True)
class Folder:
    root: Path
    model: str | None
    hours: Sequence[int]
    offset: int
    discussions: int

    def cases(self, outcomes: Path | None) -> list[Case]:
        folders = defaultdict(list)
        found = (Path(top, name) for top, _, names in os.walk(self.root, followlinks=True) for name in names)
        for path in sorted(found, key=_naturally):
            hidden = any(part.startswith((".", "__")) for part in path.relative_to(self.root).parts)
            other = _OTHER_FILES.fullmatch(path.name) or (outcomes and outcomes.resolve() == path.resolve())
            if path.is_file() and not (hidden or other):
                folders[path.parent].append(path)
        cases = [case for paths in folders.values() for case in self._of_one_folder(paths)]
        if not cases:
            raise TextEnvError(f"{self.root} holds no soundings{f' of {self.model}' * bool(self.model)}.")
        if undated := [case.name for case in cases if case.day == case.name]:
            logging.getLogger(__name__).warning(
                "%d soundings, such as %r, have no date, so one day's may fall in two splits.",
                len(undated),
                undated[0],
            )
        tables = [outcomes] if outcomes else [p for p in self.root.iterdir() if _OUTCOMES.fullmatch(p.name)]
        if len(tables) > 1:
            raise TextEnvError(f"{self.root} holds several tables of outcomes. Choose one with outcomes=.")
        others = {f"{folder.absolute().parent.name}/{folder.name}".casefold() for folder in folders}
        return _with_outcomes(cases, tables[0], others if self.model else set()) if tables else cases

    def _of_one_folder(self, paths: list[Path]) -> list[Case]:
        texts, runs, cases = defaultdict[str, list[Path]](list), [], list[Case]()
        for path in paths:
            if kind := _TEXTS.fullmatch(path.name):
                texts[kind[1].lower()].append(path)
            elif path.suffix.lower() == ".jsonl":
                runs.append(path)
            else:
                cases += self._listed(path)
        cases += self._modelled(runs)
        if texts and not cases and not runs:
            raise TextEnvError(f"{paths[0]} has no sounding beside it. Put it in the folder of its case.")
        if texts and len({case.day for case in cases}) > 1:
            raise TextEnvError(
                f"{paths[0].parent} holds discussions or products beside soundings of several days, so it is "
                "unclear whose they are. Give each day a folder."
            )
        discussions = [_read(path).strip() for path in texts.pop("afd", [])[::-1][: self.discussions][::-1]]
        return [replace(case, discussions=discussions, products=_products(texts, case)) for case in cases]

    def _listed(self, path: Path) -> Iterator[Case]:
        if not (reports := read_listing(_read(path), str(path))):
            raise TextEnvError(f"{path} holds no sounding: it has no line of %RAW%, and none of PRES HGHT.")
        name = path.relative_to(self.root).as_posix()
        for number, report in enumerate(reports, 1):
            own = name + f"#{number}" * (len(reports) > 1)
            dated = next((part for part in name.split("/")[:-1] if re.fullmatch(r"\d{8}", part)), own)
            yield Case(own, f"{report.time:%Y%m%d}" if report.time else dated, [report])

    def _modelled(self, paths: list[Path]) -> Iterator[Case]:
        """The one case of a `<YYYYMMDD>/<station>` folder. Where runs overlap, the later one counts."""
        runs = defaultdict(list)
        for path in paths:
            if not (named := _MODEL_RUN.fullmatch(path.name)):
                raise TextEnvError(f"{path} must be named <station>_<MODEL>_<YYYYMMDDHH>Z.jsonl.")
            if named[1].upper() == (self.model or named[1]).upper():
                runs[named[1].upper()].append(path)
        if not runs:
            return
        folder = paths[0].parent
        if len(runs) > 1:
            raise TextEnvError(f"{folder} holds several models. Choose one with model={'|'.join(runs)}.")
        if len({path.name.partition("_")[0].upper() for path in paths}) > 1:
            raise TextEnvError(f"{folder} holds several stations' soundings. Give each station a folder.")
        try:
            midnight = datetime.strptime(day := folder.absolute().parent.name, "%Y%m%d")
        except ValueError:
            raise TextEnvError(f"{paths[0]} must lie in folders named <YYYYMMDD>/<station>.") from None
        (files,) = runs.values()
        by_time: dict[datetime | None, Report] = {
            report.time: report for path in files for report in read_json_lines(_read(path), str(path))
        }
        times = [midnight + timedelta(hours=hour) for hour in sorted(set(self.hours))]
        if times[-1] not in by_time:
            raise TextEnvError(
                f"{folder} has no sounding for {times[-1]:%y%m%d/%H%M}, the last of the hours to show. "
                "Choose others with hours=."
            )
        target = times[-1] + timedelta(hours=self.offset)
        shown = [by_time[time] for time in times if time in by_time]
        yield Case(f"{day}/{folder.name}", day, shown, target=target, verification=by_time.get(target))


def _products(files: dict[str, list[Path]], case: Case) -> dict[str, str]:
    """One whose name ends in a time after the last sounding would show the future."""
    last = case.reports[-1].time

    def is_known(path: Path) -> bool:
        clock = _CLOCK.search(path.name)
        return not (clock and last and case.target) or (int(clock[1]), int(clock[2])) <= (
            last.hour,
            last.minute,
        )

    texts = {
        kind: "\n\n".join(_read(p).strip() for p in paths if is_known(p)) for kind, paths in files.items()
    }
    return {kind: text for kind, text in texts.items() if text.strip()}


def _naturally(path: Path) -> list[str]:
    """AFD_9 comes before AFD_10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _with_outcomes(cases: list[Case], path: Path, of_other_models: set[str]) -> list[Case]:
    """A row names its case as messages do. A file's suffix may be left out, where that names only one."""
    places = defaultdict(set)
    for at, case in enumerate(cases):
        for name in case.name, re.sub(r"\.\w+(#\d+)?$", r"\1", case.name):
            places[name.casefold()].add(at)
    outcomes: dict[int, bool] = {}
    for row in read_table(path, ["case", "outcome", "hail_inches"]):
        name = str(row.get("case")).replace("\\", "/").casefold()
        if not (found := places.get(name, ())) and name in of_other_models:
            continue
        if len(found) != 1:
            raise TextEnvError(
                f"{row.place} must name one case, such as {cases[0].name}, but has {row.get('case')!r:.80}."
            )
        if not (columns := [column for column in ("outcome", "hail_inches") if column in row]):
            raise TextEnvError(f"{row.place} has no column named outcome or hail_inches.")
        for column in [own for own in columns if str(row[own]).lower() not in _UNKNOWN][:1]:
            outcome = _outcome(column, str(row[column]).lower(), row.place)
            if outcomes.setdefault(min(found), outcome) != outcome:
                raise TextEnvError(f"{row.place} contradicts an earlier row for {row['case']}.")
    return [replace(case, outcome=outcomes.get(at)) for at, case in enumerate(cases)]


def _outcome(column: str, cell: str, place: str) -> bool:
    if column == "outcome" and (word := re.sub(r"[.,]0+$", "", cell)) in _YES_OR_NO:
        return _YES_OR_NO[word]
    if column == "hail_inches" and re.fullmatch(r"\d?([.,]\d+)?", cell):
        return float(cell.replace(",", ".")) >= LARGE
    form = "1 or 0, yes or no" if column == "outcome" else "a number from 0 to 9.9"
    raise TextEnvError(f"{place}: {column} must be {form}, or empty if unknown, but is {cell!r:.40}.")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextEnvError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TextEnvError(f"{path} is not UTF-8 text. Save it as UTF-8, or move it elsewhere.") from None
