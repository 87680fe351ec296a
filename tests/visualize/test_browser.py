import asyncio
import functools

import pytest

from tests import stored
from tests.visualize import filter_cases
from text_env_visualize.browser.app import Browser

pytestmark = pytest.mark.long


def async_test(test):
    """Run an async test with asyncio, so that it can drive the browser through Textual's pilot."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


async def screen(pilot, *keys):
    """Press the keys, wait for the browser to finish updating, and return the text on the screen."""
    for key in keys or [None]:
        if key:
            await pilot.press(key)
        for _ in range(2):
            await pilot.pause()
            await asyncio.gather(*(worker.wait() for worker in pilot.app.workers), return_exceptions=True)
        await pilot.pause()
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


def browse(run, size=(80, 24)):
    return Browser(run, poll_seconds=0.05).run_test(size=size, notifications=True)


@async_test
async def test_the_browser_opens_on_the_reward_curve_and_draws_a_selected_metric_above_it(run):
    async with browse(run) as pilot:
        assert "● validation 0.5" in await screen(pilot)
        shown = await screen(pilot, "down")
        assert shown.index("entropy, nats") < shown.index("reward  0.26")


@pytest.mark.parametrize("size", [(80, 24), (180, 45)])
@async_test
async def test_keys_navigate_from_steps_to_episodes_to_a_transcript(run, size):
    async with browse(run, size) as pilot:
        assert "Question 30?" in await screen(pilot, "2")
        assert "Question 31?" in await screen(pilot, "down")
        assert "Question 20?" in await screen(pilot, "escape", "up")
        shown = await screen(pilot, "enter", "enter", "n")
        for text in (
            "Question 21?",
            "add (exception)",
            "style 0, right -1",
            "judge: Because",
            "3 shared lines",
        ):
            assert text in shown
        assert "Rule two." in await screen(pilot, "p")


@async_test
async def test_all_steps_are_sorted_and_filtered(run):
    async with browse(run) as pilot:
        assert "11 episodes" in await screen(pilot, "2", "escape", "home")
        assert "--step 2 --episode 3" in await screen(pilot, "o")
        assert "--step 2 --episode 2" in await screen(pilot, "o")
        assert "4 episodes" in await screen(pilot, "slash", *"reward=1", "enter")
        stored.add_step(run, 4)
        await pilot.pause(0.2)
        assert "6 episodes" in await screen(pilot)
        assert "followed by a number" in await screen(pilot, "slash", *"reward<", "enter")


@async_test
async def test_keys_switch_the_colouring_and_the_cursor_shows_a_tokens_numbers(run):
    async with browse(run, (120, 30)) as pilot:
        assert "Only model tokens are trained" in await screen(pilot, "2", "enter")
        for key, legend in zip(
            "avlkdc",
            ["pushed up", "expects more", "unlikely", "more likely", "teacher:", "source:"],
            strict=True,
        ):
            assert legend in await screen(pilot, key)
        assert '" add"  advantage -0.750  value +0.200  logprob -2.000 (14%)' in await screen(pilot, "right")
        assert '"🦜" (2 tokens)  advantage +0.250  value +0.300  logprob -1.500' in await screen(
            pilot, "right"
        )
        assert '" done"' in await screen(pilot, "shift+down")
        transcript = pilot.app.episodes.panel.view
        await pilot.click(transcript, offset=(9, 2))
        assert '"Call"' in await screen(pilot)


@async_test
async def test_markup_and_escape_codes_are_shown_as_plain_text(run):
    async with browse(run, (240, 40)) as pilot:
        shown = await screen(pilot, "2", "escape", "up", "n")
        assert "[/bold] [link=x]y \\x1b[2J\\x1b]0;t\\x07 </script>" in shown
        assert ("שלום" in shown, "\x1b" in shown, "\u202e" in shown) == (True, False, False)


@async_test
async def test_a_held_out_problem_is_shown_side_by_side_with_the_largest_gain_first(run):
    async with browse(run) as pilot:
        assert any("Lost." in line and "Found." in line for line in (await screen(pilot, "3")).splitlines())


@async_test
async def test_the_first_screen_has_the_gain_and_regressions_can_come_first(tmp_path):
    run = stored.evaluated(tmp_path / "run", before=[0, 1, 0], after=[1, 0, 0])
    async with browse(run) as pilot:
        assert "no measurable gain: +0.000 (95% interval" in await screen(pilot)
        assert "Question 0?" in await screen(pilot, "3")
        shown = await screen(pilot, "o")
        assert all(text in shown for text in ("smallest gain first", "-1.000", "Question 1?"))


@async_test
async def test_a_filter_without_a_match_says_where_it_looked_and_shows_no_transcript(run):
    async with browse(run) as pilot:
        shown = await screen(pilot, "2", "slash", *"error:any", "enter")
        assert ("No episode matches in step 3." in shown, "Question" in shown) == (True, False)
        assert "1 episode in all 3 training steps" in await screen(pilot, "escape", "home")


@async_test
async def test_compared_episodes_share_a_colour_scale(tmp_path):
    async with browse(stored.with_wider_logprobs(tmp_path / "run"), (160, 30)) as pilot:
        assert (await screen(pilot, "3", "l")).count("unlikely  -8") == 2


@async_test
async def test_the_browser_updates_during_training_and_opens_a_findings_example(tmp_path):
    run = stored.empty(tmp_path / "run")
    async with browse(run) as pilot:
        assert "No training step has finished yet" in await screen(
            pilot, "2", "o", "n", "enter", "right", "3", "4", "1"
        )
        stored.add_step(run, 1, [stored.episode(), *[stored.episode(0, 7, "max_turns")] * 3])
        with (run.path / "metrics.jsonl").open("a") as file:
            file.write('{"step":2,"rew')
        await pilot.pause(0.2)
        shown = await screen(pilot, "4")
        assert all(text in shown for text in ("step 1 of 20", "Findings (1)", "were cut off"))
        assert "--step 1 --episode 3" in await screen(pilot, "down", "down", "enter")


@async_test
async def test_the_charts_readout_follows_the_arrow_keys_and_the_pointer(run):
    async with browse(run) as pilot:
        assert "reward  0.24 at step 2" in await screen(pilot, "left")
        await pilot.hover("#chosen", (2, 3))
        assert "reward  0.22 at step 1" in await screen(pilot)


@async_test
async def test_a_transcript_scrolls_to_the_first_match(tmp_path):
    async with browse(filter_cases.run_in(tmp_path / "run")) as pilot:
        assert "A needle." in await screen(pilot, "2", "slash", *"needle", "enter")


@async_test
async def test_a_comparison_has_the_rewards_in_its_titles(run):
    async with browse(run) as pilot:
        shown = await screen(pilot, "3")
        assert ("before: reward 0.000" in shown, "after: reward 1.000" in shown) == (True, True)


@async_test
async def test_the_readout_of_a_long_run_is_one_steps_own_value(tmp_path):
    lines = (f'{{"step": {n}, "reward/mean": {1339 * (n == 999)}}}\n' for n in range(1, 1001))
    ((run := stored.empty(tmp_path / "run")).path / "metrics.jsonl").write_text("".join(lines))
    async with browse(run) as pilot:
        assert "reward  1,339 at step 999" in await screen(pilot, "left")
