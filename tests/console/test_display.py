import io
import re

from rich.console import Console

from text_env.console.display import Display
from text_env.console.training import step_progress
from text_env.formatting import format_trend

STEP = {
    "unscored": 0,
    "kl/reference": 0.25,
    "ends/answer": 3,
    "ends/no_call": 13,
    "tool/calls": 5,
    "tool/errors/unknown_tool": 2,
}


def shown(terminal):
    display = Display()
    display.console = Console(file=io.StringIO(), force_terminal=terminal, width=80, _environ={})
    with step_progress(display, total=4) as show:
        show(STEP | {"step": 1, "reward/mean": 0.125})
        show(STEP | {"step": 2, "reward/mean": 0.5})
    return display.console.file.getvalue()


def test_a_pipe_gets_one_plain_line_a_step():
    _, last = shown(terminal=False).splitlines()
    facts = "reward 0.500 | KL 0.25 from the reference | ends 13 no_call, 3 answer | tools 5 calls, 2 errors"
    assert re.fullmatch(re.escape(f"step 2/4 | {facts} (2 unknown_tool) | ") + r"\dm \d\ds left", last)


def test_a_terminal_gets_a_live_view():
    text = shown(terminal=True)
    assert "\x1b[2K" in text  # it redraws in place
    for part in ("2/4", "left", "▁█", "0.25 from the reference", "13 no_call", "2 unknown_tool"):
        assert part in text


def test_the_trend_of_a_long_or_flat_run_fits_a_line():
    assert re.fullmatch(r"▁[▁-█]{38}█  \(.*\)", format_trend(range(10_000)))
    assert format_trend([1, 1]) == "▁▁  (1 to 1)"
