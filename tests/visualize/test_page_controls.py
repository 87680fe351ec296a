"""The report's table of runs, charts and search, by mouse, touch and keyboard."""

import pytest

from tests import stored, tiny
from tests.pictures import picture
from tests.visualize import filter_cases
from tests.visualize.conftest import in_view
from text_env import train
from text_env.records.picture import FOLDER
from text_env_visualize.page.report import report

pytestmark = [pytest.mark.parametrize("width", [390, 1280]), pytest.mark.long]


@pytest.fixture(scope="module")
def real_seeds(tmp_path_factory, toy_model):
    """The last seed of the first group has stopped at step 2."""
    folder, runs = tmp_path_factory.mktemp("seeds"), []
    for name, seed, rate, size in (
        ("slow", 0, 1e-4, 8),
        ("slow", 1, 1e-4, 8),
        ("slow", 2, 1e-4, 8),
        ("fast", 0, 1e-2, 32),
    ):
        settings = {"max_steps": 6, "eval_steps": 2, "validation_episodes": 16, "eval_episodes": 16}
        settings |= {
            "seed": seed,
            "learning_rate": rate,
            "batch_size": size,
            "output_dir": folder / f"{name}{seed}",
        }
        runs.append(train(tiny.task, model_name_or_path=toy_model, **settings))
    (runs[2].path / "summary.json").unlink()
    metrics = runs[2].path / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    (file := folder / "report.html").write_text(report(runs), encoding="utf-8")
    return file, runs


def readout(page):
    return " ".join(page.locator(".readout").first.inner_text().split())


def test_the_report_of_real_seeds_opens_with_their_ranking_and_keeps_their_whole_curves(
    open_file, real_seeds, width
):
    file, runs = real_seeds
    page = open_file(file, width=width)
    assert in_view(page, "#ranking [role=cell]")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    table = page.inner_text("#ranking")
    assert all(
        words in table
        for words in ("learning_rate=0.01", "2 to 6", "by validation", "slow2 has not finished")
    )
    assert "slow2 ends at step 2" in page.inner_text("#curve-notes")
    mean = (runs[0].metrics[5]["entropy"] + runs[1].metrics[5]["entropy"]) / 2
    assert f"step 6 ● slow0, slow1, slow2 (3 seeds): {mean:.4g} (" in " ".join(
        page.locator(".readout").nth(1).inner_text().split()
    )


def test_the_readout_follows_the_mouse_a_tap_and_the_keys(open_file, real_seeds, width):
    page = open_file(real_seeds[0], width=width)
    drawing = page.locator("figure svg").first
    box = drawing.bounding_box()
    drawing.hover(position={"x": 1, "y": 20})
    assert readout(page).startswith("step 1 ")
    drawing.tap(position={"x": box["width"] * 0.64, "y": 20})
    assert (readout(page)[:7], readout(page).count("◇")) == ("step 4 ", 2)
    for key, step in ("ArrowLeft", 3), ("End", 6), ("ArrowRight", 6), ("Home", 1):
        drawing.press(key)
        assert readout(page).startswith(f"step {step} ")


@pytest.mark.parametrize(
    ("values", "shown"),
    [((1, 1339), "1,339"), ((-1.25e-7, -1.26e-7), "-1.26e-7"), ((5e6, 5e6 + 2), "5,000,002")],
)
def test_values_are_exact_and_no_label_is_clipped(page_of, tmp_path, width, values, shown):
    run = stored.empty(tmp_path / "run")
    for step, value in zip((1, 1_000_000), values, strict=True):
        stored.writer(run).add_metrics({"step": step, "reward/mean": value})
    page = page_of(run, width=width)
    assert readout(page) == f"step 1,000,000 {shown}"
    boxes = page.locator("figure text").evaluate_all(
        "all => all.map(t => [t.getBBox().x, t.getBBox().width, t.textContent])"
    )
    assert all(x >= 0 and x + size <= 400 for x, size, _ in boxes)
    labels = page.locator(".value").all_text_contents()
    assert len(set(labels)) == len(labels) > 1


@pytest.mark.parametrize("how", ["click", "tap", "keys", "link"])
def test_an_episode_opens_at_its_first_match(page_of, tmp_path, width, how):
    address = "#query=needle&episode=1.6" * (how == "link")
    page = page_of(filter_cases.run_in(tmp_path / "run"), width=width, address=address)
    if how != "link":
        page.fill("#query", "needle")
        assert in_view(page, "#query")
        page.press("#query", "Enter") if how == "keys" else getattr(page, how)("tbody tr")
    assert in_view(page, "mark")


@pytest.mark.parametrize("address", ["#episode=2.99", "#run=5&episode=2.1"])
def test_a_link_to_an_episode_that_the_report_lacks_says_so(page_of, run, width, address):
    page = page_of(run, address=address, width=width)
    assert (in_view(page, "#lacking"), page.locator("article").count()) == (True, 0)
    page.locator("tbody tr").first.press("ArrowDown")
    assert (page.is_visible("#lacking"), page.locator("article").count() > 0) == (False, True)


def long_pair(path):
    run, result = stored.empty(path), "".join(f"Line {number}\n" for number in range(200))
    for name, score in ("before", 0.25), ("after", 0.75):
        stored.writer(run).add_episodes(name, [stored.episode(score, seed, result=result) for seed in (0, 1)])
    return stored.summarised(run)


def test_a_pairs_rewards_stay_in_view_and_page_down_skips_no_line(page_of, tmp_path, width):
    page = page_of(long_pair(tmp_path / "run"), address="#episode=after.1", width=width)
    start = page.evaluate(
        "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(scrollY))))"
    )
    page.evaluate("void (window.scrolled = new Promise(done => addEventListener('scrollend', () => done())))")
    page.keyboard.press("PageDown")
    page.evaluate("scrolled")
    covered = page.locator(".chosen .title").evaluate("title => title.getBoundingClientRect().bottom")
    assert page.evaluate("scrollY") - start + covered <= 720
    assert (in_view(page, ".chosen .rewards"), page.inner_text(".chosen .rewards")) == (
        True,
        "reward 0.250 before, 0.750 after",
    )


def test_every_column_of_the_list_is_in_view(page_of, tmp_path, width):
    run = stored.empty(tmp_path / "run")
    for name, score in ("before", -123.456), ("after", 123.456):
        stored.writer(run).add_episodes(
            name, [stored.episode(score, n, "max_new_tokens") for n in range(120)]
        )
    page = page_of(stored.summarised(run), width=width)
    assert page.locator("#list").evaluate("list => list.scrollWidth <= list.clientWidth")


def test_a_double_click_adds_or_removes_one_chart_and_the_page_stays(open_file, real_seeds, width):
    page = open_file(real_seeds[0], width=width)
    count = page.locator("figure").count()
    for _ in range(5):
        page.select_option("#metric", index=1)
        page.dblclick("#add")
    assert page.locator("figure").count() == count + 5
    button = page.get_by_role("button", name="Remove").first
    button.evaluate("button => button.scrollIntoView({ block: 'center' })")
    top = page.evaluate("scrollY")
    button.dblclick()
    assert (page.locator("figure").count(), page.evaluate("scrollY")) == (count + 4, top)


@pytest.mark.parametrize("how", ["click", "tap"])
def test_the_arrows_work_after_a_colour_button_and_small_values_have_colour(page_of, run, width, how):
    run.file("after").write_text(
        run.file("after").read_text().replace("[0.1,0.2,0.2,0.4]", "[0.04,0,0,0]").replace("[0.5]", "[0]")
    )
    page = page_of(run, address="#episode=after.1&paired=", width=width)
    getattr(page, how)("button:text-is('value')")
    page.keyboard.press("ArrowRight")
    assert page.locator(".token.current").evaluate("token => token.style.background") == "rgb(74, 158, 232)"


def test_a_picture_is_drawn_also_during_a_search(page_of, tmp_path, width):
    run, label = stored.empty(tmp_path / "run"), f"[picture 900x20 {FOLDER}/{'a' * 16}.png]"
    (run.path / FOLDER).mkdir()
    picture(0, (900, 20)).save(run.path / FOLDER / f"{'a' * 16}.png")
    stored.add_step(run, 1, [stored.episode(result=f"See {label}")])
    page = page_of(run, address="#query=see", width=width)
    assert page.locator(".text img").first.evaluate("image => image.naturalWidth") == 900
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_link_shows_its_episode_although_the_filters_would_hide_it(page_of, run, width):
    page = page_of(run, address="#episode=after.2", mode="advantage", width=width)
    assert page.inner_text(".chosen h3") == "episode 2 of the evaluation after training"


def test_the_readout_has_a_value_for_each_of_two_long_runs_of_unequal_length(page_of, tmp_path, width):
    runs = [stored.empty(tmp_path / name, max_steps=steps) for name, steps in (("a", 1000), ("b", 1300))]
    for run in runs:
        lines = (f'{{"step": {n + 1}, "reward/mean": 0.5}}\n' for n in range(run.config["max_steps"]))
        (run.path / "metrics.jsonl").write_text("".join(lines))
    page = page_of(*runs, width=width)
    for key in "Home", "ArrowRight", "ArrowRight", "ArrowRight":
        page.press("figure svg", key)
        assert readout(page).endswith("a: 0.5 ● b: 0.5")
