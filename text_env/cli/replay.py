"""`text-env replay`."""

from collections.abc import Sequence

from ..config.layers import absolute
from ..config.settings import PlaySettings
from ..console.display import Display
from ..errors import TextEnvError
from ..evaluation.replay import first_differences
from ..evaluation.stored_splits import keep_splits
from ..runs.entries import step_of
from ..runs.folder import Run
from ..runs.stored_settings import stored_settings
from ..tasks.defaults import resolve
from ..tasks.rewards.reward_funcs import TrainerState
from .flags import Parser


def run(arguments: Sequence[str], description: str) -> int:
    parser = Parser("replay", f"{description} It exits with status 1 at the first difference.", "RUN")
    parser.add_argument("run", metavar="RUN", help="A run folder.")
    parser.add_argument(
        "--per_step", type=int, metavar="N", help="Replay only the first N episodes of each step."
    )
    parser.add_common(PlaySettings, "task", "task_args", "tool_timeout", "tool_mode")
    flags = parser.parse(arguments)
    folder, per_step = Run.open(absolute(flags.pop("run"))), flags.pop("per_step", None)
    if per_step is not None and per_step < 1:
        raise TextEnvError("--per_step must be at least 1.")
    display = Display()
    task, settings = resolve(
        PlaySettings, stored_settings(folder.config, folder.path, flags, judged=False), flags
    )
    keep_splits(task, folder.path, settings.task_args)
    episodes, max_steps = 0, folder.config.get("max_steps", 1)
    for name in display.track(folder.names, len(folder.names), "Replaying", "episode files"):
        entries, is_step = folder.entries(name)[:per_step], name.startswith("step-")
        progress = TrainerState(int(step_of(name)) - 1, max_steps) if is_step else None
        differences = first_differences(task, settings, map(folder.episode, entries), progress)
        for entry, difference in zip(entries, differences, strict=True):
            if difference:
                display.say(f"After {episodes} matching episodes, one differs in {difference}", "red")
                display.say(
                    f"To see the stored episode, run: text-env view {display.path(folder.path)} {entry}"
                )
                return 1
            episodes += 1
    if not episodes:
        raise TextEnvError(f"{folder.path} holds no episodes.")
    display.say(f"All {episodes} episodes reproduced their stored results and rewards.", "green")
    return 0
