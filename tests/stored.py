"""Run folders written by hand, with no model."""

from text_env import Call, Episode, Segment, TextHistory, Turn
from text_env.evaluation.statistics import Tally
from text_env.records.episode import Problem, Reward
from text_env.runs.entries import step_name
from text_env.runs.writer import RunWriter

PROMPT = "Rule one.\nRule two.\nRule three.\n"
HOSTILE = "[/bold] [link=x]y \x1b[2J\x1b]0;t\x07 "
HOSTILE += "</script><script>window.hacked=1</script><img src=x> שלום \u202e! @data@ $a$"
HEALTHY = {
    "reward/std": 0.4,
    "entropy": 1.0,
    "kl/step": 0.01,
    "replay_gap": 1e-6,
    "tokens/model": 5,
}


def episode(score=1.0, seed=0, end="answer", error=None, result="4", tool="add"):
    """Its model's tokens are `Call`, ` add`, a parrot split in two, and ` done`."""
    numbers = [-0.1, -2.0, -1.0, -0.5], [0.1, 0.2, 0.2, 0.4], [1.5, -0.75, 0.0, 0.5], [0.0, 0.3, 0.1, 0.1]
    segments = [
        Segment("prompt", f"{PROMPT}Question {seed}?", [1]),
        Segment("model", "Call add🦜", [2, 3, 4, 5], ["Call", " add", "", "🦜"], *numbers),
        Segment("tool", result, [6]),
        Segment("forced", "</think>", [7], ["</think>"]),
        Segment("model", " done", [8], [" done"], [-0.2], [0.5], [0.25], [0.0]),
    ]
    turns = [Turn(0, 1, "Call add🦜", [Call(tool, "2+2", result, error)]), Turn(0, 4, " done")]
    rewards = [Reward("style", 0.0, 0), Reward("right", score)]
    made = Episode([TextHistory.from_segments(segments)], Problem("train", seed), turns, rewards, end=end)
    made.notes["judge"] = f"Because of {result}"
    return made


def writer(run):
    made = RunWriter(run.path)
    made.close()
    return made


def add_step(run, step, episodes=None, **metrics):
    episodes = episodes or [episode(number % 2, 10 * step + number) for number in range(4)]
    writer(run).add_episodes(step_name(step), episodes)
    metrics["episodes"] = len(episodes)
    writer(run).add_metrics({"step": step, "reward/mean": 0.2 + step / 50} | HEALTHY | metrics)


def empty(path, **config):
    settings = {
        "task": "sums",
        "model_name_or_path": "tiny",
        "algorithm": "ppo",
        "max_steps": 20,
        "tools": ["add"],
    }
    made = RunWriter.create(str(path), "", settings | config)
    made.close()
    return made.run


def finished(path):
    """Step 2 has the worst episode, and the hostile text; step 3 was validated."""
    run = empty(path)
    writer(run).add_episodes("before", [episode(1, 0), episode(0, 1, result="Lost.")])
    add_step(run, 1)
    add_step(run, 2, [episode(0.5, 20), episode(-1, 21, "max_turns", "exception", HOSTILE), episode(2, 22)])
    add_step(run, 3, **{"validation/mean": 0.5, "validation/low": 0.3, "validation/high": 0.7})
    writer(run).add_episodes(step_name(3, "validation"), [episode(0.5, 3)])
    writer(run).add_episodes("after", [episode(1, 0), episode(1, 1, result="Found.")])
    return summarised(run)


def summarised(run):
    tallies = {
        name: Tally.of(run.episodes(name)) for name in ("before", "warm", "after") if name in run.names
    }
    summary = {"steps": len(run.metrics)} | {name: tally.summary() for name, tally in tallies.items()}
    for key, name in ("difference", "before"), ("rl_difference", "warm"):
        if name in tallies:
            summary[key] = tallies["after"].difference(tallies[name])
    writer(run).write_summary(summary | ({"warm_start": {}} if "warm" in tallies else {}))
    return run


def evaluated(path, steps=6, **scores):
    """A healthy, finished run. `scores` has a list for `before`, for `after` and perhaps for `warm`."""
    run = empty(path)
    for step in range(1, steps + 1):
        add_step(run, step)
    for name, values in scores.items():
        writer(run).add_episodes(name, [episode(score, seed) for seed, score in enumerate(values)])
    return summarised(run)


def with_wider_logprobs(path):
    """Before training, the least likely token has a log-probability of -8. After training, it has -2."""
    run = evaluated(path, before=[0, 0], after=[1, 1])
    run.file("before").write_text(run.file("before").read_text().replace("-2.0,", "-8.0,"))
    return run


def seeds(folder, algorithm, *scores, **config):
    """Finished runs that differ only in their seed, and have these held-out scores."""
    runs = []
    for seed, score in enumerate(scores):
        runs.append(run := empty(folder / f"{algorithm}-{seed}", algorithm=algorithm, seed=seed, **config))
        for step in 1, 2, 3:
            add_step(run, step, **{"reward/mean": score * step / 3})
        writer(run).add_episodes("after", [episode(score, problem) for problem in range(4)])
        writer(run).write_summary({"steps": 3, "after": {"mean": score}})
    return runs
