import re
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests import stored
from text_env.cli.main import main
from text_env_visualize import colours
from text_env_visualize.browser.app import Browser
from text_env_visualize.listing import Reader


@pytest.fixture
def view(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def show(*arguments, status=0):
        assert main(["view", *map(str, arguments)]) == status
        shown = capsys.readouterr()
        return shown.err if status else shown.out

    return show


def test_piped_output_has_the_headline_the_reward_curve_and_the_findings(run, view):
    shown = view(run.path)
    for text in ("3 steps, finished", "0.500 before training", "validation 0.5", "●", "too little data"):
        assert text in shown
    assert shown.splitlines()[2] == (
        "Training made no measurable gain: +0.500 (95% interval -5.853 to +6.853), on 2 held-out problems. "
        "The interval includes 0."
    )


def test_only_a_run_with_enough_data_is_said_to_pass_every_check(view, tmp_path):
    scores = {"before": [0] * 9, "after": [1] * 9}
    assert "No findings" in view(stored.evaluated(tmp_path / "long", **scores).path)
    short = view(stored.evaluated(tmp_path / "short", steps=1, **scores).path)
    assert ("No findings" in short, "1 step, finished" in short) == (False, True)


def test_an_evaluation_opens_with_its_score_and_lists_its_episodes(view, tmp_path):
    flags = "--task hospital --task_args size=small --policy expert --against naive --episodes 4"
    assert main(["eval", *flags.split(), "--output_dir", str(tmp_path / "eval")]) == 0
    shown = view(tmp_path / "eval").rpartition("an evaluation, finished")[2]
    assert ("on 4 problems of the test split" in shown, "difference from naive was +0." in shown) == (
        True,
        True,
    )
    assert (shown.count("    eval "), "training step" in shown) == (4, False)


def test_a_search_skips_folded_lines_and_says_where_it_looked(run, view, capsys):
    shown = view(run.path, "--step", 2, "--filter", "rule two")
    assert "No episode matches in step 2. The filter's terms are: “rule”, “two”. The folded lines" in shown
    assert "Rule two." in view(run.path, "--worst", "--filter", "rule two", "--unfold")
    assert len(view(run.path, "--step", 2, "--filter", "question").splitlines()) == 4
    main(["view", str(run.path), "--filter", "reward<0"])
    assert (
        capsys.readouterr().err
        == "The filter matches 1 episode in all 3 training steps. Its terms are: reward<0.\n"
    )


def test_a_step_that_is_stored_in_part_says_so(run, capsys):
    stored.writer(run).add_metrics({"step": 3, "episodes": 32, "episodes/stored": 4})
    main(["view", str(run.path), "--step", "3"])
    assert capsys.readouterr().err == "The run did not store 28 other episodes.\n"


def test_a_run_without_its_episodes_still_has_its_gain(run, view):
    shutil.rmtree(run.path / "episodes")
    assert "on 2 held-out problems" in view(run.path)


def test_the_verdict_names_the_final_step_and_why_there_is_no_gain(run, view):
    summary = {key: value for key, value in run.summary.items() if key != "difference"}
    stored.writer(run).write_summary(summary | {"final_step": 2})
    shown = view(run.path)
    assert ("evaluated on different problems" in shown, "that of step 2" in shown) == (True, True)


def test_a_tiny_fall_does_not_look_like_zero(view, tmp_path):
    run = stored.evaluated(tmp_path / "run", before=[0] * 20, after=[-1e-4, -2e-4] * 10)
    assert "(95% interval -0.0002 to -0.0001)" in view(run.path)


def test_a_search_is_highlighted(run, view, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    assert re.search(r"\x1b\[1;(2;)?7mQuestion 21", view(run.path, "--best", "--filter", '"QUESTION 21"'))


def test_compared_episodes_share_a_colour_scale(view, tmp_path):
    shown = view(stored.with_wider_logprobs(tmp_path / "run").path, "--compare", "--color_by", "logprob")
    assert re.findall(r"unlikely +(\S+)", shown) == ["-8", "-8"]


def test_the_worst_regression_is_found_and_no_zero_is_negative(view, tmp_path):
    run = stored.evaluated(tmp_path / "run", before=[0, 1, 0], after=[1, 0, -1e-9])
    assert "--step after --episode 2" in view(run.path, "--compare", "worst")
    assert "-0.000" not in view(run.path) + view(run.path, "--step", "after")


@pytest.mark.parametrize(
    ("flags", "titles"),
    [
        ("--best", ["--step 2 --episode 3"]),
        ("--worst 2", ["--step 2 --episode 2", "--step 1 --episode 1"]),
        ("--step 3 --best", ["--step 3 --episode 2"]),
        ("--episode 4", ["--step 3 --episode 4"]),
        ("--step val-3 --episode 1", ["--step val-3 --episode 1"]),
        ("--best --filter reward<1", ["--step 2 --episode 1"]),
    ],
)
def test_flags_select_episodes(run, view, flags, titles):
    assert [line for line in view(run.path, *flags.split()).splitlines() if line.startswith("--")] == titles


@pytest.mark.parametrize(
    "query", ["reward<0", "end:max", "error:any", "error:exception tool:add", "שלום", "[/BOLD]"]
)
def test_a_filter_searches_every_step(run, view, query):
    _, row = view(run.path, "--filter", query).splitlines()
    assert row.split() == ["2", "2", "-1.000", "max_turns", "2", "1", "exception"]


def test_a_transcript_has_its_calls_rewards_and_notes_and_folds_shared_prompt_lines(run, view):
    shown = view(run.path, "--worst")
    for text in (
        "add (exception)",
        "-1 (style 0, right -1); ended: max_turns",
        "judge: Because",
        "3 shared lines",
    ):
        assert text in shown
    assert ("Rule two." in shown, "Rule two." in view(run.path, "--worst", "--unfold")) == (False, True)


def test_markup_and_escape_codes_are_shown_as_plain_text(run, view, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    shown = view(run.path, "--worst")
    assert "[/bold] [link=x]y \\x1b[2J\\x1b]0;t\\x07 </script>" in shown
    assert all(text not in shown for text in ("\x1b[2J", "\x07", "\u202e"))
    assert all(text in shown for text in ("🦜", "שלום"))


def test_numbers_colour_the_tokens_and_the_extremes_are_listed_as_text(run, view, monkeypatch):
    assert 'lowest: " add" -2.00, "🦜" -1.50' in view(run.path, "--color_by", "logprob")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLORTERM", "truecolor")
    monkeypatch.setenv("TERM", "xterm-256color")
    assert "48;2;{};{};{}mCall".format(*colours.HIGH) in view(run.path, "--color_by", "advantage")


def test_a_held_out_problem_is_shown_side_by_side(run, view):
    assert any("Lost." in line and "Found." in line for line in view(run.path, "--compare").splitlines())
    assert "Lost." not in view(run.path, "--compare", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 9", "It has: steps 1 to 3, before, val-3, after"),
        ("--step 1 --episode 9", "Choose one from 1 to 4"),
        ("--step 2 --episode 1 --filter reward<0", "No episode matches"),
        ("--episode 0", "expected a whole number of at least 1"),
        ("--filter reward<x", "followed by a number"),
        ("--best --filter absent", "No episode matches"),
        ("--compare --step warm", "no held-out episodes"),
        ("--plot a.gif", "ends in .png or .svg"),
        ("--unfold", "only affects transcripts"),
        ("--step 2 --unfold", "only affects transcripts"),
        ("--filter reward<0 --unfold", "only affects transcripts"),
        ("--filter reward<0 --filter end:max", "more than once"),
        ("--step=", "--step is empty"),
        ("--html a.svg --plot ./a.svg", "the same file"),
        ("--color_by mood", "invalid choice"),
    ],
)
def test_invalid_flags_get_an_error_message(run, view, flags, message):
    assert message in view(run.path, *flags.split(), status=2)


def test_a_wrong_path_an_empty_run_and_a_truncated_or_corrupt_line_are_handled(run, view, tmp_path):
    assert "does not exist" in view(tmp_path / "none", status=2)
    assert f"The newest run inside it is {run.path}" in view(tmp_path, status=2)
    assert "No training step has finished yet" in view(stored.empty(tmp_path / "empty").path)
    intact = view(run.path), view(run.path, "--step", 3)
    for file in (run.path / "metrics.jsonl", run.path / "episodes" / "step-000003.jsonl"):
        file.write_bytes(file.read_bytes() + file.read_bytes().partition(b"\n")[0][:-9])
    assert (view(run.path), view(run.path, "--step", 3)) == intact
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write("\n")
    assert "Line 4 of" in view(run.path, status=2)


def test_the_problems_that_can_be_compared_are_named(run, view):
    before, after = (run.file(name).read_text().splitlines(True)[0] for name in ("before", "after"))
    other_problem = after.replace('"split":"train"', '"split":"validation"')
    run.file("before").write_text(before * 4)
    run.file("after").write_text(after * 2 + other_problem + after)
    assert "Choose one from 1 to 2, 4." in view(run.path, "--compare", 9, status=2)
    assert "--step after --episode 4" in view(run.path, "--compare", 4)


def test_the_browser_starts_unfolded_on_request(run, view, monkeypatch):
    folded = []
    monkeypatch.setattr(Browser, "run", lambda browser: folded.append(browser.options.folded))
    for stream in sys.stdin, sys.stdout:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    view(run.path)
    view(run.path, "--unfold")
    assert folded == [True, False]


def test_a_report_or_plot_never_replaces_a_file_of_any_run(run, view, tmp_path):
    other = stored.finished(tmp_path / "other")
    (run.path / "events.log").write_text("A tracker's file.")
    (tmp_path / "soft.png").symlink_to(other.path / "metrics.jsonl")
    (tmp_path / "hard.png").hardlink_to(run.file("after"))
    files = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for path in (*files, run.path / "episodes/../config.yaml", run.file("step-000009"), run.final / "a.html"):
        for flag in "--html", "--plot":
            assert "is part of the run" in view(run.path, flag, path, status=2)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == files
    for _ in range(2):
        assert "Wrote" in view(run.path, "--html", run.path / "report.html")


def test_metrics_that_are_not_finite_are_left_out(run, view):
    stored.add_step(run, 4, **{"reward/mean": float("nan"), "validation/mean": float("inf")})
    assert "reward  0.26   ● validation 0.5" in view(run.path)


def test_plots_overlay_runs(run, view, tmp_path):
    other = stored.finished(tmp_path / "_a $b$")
    view(run.path, other.path, "--plot", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    view(run.path, other.path, "--plot", tmp_path / "curves.svg")
    drawing = (tmp_path / "curves.svg").read_text()
    assert ElementTree.fromstring(drawing).tag.endswith("svg")
    assert all(text in drawing for text in (*colours.LINES[:2], "_a $b$", "validation"))


def test_the_module_runs_from_the_checkout_and_needs_no_torch(run, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "visualize", run.path, "--html", tmp_path / "a.html"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert ("yaml" in imported, imported & {"torch", "transformers", "tokenizers"}) == (True, set())


def test_a_history_displays_itself_in_a_notebook():
    episode = stored.episode(result=stored.HOSTILE)
    for shown in (episode._repr_html_(), episode.histories[0]._repr_html_()):
        assert ("&lt;/script&gt;" in shown, "<script" in shown, "background-color" in shown) == (
            True,
            False,
            True,
        )


# These matrices simulate full colour blindness on linear RGB (Machado, Oliveira and Fernandes, 2009).
BLINDNESS = {
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("kind", BLINDNESS)
def test_colours_stay_apart_for_colour_blind_readers_and_black_text_is_legible_on_them(kind):
    def linear(colour):
        return (np.array(list(bytes.fromhex(colour[1:]))) / 255) ** 2.2

    def perceived(colour):
        return np.clip(BLINDNESS[kind] @ linear(colour), 0, 1) ** (1 / 2.2)

    for palette in ([colours.shade(number, 1) for number in (-1, -0.5, 0, 0.5, 1)], colours.SOURCES.values()):
        assert min(np.linalg.norm(perceived(a) - perceived(b)) for a, b in combinations(palette, 2)) > 0.15
        assert min(linear(colour) @ [0.2126, 0.7152, 0.0722] + 0.05 for colour in palette) / 0.05 > 4.5


def test_problems_are_compared_only_with_themselves(run):
    assert Reader(run).pairs()
    after = run.file("after")
    after.write_text(after.read_text().replace('"split":"train"', '"split":"validation"'))
    assert not Reader(run).pairs()
