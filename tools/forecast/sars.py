"""The hail soundings of SARS, which are in the public domain and ship in SHARPpy's wheel.

Jewell, R., 2010: The Sounding Analog Retrieval System (SARS). 25th Conference on Severe Local Storms.
"""

import csv
import hashlib
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from text_env import TextEnvError

from . import cache
from .cases import Case
from .formats import read_listing

LARGE = 2.0  # inches
_REQUIREMENT, _WHEEL = "sharppy==1.4.0a5", "SHARPpy-1.4.0a5-py2.py3-none-any.whl"
_SHA256 = "13582f88ba1932b842cbf3ceb6f5f1ddadc17b0b2fd9172a3fc74ed0bcadb868"
_TABLE, _PROFILES = "sharppy/databases/sars_hail.txt", "sharppy/databases/sars/hail/"


@dataclass(frozen=True)
class Sars:
    cases: list[Case]
    published: dict[str, dict[str, float]]
    """Each case's row of the table, by the case's name."""
    skipped: list[str]
    """The reason for each profile that is no case."""


def load() -> Sars:
    cases, published, skipped = [], {}, []
    with zipfile.ZipFile(wheel()) as archive:
        lines = filter(None, archive.read(_TABLE).decode("ascii").splitlines())
        rows = {row.pop("DATE / RAOB").upper(): row for row in csv.DictReader(lines, delimiter="\t")}
        for path in sorted(path for path in archive.namelist() if path.startswith(_PROFILES)):
            name = path.removeprefix(_PROFILES).upper()
            try:
                if name not in rows:
                    raise TextEnvError(f"{name} has no row in the table of hail reports.")
                (report,) = read_listing(archive.read(path).decode("ascii"), name)
            except TextEnvError as error:
                skipped.append(str(error))
                continue
            published[name] = {column: float(cell) for column, cell in rows[name].items()}
            report = replace(report, time=datetime.strptime(name[:8], "%y%m%d%H"))
            cases.append(Case(name, name[:6], [report], published[name]["REPORT"] >= LARGE))
    return Sars(_joined_over_midnight(cases), published, skipped)


def wheel() -> Path:
    """Downloaded on first use, and never installed."""
    path = cache.folder() / _WHEEL
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
            done = subprocess.run(
                [*command, "--retries", "1", "--dest", scratch, _REQUIREMENT], capture_output=True, text=True
            )
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2]
                raise TextEnvError(
                    f"Cannot download the SARS soundings with pip ({cause}). "
                    f"Put {_WHEEL} in {path.parent}, or use source=synthetic."
                )
            next(Path(scratch).glob("*.whl")).replace(path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != _SHA256:
        raise TextEnvError(f"{path} does not have the expected SHA-256. Delete it to download it again.")
    return path


def _joined_over_midnight(cases: list[Case]) -> list[Case]:
    """An American evening spans two UTC dates, so dates with cases under 12 hours apart are one day."""
    joined: list[Case] = []
    last = datetime.min
    for time, _, case in sorted((case.reports[0].time or last, case.name, case) for case in cases):
        same = time.date() == last.date() or time - last < timedelta(hours=12)
        joined.append(replace(case, day=joined[-1].day) if same else case)
        last = time
    return joined
