"""The checks that need a model: whether episodes fit its context window, and whether its rewards vary."""

from collections.abc import Iterator

from ...errors import TextEnvError
from ...models.pictures.processor import ReadsOnlyText
from ...rollout.players.scripted import ScriptedPlayer
from ...rollout.runner import Runner
from ...rollout.scoring.judges.judge import judge_for
from ..statistics import Tally
from .trial import Result, Trial

_GROUP_SIZE = 4


def check_window(trial: Trial) -> Iterator[Result]:
    try:
        yield from _check_window(trial)
    except ReadsOnlyText:
        if trial.has_model:
            raise
        yield Result("window", "skipped", "The task shows pictures. Pass a model that can see them.")


def _check_window(trial: Trial) -> Iterator[Result]:
    from ...models.loading.source import ModelSource
    from ...models.policy import window_of
    from ...rollout.setup import check_prompts

    task, settings = trial.task, trial.settings
    try:
        source = ModelSource.open(settings.model.name_or_path, settings.model.trust_remote_code)
    except TextEnvError as error:
        if trial.has_model:
            raise
        yield Result("window", "skipped", str(error))
        return
    longest_prompt, faults = check_prompts(source, task, settings), []
    for name in task.policies:
        player = ScriptedPlayer.of_task(
            task, name, tokenizer=source.tokenizer, context_window=window_of(source.config)
        )
        runner = Runner.from_settings(task, settings, player, cast=trial.cast)
        episodes = list(runner.play(task, trial.problems(count=2), 0))
        turn_tokens = max(
            (len(s.token_ids) for episode in episodes for s in episode.model_segments), default=0
        )
        if turn_tokens > (limit := settings.sampling.max_new_tokens):
            faults.append(f"A turn of {name} has {turn_tokens} tokens, but --max_new_tokens is {limit}.")
        elif any(episode.end == "max_length" for episode in episodes):
            context_limit = player.context_limit(settings.rollout.max_length)
            faults.append(f"An episode of {name} reaches the context limit of {context_limit} tokens.")
    model_name = source.name if trial.has_model else f"the default model, {source.name}"
    if faults:
        yield Result("window", "warning", f"{faults[0]} A model could not imitate this policy.")
    else:
        text = f"The longest prompt tried has {longest_prompt} tokens, and fits {model_name}."
        yield Result("window", "ok", text)


def check_learning(trial: Trial) -> Iterator[Result]:
    from ...algorithms.grpo import varies
    from ...rollout.setup import load_model_player

    task, settings = trial.task, trial.settings
    if not trial.has_model:
        yield Result(
            "learning", "skipped", "Pass --model_name_or_path to see whether a model's rewards vary."
        )
        return
    player, _ = load_model_player(settings.model.name_or_path, task, settings)
    runner = Runner.from_settings(task, settings, player, judge_for(task, settings))
    problems = trial.problems(count=max(trial.episodes // 2, 1))
    repeated = [problem for problem in problems for _ in range(_GROUP_SIZE)]
    episodes = list(runner.play(task, repeated, "check"))
    mean = Tally.of(episodes).summary()["mean"]
    varied = sum(varies([e for e in episodes if e.problem == p and e.score is not None]) for p in problems)
    text = (
        f"Rewards vary on {varied} of {len(problems)} problems, each played {_GROUP_SIZE} times. "
        f"The mean reward is {mean:.3g}."
    )
    if varied >= len(problems) / 4:
        yield Result("learning", "ok", text)
        return
    warm_start = (
        f"--warm_start {'|'.join(task.policies)}"
        if task.policies
        else "a --warm_start from a scripted policy"
    )
    advice = (
        f"If the model always fails, try {warm_start}, or a worked example in the prompt. "
        "If it always succeeds, use harder problems."
    )
    yield Result("learning", "warning", f"{text} RL would have little to learn from. {advice}")
