"""Scoring a run, a model, an endpoint or a scripted policy on held-out problems."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..config.layers import absolute, with_absolute_paths
from ..config.seeds import HELD_OUT_KEY
from ..config.settings import EvalSettings
from ..config.yaml_file import read_yaml
from ..console.display import Display
from ..endpoints.endpoint import endpoint_for
from ..errors import TextEnvError, unknown, warn
from ..records.episode import Episode
from ..rollout.characters.cast import Cast
from ..rollout.execution.workers.worker import PROCESS_MODE_HINT
from ..rollout.fitting import fit_to_model
from ..rollout.players.endpoint import EndpointPlayer
from ..rollout.players.player import Player
from ..rollout.players.scripted import ScriptedPlayer
from ..rollout.runner import Runner
from ..rollout.scoring.judges.judge import judge_for
from ..runs.base_model import is_adapter, kept_model, starting_model
from ..runs.folder import CONFIG_FILE, Run, model_in, read_state, run_around, saved_model, warn_if_stale
from ..runs.readers import hold, holding_checkpoints
from ..runs.stored_settings import stored_settings
from ..runs.trained import SETTINGS_FILE, config_of, only, precision_of
from ..runs.writer import RunWriter, check_free
from ..tasks.defaults import as_trained, resolve
from ..tasks.loading import file_hash
from ..tasks.task import Task, held_out_problems
from .statistics import Tally
from .stored_splits import also_unseen_by, keep_splits, store_splits, task_config
from .trials import pass_differences, pass_rates

_ENDPOINT_KEYS = "endpoint", "endpoint_model", "endpoint_key_variable"
# An endpoint may write this many tokens per turn, plus its thinking. A task's own limit suits small models.
_ENDPOINT_MAX_NEW_TOKENS = 4096


def evaluate(
    run: Run | Task | str | Path | None = None,
    *,
    policy: str | None = None,
    against: Run | str | Path | None = None,
    episodes: int | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model or a policy on held-out problems, and return what `text-env eval --json` prints.

    Args:
        run: A `Run`, or the folder of a run, a checkpoint or an export. Its task and settings are used. A
            `Task` here stands for `task=`.
        policy: One of the task's scripted policies, to play in place of a model.
        against: A baseline for a paired comparison: `start`, `warm`, a scripted policy, a run or a folder.
        episodes: The number of episodes.
        config: A YAML file of settings.
        **settings: Settings, named like the flags. A run that was given a `Task` object needs it as `task`.
    """
    if isinstance(run, Task):
        settings["task"], run = run, None
    folder, baseline = (
        None if x is None else str(x.path if isinstance(x, Run) else x) for x in (run, against)
    )
    flags = settings if episodes is None else settings | {"eval_episodes": episodes}
    return evaluate_player(
        flags, folder, policy, baseline, Display(stderr=True), read_yaml(config) if config else {}
    )


@holding_checkpoints()
def evaluate_player(
    flags: Mapping[str, Any],
    run: str | None,
    policy: str | None,
    against: str | None,
    display: Display,
    recipe: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the summary of one player. With `against`, include its paired difference from a baseline.

    `recipe` holds a YAML file's settings. A player that is a string names a model that is not loaded yet.
    """
    recipe = {key: value for key, value in (recipe or {}).items() if key != "output_dir"}
    if policy is not None or "model_name_or_path" in flags:  # A player named by a flag replaces the file's.
        recipe = {key: value for key, value in recipe.items() if key not in _ENDPOINT_KEYS}
    # Paths are fixed before the task is loaded, because its code may change the working directory.
    home, flags, run = Path.cwd(), with_absolute_paths(flags), run and str(absolute(run))
    for named in filter(None, (run, flags.get("model_name_or_path"))):
        hold(absolute(named))  # A run that is still training would delete its checkpoint at the next save.
    task, settings = _resolve(flags, run, policy, recipe)
    check_free(settings.output_dir)
    chosen = {**recipe, **flags}
    player: Player | str = settings.model.name_or_path
    if policy is not None:
        player = ScriptedPlayer.of_task(task, policy)
    elif (url := settings.endpoint.url) is not None:
        if flags.get("dialect") == "request_call":
            raise TextEnvError(
                "An endpoint cannot use --dialect request_call. Leave it out, or pass --dialect line."
            )
        endpoint = endpoint_for(
            settings.requests, url, settings.endpoint.model, settings.endpoint.key_variable
        )
        settings = settings.replace(endpoint_model=endpoint.model)
        native_calls = chosen.get("dialect") != "line"
        player = EndpointPlayer(
            endpoint, settings.sampling, settings.dialect, native_calls, settings.rollout.max_failures
        )
    elif run is not None and "model_name_or_path" not in flags:
        player = str(saved_model(Path(run))[0])
    else:
        warn_if_stale(Path(settings.model.name_or_path))
    # The baseline is looked up before anything is played, so that a wrong name is reported at once.
    baseline = None if against is None else _baseline(against, task, run, home, settings.model.base_model)
    judge, held_out = judge_for(task, settings), settings.held_out

    used: list[EvalSettings] = []
    if run is not None:
        keep_splits(task, run, settings.task_args)
    if isinstance(player, str) and (run is None or "model_name_or_path" in flags):
        (keep_splits if run is None else also_unseen_by)(task, player)
    if isinstance(baseline, str) and against not in ("start", "warm"):
        also_unseen_by(task, baseline)
    start = run and _config_of_run(run).get("model_name_or_path")
    problems = held_out_problems(task, held_out.split, held_out.episodes, settings.seed)
    problems, trials = [problem for problem in problems for _ in range(settings.trials)], settings.trials

    def episodes_of(player: Player | str, name: str, belongs_to_run: bool = True) -> Iterator[Episode]:
        loaded, worded, own = player, task, settings
        if isinstance(loaded, str):
            # With --against start, --base_model may name the starting model and no adapter's base.
            has_base = belongs_to_run and (against != "start" or is_adapter(loaded))
            changes = {} if has_base else {"base_model": None}
            # A run's starting model is played as that run loaded it. Any other has its own precision.
            if not (loaded is baseline and against == "start"):
                changes |= {k: v for k, v in precision_of(loaded).items() if k not in chosen}
            is_visitor = not belongs_to_run or (loaded is player and run and "model_name_or_path" in flags)
            if is_visitor and loaded != start:
                worded, own = as_trained(loaded, task, settings, chosen)
            loaded = _load(loaded, worded, own.replace(**changes), display)
            if loaded.engine and loaded.engine.is_remote:
                stack.callback(loaded.engine.close)
        used.append(own := fit_to_model(own, worded, loaded.tokenizer, loaded.context_window))
        chosen_sampling = chosen.keys() & settings.sampling.model_dump().keys()
        runner = Runner.from_settings(worded, own, loaded, judge, chosen_sampling)
        runner.cast = Cast(worded, own, loaded, runner.dialect, _start_of(run))
        has_other_policy = len(task.policies) != 1 or not isinstance(loaded, ScriptedPlayer)
        episodes = runner.play(worded, problems, HELD_OUT_KEY, use_policies=has_other_policy)
        return display.track(episodes, len(problems), f"Evaluating {name}", "episodes")

    with ExitStack() as stack:
        name = player if isinstance(player, str) else str(policy or settings.endpoint.model)
        shown = str(display.path(Path(name))) if run and isinstance(player, str) else name
        tally, writer = Tally(statistics=task.statistics), None
        for episode in episodes_of(player, shown):
            tally.add(episode)
            if settings.output_dir and writer is None:  # It is created late, so a mistake leaves no folder.
                config = used[0].to_flat(mode="json") | task_config(task)
                config |= {"model_name_or_path": name, "working_directory": str(home), "base_model": None}
                writer = stack.enter_context(closing(RunWriter.create(settings.output_dir, "", config)))
                store_splits(task, writer.run.path)
            if writer:
                writer.add_episodes("eval", [episode])
        result: dict[str, Any] = {
            "task": settings.task,
            "player": shown,
            "split": held_out.split,
        } | tally.summary()
        if trials > 1:
            result["trials"] = pass_rates(tally, trials, settings.pass_score)
        if tally.errors["timeout"] and settings.rollout.tool_mode == "thread":
            display.say(
                f"Some calls ran out of time. If they compute, note that {PROCESS_MODE_HINT}.", "yellow"
            )
        if baseline is not None:
            other = Tally.of(
                episodes_of(baseline, str(against), against in ("start", "warm")), task.statistics
            )
            result |= {"against": {"name": against} | other.summary(), "difference": tally.difference(other)}
            if trials > 1:
                result["against"]["trials"] = pass_rates(other, trials, settings.pass_score)
                result["difference"]["trials"] = pass_differences(tally, other, trials, settings.pass_score)
        if writer:
            writer.write_summary({"eval": result})
    return result


def _resolve(
    flags: Mapping[str, Any], run: str | None, policy: str | None, recipe: Mapping[str, Any]
) -> tuple[Task, EvalSettings]:
    players = (policy is not None) + ("model_name_or_path" in flags) + ("endpoint" in flags)
    if players > 1:
        raise TextEnvError(
            "Pass only one of --policy, --model_name_or_path and --endpoint. "
            "To compare two players, use --against."
        )
    requested = {**recipe, **flags}
    if run is None and not players and not (requested.get("model_name_or_path") or requested.get("endpoint")):
        raise TextEnvError(
            "Say what to evaluate: --run DIR, --model_name_or_path MODEL, --policy NAME or --endpoint URL."
        )
    stored, again = dict[str, Any](), dict[str, Any]()
    if run is not None:
        config = _config_of_run(run)
        if config.get("task") is None and isinstance(task := requested.get("task"), Task):
            # The run had a Task object too, so its options still apply.
            stored = stored_settings(config | {"task": task}, Path(run), requested) | only(("task",), config)
            again = {"task": task, "task_args": stored["task_args"]}
        else:
            stored = stored_settings(config, Path(run), requested)
    # An endpoint's token limit is set last, as it depends on a thinking budget that may come from the task.
    needs_endpoint_limit = requested.get("endpoint") and "max_new_tokens" not in requested
    again |= {"max_new_tokens": sys.maxsize} if needs_endpoint_limit else {}
    task, settings = resolve(EvalSettings, stored, again, recipe, flags)
    if needs_endpoint_limit:
        limits = [layer.get("max_new_tokens", 0) for layer in (task.defaults, task.least_limits, stored)]
        with_thinking = _ENDPOINT_MAX_NEW_TOKENS + (settings.dialect.thinking_token_budget or 0)
        settings = settings.replace(max_new_tokens=max(with_thinking, *limits))
    is_same_task = stored.get("task") == settings.task
    if is_same_task and stored.get("task_hash") not in (None, file_hash(settings.task)):
        warn(f"{settings.task} has been edited since the run, so its stored scores may not be comparable.")
    if not settings.held_out.episodes:
        if "eval_episodes" in flags:
            raise TextEnvError("--episodes must be at least 1.")
        settings = settings.replace(eval_episodes=settings.flat_fields()["eval_episodes"].default)
    return task, settings


def _config_of_run(run: str) -> dict[str, Any]:
    """Return the settings of a run, a checkpoint or an export."""
    return config_of(run) if Path(run, SETTINGS_FILE).is_file() else Run.open(run).config


def _start_of(run: str | None) -> str | None:
    """Return the model that plays `start` in a run's evaluation, whichever model is evaluated."""
    if run is None:
        return None
    folder = run_around(Path(run))
    return kept_model(Run.open(folder)) if (folder / CONFIG_FILE).is_file() else None


def _warm_start_model(run: Run) -> Path:
    if not (folder := run.checkpoint(0)).is_dir():
        raise TextEnvError(f"{run.path} had no warm start. Use --against start instead.")
    if not read_state(folder, dict).get("warm_start"):
        raise TextEnvError(f"{run.path} stopped in the middle of its warm start. Resume it first.")
    return folder


def _baseline(name: str, task: Task, run: str | None, home: Path, base_model: str | None) -> Player | str:
    if name in ("start", "warm"):
        if run is None:
            raise TextEnvError(f"--against {name} names an earlier model of a run, so it needs --run.")
        opened = Run.open(run_around(Path(run)))
        return str(_warm_start_model(opened)) if name == "warm" else starting_model(opened, base_model)
    if name in task.policies:
        return ScriptedPlayer.of_task(task, name)
    if (folder := home / Path(name).expanduser()).is_dir():
        return str(model_in(folder))
    error = unknown("baseline", name, [*(["start", "warm"] if run else []), *task.policies])
    raise TextEnvError(f"{error} --against also accepts the folder of a run or a model.")


def _load(name: str, task: Task, settings: EvalSettings, display: Display) -> Player:
    from ..rollout.setup import load_model_player  # This imports torch, which other players do not need.

    display.say(f"Loading {display.path(Path(name))} ...", "dim")
    player, policy = load_model_player(name, task, settings)
    if not policy.fast:
        display.say(f"The padded path is used, because {policy.why_padded}.")
    return player
