"""Detects likely problems in a run. The checks look at its late steps, and compare them with early ones."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from ..formatting import counted
from . import replay_gap
from .entries import step_of
from .evidence import (
    MIN_SPAN,
    PHASE,
    Evidence,
    Finding,
    Lines,
    RunReader,
    mean_of,
    mean_reward,
    numbers_of,
    significant_change,
)

_CUT_OFF = {"max_new_tokens": "--max_new_tokens", "max_turns": "--max_turns", "max_length": "--max_length"}
_MANY_TURNS, _LEAST_EXPLAINED = 4, 0.05
_LARGE_KL = 0.5  # nats per token. A healthy update stays below a tenth of this.
# These findings may follow from one large update. Those without words would only repeat what is said of it.
_SYMPTOMS = {
    **dict.fromkeys(("reward_falls", "kl_runaway"), ""),
    **dict.fromkeys(("held_out_falls", "no_gain", "validation_falls"), "the held-out scores"),
    **dict.fromkeys(("equal_rewards", "equal_groups"), "the equal rewards"),
    "entropy_collapse": "the low entropy",
    "critic_explains_nothing": "the useless critic",
    "cut_off": "the episodes that are cut off",
    "tool_fails": "the failed calls",
    "tool_unused": "the unused tools",
}


def find(run: RunReader) -> list[Finding]:
    evidence = Evidence(run)
    learning_checks = (
        _equal_rewards,
        _equal_groups,
        _falling_reward,
        _entropy_collapse,
        _kl_divergence,
        _useless_critic,
        _falling_validation,
        _falling_metrics,
    )
    checks = *learning_checks, _missing_steps, _replay_gap, _dropped_work, _cut_off, _tool_problems
    in_steps = [finding for check in checks for finding in check(evidence)] if evidence.lines else []
    found = [*_missing_gains(run), *in_steps]
    return _with_cause(evidence, found) if evidence.lines else found


def _with_cause(evidence: Evidence, found: list[Finding]) -> list[Finding]:
    """If the run never recovered from one large update, report that update in place of its symptoms."""
    lines = evidence.lines
    # A step's episodes are played before its update.
    spans = {
        index: (
            lines[max(index + 1 - MIN_SPAN, 0) : index + 1],
            lines[max(index + 1, len(lines) - len(evidence.late)) :],
        )
        for index, line in enumerate(lines[:-1])
        if (line.get("kl/step") or 0) > _LARGE_KL
    }
    falls = {
        i: fall for i, (early, late) in spans.items() if (fall := mean_reward(early) - mean_reward(late)) > 0
    }
    if not falls:
        return found
    before, after = spans[index := max(falls, key=falls.__getitem__)]
    symptoms = _SYMPTOMS.keys() - _already_there(before, after)
    seen = list(dict.fromkeys(_SYMPTOMS[finding.kind] for finding in found if finding.kind in symptoms))
    if not (falls[index] > mean_of(before, "reward/std") / 2 or any(seen)):
        return found
    text = (
        f"The update of step {lines[index]['step']} moved the policy by a KL of "
        f"{lines[index]['kl/step']:.3g} nats per token, and the run did not recover. The reward was "
        f"{mean_reward(before):.3g} before it, and is {mean_reward(after):.3g} now. "
    )
    text += f"That probably also explains {', '.join(filter(None, seen))}. " * any(seen)
    advice = "Lower --learning_rate" + " or --ppo_epochs" * (evidence.config.get("ppo_epochs", 1) > 1)
    cause = Finding("collapse", f"{text}{advice}.", evidence.entries(lines[index + 1 : index + 2])[:3])
    return [cause, *(finding for finding in found if finding.kind not in symptoms)]


def _already_there(before: Lines, after: Lines) -> set[str]:
    """Return the symptoms that the steps before an update had too."""
    calls, cut_off = (
        mean_of(before, "tool/calls"),
        sum(sum(numbers_of(before, f"ends/{end}")) for end in _CUT_OFF),
    )
    had = {
        "tool_fails": 2 * mean_of(before, "tool/errors") > calls,
        "tool_unused": calls <= 2 * mean_of(after, "tool/calls"),
        "cut_off": 2 * cut_off > sum(numbers_of(before, "episodes")),
    }
    return {kind for kind, was_there in had.items() if was_there}


def unchecked(run: RunReader) -> str | None:
    lines, reasons = Evidence(run).lines, []
    if len(lines) < 2 * MIN_SPAN:
        where = "its last phase has" if lines and lines[-1].get(PHASE) else "it has"
        reasons.append(f"a trend needs {2 * MIN_SPAN} steps, and {where} {len(lines)}")
    if not any(gain.interval for gain in run.gains()):
        reasons.append(
            "a gain needs two or more held-out problems that are the same before and after training"
        )
    return f"There is too little data to judge this run fully: {'; '.join(reasons)}." if reasons else None


def _missing_gains(run: RunReader) -> Iterator[Finding]:
    for gain in run.gains():
        if gain.outcome == "rise" or gain.interval is None:
            continue
        ranked = sorted(gain.pairs, key=lambda pair: (pair[1].score or 0) - (pair[0].score or 0))
        worse = [after for before, after in ranked[:3] if (after.score or 0) < (before.score or 0)]
        if gain.outcome == "fall":
            keep_best = "" if _keeps_best(run.config) else ", or --eval_steps with --load_best_model_at_end"
            kind, advice = "held_out_falls", f"Try a lower --learning_rate{keep_best}."
        else:
            kind, advice = "no_gain", "Train for longer, or compare on more problems with text-env eval."
        yield Finding(kind, f"{gain} {advice}", worse, gain.baseline)


def _keeps_best(config: Mapping[str, Any]) -> bool:
    return bool(config.get("load_best_model_at_end"))


def _missing_steps(evidence: Evidence) -> Iterator[Finding]:
    # The latest steps of a live run may be between their episodes and their metrics.
    stored = [
        int(step_of(name))
        for name in evidence.run.names
        if name.startswith("step-") and step_of(name) < math.inf
    ]
    if missing := sorted(set(stored[:-1]) - evidence.steps):
        text = f"metrics.jsonl is damaged: it lacks {len(missing)} of the steps, from step {missing[0]} on."
        yield Finding("missing_steps", text, [])


def _equal_rewards(evidence: Evidence) -> Iterator[Finding]:
    """Report rewards that never vary, unless the model has learnt to succeed in every episode."""
    scored = [
        line for line in evidence.late if line.get("reward/mean") is not None and line.get("episodes") != 1
    ]
    if not scored or evidence.learns_without_rewards:
        return
    mean = mean_of(scored, "reward/mean")
    flat = all(
        line.get("reward/std") == 0 or line.get("groups/equal", 0) == line.get("groups") for line in scored
    )
    if "groups" not in scored[0]:
        # PPO also compares steps with each other. With a discount, it prefers a reward that comes sooner.
        flat &= all(math.isclose(line["reward/mean"], mean) for line in scored)
        flat &= not mean or (evidence.config.get("turn_gamma") or evidence.config.get("gamma", 1)) == 1
    if flat and (mean <= mean_of(evidence.lines[:1], "reward/mean") or mean < evidence.early_best):
        within = "Within each group, all" if "groups" in scored[0] else "All"
        yield evidence.finding(
            "equal_rewards",
            f"{within} rewards were equal in {evidence.late_steps} (mean {mean:.3g}), so there was nothing "
            f"to learn from. If the model always fails, try {evidence.warm_start_advice}, or a worked "
            "example in the prompt. If it always succeeds, use harder problems.",
        )


def _equal_groups(evidence: Evidence) -> Iterator[Finding]:
    """Report equal groups while rewards still differ between problems, so some may be unsolved."""
    share = mean_of(evidence.late, "groups/equal") / mean_of(evidence.late, "groups")
    problems_differ = all(line.get("reward/std") for line in evidence.late)
    if 0.85 < share < 1 and problems_differ and not evidence.learns_without_rewards:
        yield evidence.finding(
            "equal_groups",
            f"In {evidence.late_steps}, {share:.0%} of the groups had equal rewards, so the model learnt "
            "little. If a higher reward is possible, the model has stopped exploring. Lower --learning_rate, "
            f"or {evidence.kl_advice}.",
        )


def _falling_reward(evidence: Evidence) -> Iterator[Finding]:
    size = len(evidence.late)
    spans = [
        evidence.lines[start : start + size] for start in range(0, len(evidence.lines) - 2 * size + 1, size)
    ]
    peak = max((span for span in spans if numbers_of(span, "reward/mean")), key=mean_reward, default=[])
    # The fall must exceed the rewards' standard deviation, because the best of many spans is biased upwards.
    if significant_change(peak, evidence.late, "reward/mean") < -mean_of(peak, "reward/std"):
        yield evidence.finding(
            "reward_falls",
            f"The reward fell from {mean_reward(peak):.3g} around step {peak[size // 2]['step']} to "
            f"{mean_reward(evidence.late):.3g} in {evidence.late_steps}. Try a lower --learning_rate.",
        )


def _dropped_work(evidence: Evidence) -> Iterator[Finding]:
    unscored, total = evidence.count("unscored", lambda e: e.score is None), evidence.count("episodes", bool)
    if 2 * unscored > total:
        text = f"{unscored} of the last {total} episodes were unscored and not trained on."
        yield evidence.finding(
            "unscored", f"{text} Each one records the reason.", lambda entry: entry.score is None
        )
    if skipped := sum(numbers_of(evidence.late, "skipped_updates")):
        text = f"Non-finite gradients cost {counted(round(skipped), 'update')} in {evidence.late_steps}."
        yield evidence.finding("skipped_updates", f"{text} Try a lower --learning_rate.")


def _entropy_collapse(evidence: Evidence) -> Iterator[Finding]:
    """Report a fall in entropy only if the reward is still low. Entropy also falls as a task is mastered."""
    before, now = mean_of(evidence.early, "entropy"), mean_of(evidence.late, "entropy")
    if now < before / 10:
        start, reward, best = mean_reward(evidence.early), mean_reward(evidence.late), evidence.early_best
        if reward < (start + best) / 2:
            yield evidence.finding(
                "entropy_collapse",
                f"Entropy fell from {before:.3g} to {now:.3g} nats per token, so the model has stopped "
                f"exploring. Its reward is {reward:.3g}, although early episodes reached {best:.3g}. Lower "
                f"--learning_rate, or {evidence.kl_advice}.",
            )


def _kl_divergence(evidence: Evidence) -> Iterator[Finding]:
    reference_kl, step_kl = mean_of(evidence.late, "kl/reference"), mean_of(evidence.late, "kl/step")
    middle = evidence.lines[max(len(evidence.lines) // 2 - len(evidence.late), 0) :][: len(evidence.late)]
    target = evidence.config.get("kl_target")
    limit = (
        3 * target if target else mean_of(evidence.late, "tokens/model")
    )  # The default is 1 nat per token.
    if reference_kl > limit and reference_kl > 1.5 * mean_of(middle, "kl/reference"):
        text = f"The KL from the reference model is {reference_kl:.3g} nats per episode, and is still rising."
        yield evidence.finding("kl_runaway", f"{text} Raise --kl_coef, or lower --learning_rate.")
    elif step_kl > 0.2:
        text = (
            f"In {evidence.late_steps}, each update moved the policy by a KL of {step_kl:.2g} nats per token."
        )
        yield evidence.finding("kl_runaway", f"{text} Lower --learning_rate or --ppo_epochs.")


def _useless_critic(evidence: Evidence) -> Iterator[Finding]:
    """Report a critic that explains nothing, where episodes have enough turns for it to matter."""
    explained, config = mean_of(evidence.late, "explained_variance"), evidence.config
    turns = mean_of(evidence.late, "turns") / mean_of(evidence.late, "episodes")
    is_by_turn = config.get("turn_gamma") is not None
    matters = (is_by_turn and turns > 1) or config.get("lam", 1) < 1 or turns >= _MANY_TURNS
    # Once nearly every episode succeeds, only rare slips are left, and no critic can foresee those.
    is_settled = (
        mean_of(evidence.late, "reward/std") < max(numbers_of(evidence.lines, "reward/std"), default=0) / 2
    )
    if explained < _LEAST_EXPLAINED and matters and not is_settled and len(evidence.lines) >= 2 * MIN_SPAN:
        advice = "Check that each context shows the state, or raise --turn_lam to rely on the critic less."
        yield evidence.finding(
            "critic_explains_nothing",
            f"The critic's explained variance was {explained:.2f} in {evidence.late_steps}, so it cannot "
            f"tell which turns earned the reward. {advice if is_by_turn else 'Try --turn_gamma 0.98.'}",
        )


def _replay_gap(evidence: Evidence) -> Iterator[Finding]:
    if found := replay_gap.excess(evidence.config, evidence.lines):
        metric, limit, line = found
        yield Finding(
            "replay_gap",
            f"{metric} reached {line[metric]:.2g} at step {line['step']}, which is above {limit:g}. The "
            "update's log-probabilities differ from those at sampling. Try --fast_path false, and float32 "
            "throughout.",
            evidence.entries([line])[:3],
        )


def _cut_off(evidence: Evidence) -> Iterator[Finding]:
    def count(end: str) -> int:
        return evidence.count(f"ends/{end}", lambda entry: entry.end == end)

    cut_off, total = sum(map(count, _CUT_OFF)), evidence.count("episodes", bool)
    if 2 * cut_off > total:
        end = max(_CUT_OFF, key=count)
        yield evidence.finding(
            "cut_off",
            f"{cut_off / total:.0%} of recent episodes were cut off, most often by "
            f"{end}. Raise {_CUT_OFF[end]} if they were making progress towards an answer.",
            lambda entry: entry.end == end,
        )


def _tool_problems(evidence: Evidence) -> Iterator[Finding]:
    calls, failures, tools = Counter[str](), Counter[str](), evidence.config.get("tools") or []
    for (name, error), count in chain.from_iterable(entry.calls for entry in evidence.recent):
        calls[name] += count * (error != "not_run")
        failures[name] += count * (error not in (None, "not_run"))
    for name in tools:
        if calls[name] >= 5 and 2 * failures[name] > calls[name]:
            yield evidence.finding(
                "tool_fails",
                f"{name} failed in {failures[name]} of its {calls[name]} recent calls. Its errors show "
                "whether the tool is broken, or the model does not know how to call it.",
                lambda entry, name=name: any(tool == name and error for (tool, error), _ in entry.calls),  # type: ignore[misc]
            )
    # A program may offer tools that the run did not know of when it began.
    invalid = sum(count for name, count in failures.items() if name not in tools)
    if 2 * invalid > calls.total() >= 5 and tools:
        text = f"{invalid} of {calls.total()} recent calls were malformed or named no tool of the task."
        yield evidence.finding(
            "tool_fails",
            f"{text} Try {evidence.warm_start_advice}, or another --dialect.",
            lambda e: e.errors,
        )
    unused = [name for name in tools if not calls[name]]
    if unused and evidence.recent and not evidence.is_sampled:
        yield evidence.finding(
            "tool_unused",
            f"None of the last {len(evidence.recent)} episodes called {', '.join(unused)}. RL cannot reward "
            "what the model never tries. If the task needs such calls, show them in the prompt, or try "
            f"{evidence.warm_start_advice}.",
        )


def _falling_validation(evidence: Evidence) -> Iterator[Finding]:
    validated = [
        index for index, line in enumerate(evidence.lines) if line.get("validation/high") is not None
    ]
    if not validated:
        return
    peak = max(validated, key=lambda index: evidence.lines[index]["validation/mean"])
    best, last = evidence.lines[peak], evidence.lines[validated[-1]]
    at_peak = evidence.lines[max(peak + 1 - len(evidence.late), 0) : peak + 1]
    # The best of many noisy scores is biased upwards, so the confidence intervals must not overlap.
    if last["validation/high"] >= best["validation/low"]:
        return
    fall = (
        f"validation score fell from {best['validation/mean']:.3g} at step {best['step']} to "
        f"{last['validation/mean']:.3g} at step {last['step']}."
    )
    text = f"The {fall} Try a lower --learning_rate."
    if significant_change(at_peak, evidence.late, "reward/mean") > 0:
        text = (
            f"The training reward rose while the {fall} The model may be memorising its training problems. "
            "Use more problems."
        )
    text += "" if _keeps_best(evidence.config) else " An earlier checkpoint is better than the last."
    worst = sorted(evidence.entries([last], "validation"), key=lambda e: e.score or 0)
    yield Finding("validation_falls", text, worst[:3])


def _falling_metrics(evidence: Evidence) -> Iterator[Finding]:
    if significant_change(evidence.early, evidence.late, "reward/mean") <= 0:
        return
    best = sorted(evidence.recent, key=lambda entry: -(entry.score or 0))[:3]
    for key in dict.fromkeys(key for line in evidence.early for key in line if key.startswith("metrics/")):
        before = mean_of(evidence.early, key)
        if significant_change(evidence.early, evidence.late, key) < -abs(before) / 10:
            yield Finding(
                "metric_falls",
                f"The reward rose while the metric {key.removeprefix('metrics/')} fell from {before:.5g} to "
                f"{mean_of(evidence.late, key):.5g}. If higher is better, this may be reward hacking.",
                best,
            )
