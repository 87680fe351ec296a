import pytest
from scipy.stats import ttest_rel

from tests import stored
from text_env.cli.main import main
from text_env.runs.entries import step_name
from text_env_visualize import verdict
from text_env_visualize.curves import curve
from text_env_visualize.ranking import ranking
from text_env_visualize.seeds import seed_groups


def trained(path, validation=None, test=None, finished=True, **config):
    run, summary, metrics = stored.empty(path, **config), {"steps": 1}, {}
    for name, scores in (step_name(1, "validation"), validation), ("after", test):
        if scores:
            stored.writer(run).add_episodes(name, [stored.episode(s, seed) for seed, s in enumerate(scores)])
    if validation:
        metrics = {
            "validation/mean": sum(validation) / len(validation),
            "validation/low": 0,
            "validation/high": 1,
        }
    stored.add_step(run, 1, **metrics)
    if finished:
        stored.writer(run).write_summary(
            summary | ({"after": {"mean": sum(test) / len(test)}} if test else {})
        )
    return run


def ranked(*runs):
    return ranking(seed_groups(runs))


def test_runs_are_ranked_by_validation_with_their_settings_and_paired_differences(tmp_path, capsys):
    low, near, high = [0.1, 0.3, 0.2, 0.4], [0.9, 0.5, 0.6, 0.7], [0.6, 0.7, 0.8, 0.8]
    runs = [
        trained(tmp_path / name, scores, test, learning_rate=rate)
        for name, scores, test, rate in [
            ("a", low, [1, 1], 1e-3),
            ("b", high, [0, 0], 1e-4),
            ("c", near, [0, 1], 1e-5),
        ]
    ]
    table, interval = ranked(*runs), ttest_rel(low, high).confidence_interval()
    assert [row[:2] for row in table.rows] == [
        [n, f"learning_rate={r}"] for n, r in zip("bca", (1e-4, 1e-5, 1e-3), strict=True)
    ]
    assert table.rows[0][3:] == ["0.725 (0.000 to 1.000)", "best"]
    assert table.rows[1][4].endswith("may be as good")
    assert table.rows[2][4] == f"-0.475 ({interval.low:+.3f} to {interval.high:+.3f})"
    assert main(["view", *(str(run.path) for run in runs)]) == 0
    assert "ranked by validation" in capsys.readouterr().out
    assert main(["view", *(str(run.path) for run in runs), "--step", "1"]) != 0


@pytest.mark.parametrize(
    ("first", "second", "order", "note"),
    [
        ({"test": [0, 0], "validation": [1, 1]}, {"test": [1, 1]}, "ba", "ranked by test scores"),
        ({"test": [0, 0], "eval_split": "validation"}, {"validation": [1, 1]}, "ba", "ranked by validation"),
        ({}, {"validation": [1, 1], "finished": False}, "ba", "b has not finished"),
        ({"test": [0, 0]}, {"test": [1, 1], "task": "other"}, "ab", "not ranked"),
        ({"test": [0, 0]}, {"test": [1, 1], "eval_characters": {"rival": "random"}}, "ab", "not ranked"),
        ({"test": [1, 1]}, {"validation": [0, 0]}, "ba", "a has only a test score"),
        ({}, {}, "ab", "No run has a held-out score"),
    ],
)
def test_the_table_says_what_its_order_rests_on(tmp_path, first, second, order, note):
    table = ranked(trained(tmp_path / "a", **first), trained(tmp_path / "b", **second))
    assert "".join(row[0] for row in table.rows) == order
    assert note in " ".join(table.notes)


def test_a_seed_that_stopped_early_is_named_and_does_not_lower_its_group(tmp_path):
    scores = [[0.8, 0.6], [0.6, 0.4], [0, 0]]
    table = ranked(*(trained(tmp_path / f"s{n}", s, finished=n < 2, seed=n) for n, s in enumerate(scores)))
    assert table.rows[0][3].startswith("0.600 (")
    assert "s2 has not finished, so its group's score omits it." in table.notes


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("/runs/a/final", "a/final"),
        ("C:\\a\\checkpoints\\step-000002", "a/checkpoints/step-000002"),
        ("org/m", "m"),
    ],
)
def test_a_run_that_began_from_another_names_it(tmp_path, model, shown):
    assert (
        verdict.description(stored.empty(tmp_path / "b", model_name_or_path=model)) == f"sums, {shown}, PPO"
    )


def test_counts_are_drawn_as_rates():
    lines = [{"step": n, "episodes": 8 * n, "tool/errors": 2 * n, "ends/done": 8 * n} for n in (1, 2)]
    assert curve(lines, "tool/errors").points == [(1, 0.25), (2, 0.25)]
    assert (curve(lines, "ends/done").title, curve(lines, "ends/done").latest) == ("ends/done per episode", 1)


def test_runs_with_different_numbers_of_problems_are_ranked_on_those_that_they_share(tmp_path):
    table = ranked(
        trained(tmp_path / "few", [0.7, 0.8], lam=1), trained(tmp_path / "many", [1, 1, 0, 0, 0, 0])
    )
    assert [(row[0], row[4][:6]) for row in table.rows] == [("many", "best"), ("few", "-0.250")]
    assert "the 2 that all share" in " ".join(table.notes)


def test_a_validation_from_before_the_last_step_is_marked(tmp_path):
    stored.add_step(run := trained(tmp_path / "a", [1, 1]), 2)
    assert "a was last validated at step 1, before its final model." in ranked(run).notes
