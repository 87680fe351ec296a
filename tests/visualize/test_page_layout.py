"""How each kind of report is read, with a pointer and with the keyboard, in windows of three widths."""

import pytest

from tests import chat, stored, tiny
from tests.visualize.conftest import IS_IN_VIEW, in_view
from text_env import Run, Task, evaluate, train
from text_env.runs.entries import step_name
from text_env_visualize.page.report import report

pytestmark = [pytest.mark.parametrize("width", [390, 900, 1280]), pytest.mark.long]


def grpo(folder):
    model = tiny.save(folder / "model", "llama", tiny.toy_tokenizer(), spread=0.1)
    settings = {"algorithm": "grpo", "batch_size": 32, "eval_episodes": 8}
    return train(tiny.task, model_name_or_path=model, output_dir=folder / "run", **settings)


def forced_tokens(folder):
    model = tiny.save(folder / "model", "qwen3", chat.tokenizer("qwen3_5_think"), max_position_embeddings=512)
    task = Task(data=[{"question": f"Question {number}.", "answer": 8} for number in range(20)])
    settings = {"dialect": "chat", "thinking_token_budget": 2, "max_new_tokens": 8, "batch_size": 2}
    return train(
        task, model_name_or_path=model, output_dir=folder / "run", max_steps=1, eval_episodes=2, **settings
    )


def evaluation(folder):
    evaluate(
        task="hospital", task_args={"size": "small"}, policy="expert", episodes=4, output_dir=folder / "run"
    )
    return Run.open(folder / "run")


def thousand_steps(folder):
    run = stored.empty(folder / "run")
    for name in "before", "after":
        stored.writer(run).add_episodes(name, [long_episode(seed % 2, seed) for seed in range(4)])
    for step in range(1, 1001):
        validation = {"validation/mean": 0.5, "validation/low": 0.4, "validation/high": 0.6}
        stored.add_step(run, step, **({} if step % 100 else validation))
        if not step % 100:
            stored.writer(run).add_episodes(
                step_name(step, "validation"), [stored.episode(n) for n in range(4)]
            )
    return stored.summarised(run)


def long_episode(score, seed):
    """Its last token is several screens below its first."""
    return stored.episode(score, seed, result="A long result.\n" * 150)


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    files = {}

    def file_for(make_run):
        if make_run not in files:
            folder = tmp_path_factory.mktemp(make_run.__name__)
            files[make_run] = folder / "report.html"
            files[make_run].write_text(report([make_run(folder)], episode_bytes=1_200_000), encoding="utf-8")
        return files[make_run]

    return file_for


@pytest.fixture
def page(open_file, report_of, width):
    return open_file(report_of(thousand_steps), width=width)


def focus(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


@pytest.mark.parametrize(
    ("make_run", "words"),
    [
        (grpo, ["GRPO", "on 8 held-out problems"]),
        (forced_tokens, ["1 step,", "forced\n</think>"]),
        (evaluation, ["an evaluation", "(95% interval", "on 4 problems of the test split"]),
        (thousand_steps, ["1,000 steps", "of the 4,048 episodes", "◇ is a validation score"]),
    ],
)
def test_each_kind_of_report_fits_the_window_and_nothing_covers_its_transcript(
    open_file, report_of, make_run, words, width
):
    page = open_file(report_of(make_run), width=width)
    text = page.inner_text("body")
    assert [word for word in words if word not in text] == []
    assert ("Curves" in text) == (make_run is not evaluation)
    page.locator("tbody tr").nth(1).click()
    assert page.locator("article h3").last.inner_text().startswith("episode 2 of")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (
        min(
            text.bounding_box()["width"]
            for text in page.locator("article > .blocks > .text:nth-child(2)").all()
        )
        > 250
    )
    for text in page.locator(".searched").first, page.locator(".label:text-is('reward') + .text").last:
        text.evaluate("text => text.scrollIntoView({ block: 'center' })")
        assert text.evaluate(IS_IN_VIEW)
    if make_run is not evaluation:  # A scripted policy writes text, but no tokens.
        page.locator(".token").last.click()
        assert in_view(page, "#token b")


def test_a_new_episode_opens_at_its_title_and_legend(page):
    page.locator(".token").last.click()
    assert not in_view(page, ".chosen .legend")
    page.locator("tbody tr").nth(2).click()
    assert (in_view(page, ".chosen h3"), in_view(page, ".chosen .legend")) == (True, True)
    assert page.inner_text("article h3").startswith("episode 3 ")


def test_the_keyboard_keeps_its_place(page):
    for button in "reward", "advantage":
        page.get_by_role("button", name=button).press("Enter")
        assert focus(page) == button
    page.get_by_role("button", name="step").press("Enter")
    page.get_by_role("button", name="errors").press("Tab")
    page.keyboard.press("ArrowDown")
    assert page.evaluate("document.activeElement.sectionRowIndex") == 1
    page.keyboard.press("Tab")
    assert focus(page) == "more"  # The table is one tab stop.

    page.locator("tbody tr").nth(1).press("Enter")
    for text in "Call", " add", "🦜", " done":
        page.keyboard.press("ArrowRight")
        assert (page.text_content(".chosen .token.current"), in_view(page, ".token.current")) == (text, True)
    page.keyboard.press("Escape")
    page.keyboard.press("End")
    assert (in_view(page, "tr:focus"), page.is_visible("#more")) == (True, False)


def test_a_chart_is_added_only_on_request_and_can_be_removed(page):
    count = page.locator("figure").count()
    page.select_option("#metric", "replay_gap")
    assert page.locator("figure").count() == count
    page.click("text=Add chart")
    assert page.locator("figure h3").last.inner_text().startswith("replay_gap")
    page.get_by_role("button", name="Remove replay_gap").click()
    assert (page.locator("figure").count(), page.locator("figure svg:focus").count()) == (count, 1)


def test_the_key_stays_beside_the_last_chart(page_of, run, tmp_path, width):
    page = page_of(run, stored.finished(tmp_path / "other"), width=width)
    page.locator("figure").last.evaluate("chart => chart.scrollIntoView({ block: 'center' })")
    assert in_view(page, "#key span:has-text('other')")


def test_the_address_holds_the_choices_for_links_reloading_and_back(page_of, open_file, run, tmp_path, width):
    def choices(page):
        fields = [page.input_value(field) for field in ("#run", "#scope", "#query")]
        return [*fields, page.inner_text("[aria-pressed=true]"), page.inner_text("article h3")]

    page = page_of(run, stored.finished(tmp_path / "other"), width=width)
    page.select_option("#run", "1")
    page.select_option("#scope", "training")
    page.locator("#query").press_sequentially("reward>0 ?")
    page.click("button:text-is('value')")
    first = choices(page)
    page.locator("tbody tr").nth(2).click()
    assert choices(page) == (second := ["1", "training", "reward>0 ?", "value", "other: episode 1 of step 2"])
    linked = open_file(tmp_path / "report.html", "#" + page.url.partition("#")[2], width)
    assert (choices(linked), in_view(linked, "article h3")) == (second, True)
    page.reload()
    assert choices(page) == second
    page.go_back()
    assert choices(page) == first != second
    page.go_back()
    page.go_back()  # All of the typing is one step.
    assert choices(page)[:3] == ["1", "training", ""]
