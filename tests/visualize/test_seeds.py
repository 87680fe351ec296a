import random
from dataclasses import replace

import pytest
from matplotlib.figure import Figure
from scipy.stats import ttest_ind

from tests import stored
from text_env.cli.main import main
from text_env.records.episode import Problem
from text_env_visualize.curves import mean_curve
from text_env_visualize.plot import plot
from text_env_visualize.seeds import comparisons, difference, seed_groups


def test_runs_are_grouped_if_they_differ_only_in_their_seed(tmp_path):
    settings = [{"seed": 0}, {"seed": 0, "lam": 0.9}, {"seed": 1, "output_dir": "b"}, {"seed": 1}]
    runs = [stored.empty(tmp_path / name, **config) for name, config in zip("abcd", settings, strict=True)]
    assert [group.label for group in seed_groups(runs)] == ["a, c (2 seeds)", "b", "d"]


def test_the_mean_and_its_band_go_on_after_a_seed_has_stopped():
    def lines(*rewards):
        return [
            {"step": step, "reward/mean": r, "validation/mean": 2 * r} for step, r in enumerate(rewards, 1)
        ]

    curve = mean_curve([lines(0, 4, 9), lines(2, 2), []], "reward/mean")
    assert (curve.points, curve.band) == ([(1, 1), (2, 3), (3, 9)], [(1, 0, 2), (2, 2, 4), (3, 9, 9)])
    assert curve.validation == [(1, 2, 0, 4), (2, 6, 4, 8), (3, 18, 18, 18)]


def test_the_interval_is_welchs_if_the_problems_agree():
    first, second = [0.1, 0.4, 0.2], [0.5, 0.9, 0.6, 0.8]
    mean, half = difference([[score] * 5 for score in first], [[score] * 5 for score in second])
    expected = ttest_ind(second, first, equal_var=False).confidence_interval()
    assert (mean - half, mean + half) == pytest.approx(tuple(expected))


def test_the_interval_covers_the_truth_when_seeds_and_problems_both_vary():
    rng, covered = random.Random(0), 0
    for _ in range(300):
        gains = [rng.gauss(0.3, 1) for _ in range(20)]
        first = [[luck] * 20 for luck in (rng.gauss(0, 0.2) for _ in range(3))]
        second = [[luck + gain for gain in gains] for luck in (rng.gauss(0, 0.2) for _ in range(3))]
        mean, half = difference(first, second)
        covered += abs(mean - 0.3) < half
    assert 0.92 < covered / 300 < 0.99


def test_an_interval_has_a_width_even_if_every_score_agrees():
    assert difference([[0] * 10] * 2, [[1] * 10] * 2) == (1, pytest.approx(0.308, abs=1e-3))


def test_view_prints_the_comparison(tmp_path, capsys):
    runs = stored.seeds(tmp_path, "ppo", 0.2, 0.3) + stored.seeds(tmp_path, "grpo", 0.3, 0.4)
    assert main(["view", *(str(run.path) for run in runs), "--plot", str(tmp_path / "plot.svg")]) == 0
    shown = capsys.readouterr().out
    assert "grpo-0, grpo-1 (2 seeds) minus ppo-0, ppo-1 (2 seeds): +0.100" in shown
    assert "(95% interval -0.204 to +0.404)" in shown
    assert "includes 0" in shown


def test_a_mixs_tasks_get_equal_shares_and_copies_of_a_problem_count_once(tmp_path):
    problems = [Problem("test", seed, task="large") for seed in range(8)]
    problems += [Problem("test", seed, task="small", identity=str(seed % 2)) for seed in range(8)]
    runs = stored.seeds(tmp_path, "ppo", 0, 0) + stored.seeds(tmp_path, "grpo", 0, 0)
    for run in runs:
        solved = "small" if run.config["algorithm"] == "grpo" else None
        run.file("after").unlink()
        episodes = [replace(stored.episode(float(p.task == solved)), problem=p) for p in problems]
        stored.writer(run).add_episodes("after", episodes)
    (text,) = comparisons(seed_groups(runs))
    assert "+0.500 in held-out score" in text
    assert "and 10 problems" in text


def test_groups_of_different_tasks_are_not_compared(tmp_path):
    runs = stored.seeds(tmp_path, "ppo", 0.2, 0.3) + stored.seeds(tmp_path, "grpo", 0.3, 0.4, task="other")
    assert "cannot be compared" in comparisons(seed_groups(runs))[0]


def test_the_legend_covers_no_curve(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    plot([run for name in "abcdefgh" for run in stored.seeds(tmp_path, name, 0.2, 0.3)], ".png")
    (legend,) = figures[0].legends
    assert len(legend.texts) == 8
    assert not any(legend.get_window_extent().overlaps(axes.get_tightbbox()) for axes in figures[0].axes)
