"""What the report says. test_page_layout.py covers how it is used in windows of each width."""

import pytest

from tests import stored
from text_env_visualize import colours
from text_env_visualize.page.report import report

pytestmark = pytest.mark.long


def rows(page):
    return [row.split() for row in page.locator("tbody tr").all_inner_texts()]


def test_the_page_leads_with_the_gain_and_gives_rls_share_separately(page_of, tmp_path):
    scores = {"before": [0] * 8, "warm": [0.5, 0.7] * 4, "after": [0.6, 0.65, 0.5, 0.7] * 2}
    page = page_of(stored.evaluated(tmp_path / "run", **scores))
    assert page.locator("header .gain").all_inner_texts() == [
        "Training raised the score: +0.613 (95% interval +0.546 to +0.679), on 8 held-out problems.",
        "RL made no measurable gain: +0.013 since the warm start (95% interval -0.036 to +0.061), on 8 "
        "held-out problems. The interval includes 0.",
    ]
    assert page.locator("header .rise, header .unclear").count() == 2


def test_a_fall_is_a_finding_that_opens_the_worst_regression(page_of, tmp_path):
    page = page_of(stored.evaluated(tmp_path / "run", before=[1] * 6, after=[0.5, 0.4, 0, 0.5, 0.4, 0.5]))
    assert "Training lowered the score" in page.inner_text(".finding")
    page.click(".finding button")
    assert page.locator("article h3").last.inner_text() == "episode 3 of the evaluation after training"


def test_an_example_of_rls_fall_is_compared_with_the_warm_start(page_of, tmp_path):
    page = page_of(stored.evaluated(tmp_path / "run", before=[0] * 9, warm=[1] * 9, after=[0.5] * 9))
    page.click(".finding button")
    assert "-0.500" in page.inner_text("tr[aria-selected=true]")


def test_one_step_is_too_little_to_judge_and_its_numbers_read_well(page_of, tmp_path):
    run = stored.empty(tmp_path / "run")
    stored.add_step(run, 1, [stored.episode(-1e-9)], **{"tool/errors": 0})
    page = page_of(run)
    text = page.inner_text("body")
    assert ("too little data to judge" in text, "No findings" in text) == (True, False)
    assert ("1 step," in text, "1 episode in" in text, "-0.000" in text) == (True, True, False)
    assert page.locator("figure:has-text('tool errors') .value").all_text_contents() == ["0", "1"]


def test_several_runs_are_named_in_the_readout_and_the_transcript(page_of, run, tmp_path):
    page = page_of(run, stored.finished(tmp_path / "other"))
    lines = page.locator("#curves svg").first.locator("polyline").all()
    assert [line.get_attribute("stroke") for line in lines] == colours.LINES[:2]
    assert "other: 0.26, ◇ 0.5 (0.3 to 0.7)" in page.locator("#curves").text_content()
    page.select_option("#run", "1")
    assert page.inner_text("article h3").startswith("other: episode 1")


def test_the_table_is_sorted_and_filtered_and_markup_is_shown_as_plain_text(page_of, run):
    page = page_of(run)
    assert len(rows(page)) == 16
    page.click("th >> text=reward")
    assert rows(page)[0][:3] == ["2", "3", "2.000"]
    page.fill("#query", "</SCRIPT>")
    shown = page.inner_text("#transcripts")
    assert (
        "\\x1b[2J\\x1b]0;t\\x07 </script><script>window.hacked=1</script><img src=x> שלום \\u202e! @data@"
        in shown
    )
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)
    assert "Rule two." not in shown
    page.click("article summary")
    assert "Rule two." in page.inner_text("#transcripts")


def test_a_search_gives_its_count_and_scope_and_highlights_across_tokens(page_of, run):
    page = page_of(run)
    page.get_by_label("Only with tool errors").check()
    assert page.inner_text("#count") == "1 of 16 episodes in this report matches."
    assert page.inner_text("article h3") == "episode 2 of step 2"
    page.get_by_label("Look in").select_option("3")
    assert page.inner_text("#count") == "None of 4 episodes in step 3 match."
    assert not page.is_visible("#reader")
    page.get_by_role("button", name="Look in all episodes").click()
    page.fill("#query", "'LL AD'")
    assert page.locator("mark").all_text_contents() == ["ll", " ad"]


def test_tokens_are_coloured_and_show_their_numbers(page_of, run):
    page = page_of(run, mode="advantage")
    assert page.inner_text("article h3") == "episode 1 of step 3"
    tokens = page.locator(".token")
    shades = [token.evaluate("token => token.style.background") for token in tokens.all()]
    assert shades[:2] == [
        f"rgb{tuple(bytes.fromhex(colours.shade(number, 1.5)[1:]))}" for number in (1.5, -0.75)
    ]
    tokens.nth(1).click()
    page.keyboard.press("ArrowRight")
    assert (
        " ".join(page.inner_text("#token").split())
        == '"🦜" advantage 0.25 value 0.3 log-probability -1.5 KL 0.2'
    )


def test_before_and_after_share_a_colour_scale(page_of, tmp_path):
    page = page_of(stored.with_wider_logprobs(tmp_path / "run"), address="#colour=logprob")
    before, after = page.locator(".legend").all_text_contents()
    assert (before, "-8" in after) == (after, True)
    assert (
        len(set(page.locator(".token:text-is('🦜')").evaluate_all("all => all.map(t => t.style.background)")))
        == 1
    )


def test_held_out_problems_are_sorted_by_their_gain_over_either_baseline(page_of, tmp_path):
    page = page_of(stored.evaluated(tmp_path / "run", before=[0, 1, 0], warm=[0, 0, 2], after=[1, 0.5, 0]))
    page.click("th >> text=gain")
    assert [(row[1], row[3]) for row in rows(page)[:3]] == [("2", "-0.500"), ("3", "+0.000"), ("1", "+1.000")]
    page.get_by_label("Gain since").select_option("warm")
    assert rows(page)[0][3] == "-2.000"
    assert page.locator("article h3").all_inner_texts() == [
        "episode 3 of the evaluation after the warm start",
        "episode 3 of the evaluation after training",
    ]


def test_a_full_report_keeps_the_extremes_first_and_names_what_it_lacks(page_of, tmp_path):
    after = [1] * 30 + [-5] + [1] * 29
    run = stored.evaluated(tmp_path / "long", steps=0, before=[0] * 60, after=after)
    for step in range(1, 31):
        stored.add_step(run, step, [stored.episode(score) for score in (1, 9, 2, -9, 3)])
    stored.writer(run).add_episodes("validation-000010", [stored.episode(score) for score in (1, 2, 3)])
    page = page_of(stored.summarised(run), episode_bytes=60_000)
    listed = rows(page)
    assert [row[:3] for row in listed if row[0].isdecimal()] == [
        [str(step), *extreme] for step in range(30, 0, -1) for extreme in (["2", "9.000"], ["4", "-9.000"])
    ]
    assert {("after", "31"), ("before", "31"), ("val-10", "1"), ("val-10", "3")} <= {
        tuple(r[:2]) for r in listed
    }
    page.click(f"text=contains {len(listed)} of the 273 episodes")
    assert "the validation at step 10; steps 1 to 30." in page.inner_text("#coverage")
    page.select_option("#scope", label="step 7 (2 of 5)")
    assert page.inner_text("#count") == "2 episodes in step 7. The report lacks 3 other episodes."

    page = page_of(run, episode_bytes=8_400)
    page.click("#coverage summary")
    assert "Missing: steps 1 to 5, 7 to 13, 15 to 21, 23 to 29." in page.inner_text("#coverage")
    page.select_option("#scope", label="step 7 (missing)")
    assert "lacks 5 other episodes" in page.inner_text("#count")


def test_a_step_that_the_run_stored_only_in_part_is_marked(page_of, tmp_path):
    stored.add_step(run := stored.empty(tmp_path / "run"), 1)
    run.path.joinpath("metrics.jsonl").write_text('{"step": 1, "episodes": 32}\n')
    assert "step 1 (4 of 32)" in page_of(run).locator("#scope option").all_text_contents()


def test_a_small_report_keeps_its_findings_examples(page_of, tmp_path):
    run = stored.empty(tmp_path / "long", tools=["add", "<b>unused</b>"])
    for step in range(1, 31):
        stored.add_step(run, step)
    assert len(report([run], episode_bytes=3_000)) < len(report([run])) - 30_000
    page = page_of(run, episode_bytes=3_000)
    assert "called <b>unused</b>" in page.inner_text("#findings")
    page.locator("#findings button").last.click()
    assert page.inner_text("article h3") == "episode 3 of step 30"


@pytest.mark.parametrize(
    "address",
    [
        "#run=9&scope=x&end=y&sort=constructor&colour=__proto__&baseline=warm&episode=7.7&metrics=[",
        "#%&=&metrics=5",
    ],
)
def test_a_wrong_address_shows_the_defaults(page_of, run, address):
    assert len(rows(page_of(run, address=address))) == 16


def test_an_empty_run_has_a_page(page_of, tmp_path):
    assert "No training step has finished yet" in page_of(stored.empty(tmp_path / "empty")).inner_text("body")


def test_seeds_share_a_curve_with_a_band_and_groups_are_compared(page_of, tmp_path):
    page = page_of(*stored.seeds(tmp_path, "ppo", 0.2, 0.3), *stored.seeds(tmp_path, "grpo", 0.8, 0.9, 0.85))
    chart = page.locator("#curves svg").first
    assert (chart.locator("polyline").count(), chart.locator(".band").count()) == (2, 2)
    assert "(2 seeds): 0.25 (0.2 to 0.3)" in page.locator(".readout").first.text_content()
    assert "+0.600 in held-out score (95% interval" in page.inner_text("#comparisons")
    assert page.locator("#run option").count() == 5
