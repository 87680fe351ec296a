"""Our indices against the SARS table, and `expert` cross-validated by day: python -m benchmarks.forecast"""

import random

import numpy as np

from text_env_tools.forecast import sars
from text_env_tools.forecast.archive import Archive, indices_of
from text_env_tools.forecast.cases import split_by_day
from text_env_tools.forecast.scoring import brier, skill
from text_env_tools.forecast.texts import indices_in, of_indices

FOLDS = 10


def main() -> None:
    loaded = sars.load()
    cases = loaded.cases
    print(f"{len(cases)} cases, {sum(case.outcome for case in cases)} of large hail")
    print({name: len(places) for name, places in split_by_day(cases).items()}, *loaded.skipped, sep="\n")
    for key, column in ("shear_6", "0-6SH"), ("cape", "MUCAPE"), ("lapse_rate", "7-5 LR"), ("ship", "SHIP"):
        ours, theirs = np.array([(indices_of(c)[key], loaded.published[c.name][column]) for c in cases]).T
        share = (ours - theirs)[theirs > 0] / theirs[theirs > 0]
        print(
            f"{column}: median error {np.nanmedian(abs(ours - theirs)):.2f} "
            f"or {np.nanmedian(abs(share)):.1%}, bias {np.nanmedian(share):+.1%}, "
            f"{np.isnan(ours).sum()} missing"
        )

    days = sorted({case.day for case in cases})
    fold_of = {day: at % FOLDS for at, day in enumerate(random.Random(0).sample(days, len(days)))}
    rows = []
    for fold in range(FOLDS):
        archive = Archive([case for case in cases if fold_of[case.day] != fold])
        for case in (case for case in cases if fold_of[case.day] == fold):
            stated = round(archive.probability(indices_in(of_indices(indices_of(case)))), 2)
            rows.append((case.day, brier(stated, case.outcome), brier(archive.base_rate, case.outcome)))
    print("expert's Brier skill over {} days: {:.3f} ({:.3f} to {:.3f})".format(len(days), *skill(rows)))


if __name__ == "__main__":
    main()
