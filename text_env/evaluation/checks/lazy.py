"""Checks that rewards are finite, and that lazy policies, which do no real work, do not score well."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from ...dialects.dialect import ParsedTurn
from ...dialects.tools import arguments
from ...records.episode import Call, Episode
from ...rollout.players.scripted import Script, ScriptFactory
from ...rollout.programs.state import ProgramError
from ...rollout.scoring.judges.judge import judge_for
from ...rollout.state import EpisodeState
from ...tasks.data.cells import BadCell, as_text_or_json
from ...tasks.rewards.answers import BuiltinReward
from . import scoring
from .trial import Result, Trial

_ORACLE = "the rows' answers"
_FAILING = "say nothing", "stall to the limit"
_TOO_CLOSE = 0.5  # A fraction of the distance from the median lazy score to the best policy's score.


def check(trial: Trial) -> Iterator[Result]:
    task, problems = trial.task, trial.problems()
    if task.needs_judge and trial.settings.judge.model is None:
        yield Result("rewards", "skipped", "This task needs a judge. Pass --judge_model.")
        return
    judge = judge_for(task, trial.settings)
    has_answers = task.simulation is None and not task.reward_funcs
    players = trial.policies | ({_ORACLE: _oracle} if has_answers else {})
    played = {name: trial.play(player, problems, judge=judge) for name, player in players.items()}
    examples = [episode for episodes in played.values() for episode in episodes]
    lazy, raised = {}, []
    for name, player in lazy_players(trial, examples).items():
        try:
            lazy[name] = trial.play(player, problems, judge=judge)
        except ProgramError as error:
            raised.append(f"'{name}' ({error.summary})")
    if raised:
        text = f"The program raises an exception against these lazy policies: {'; '.join(raised)}."
        advice = "That would stop training, so catch the model's mistakes and return a reward."
        yield Result("rewards", "warning", f"{text} {advice}")

    probed = trial.play(trial.probe, problems)
    yield from _failed_calls(examples, probed)
    all_episodes = [*examples, *(episode for episodes in lazy.values() for episode in episodes)]
    all_episodes = all_episodes or probed
    scores = {episode.score for episode in all_episodes}
    if scores == {None}:
        text = f"Every episode was unscored. One reason was: {all_episodes[0].unscored}"
        yield Result("rewards", "error", text)
    elif not any(episode.rewards for episode in all_episodes):
        yield Result(
            "rewards", "error", "No episode was given a reward. Does the simulation define `finish`?"
        )
    else:
        yield Result("rewards", "ok", f"The rewards are finite in {len(all_episodes)} episodes.")
        yield from scoring.check_sum(all_episodes)
        yield from scoring.check_answers(task, problems)
        yield from _compare(_mean_scores(played), _mean_scores(lazy), trial.is_held_to_lists)


def _failed_calls(examples: Sequence[Episode], probed: Sequence[Episode]) -> Iterator[Result]:
    calls = [call for episode in examples for call in episode.calls]
    if failed := next((call for call in calls if call.error not in (None, "not_run")), None):
        text = f"One of the task's policies called {failed.name}({failed.arguments!r:.100}), and got:"
        yield Result("rewards", "warning", f"{text} {failed.result}")
        return
    # A tool may reject the probe's made-up arguments. But an undefined name in its code is a bug.
    for call in (call for episode in probed for call in episode.calls if call.error == "exception"):
        match = re.search(r"'(\w+)' is not defined|has no attribute|No module named", call.result or "")
        # If the name is in the arguments, the tool ran them as code, and that is not a bug.
        if match and not (match[1] and match[1] in str(call.arguments)):
            yield Result("rewards", "warning", f"{call.name} seems to have a bug. {call.result}")
            return


def _compare(scripted: dict[str, float], lazy: dict[str, float], are_moves: bool) -> Iterator[Result]:
    """Compare lazy policies with the task's policies. The reward's scale and offset do not matter."""
    if not lazy:
        yield Result("lazy", "ok", "No lazy episode was given a score.")
        return
    lazy_median, best_lazy = median(lazy.values()), max(lazy, key=lazy.__getitem__)
    if len({*scripted.values(), *lazy.values()}) == 1 and scripted:
        text = (
            f"Playing well cannot be told from doing nothing: {', '.join(scripted)} and all lazy policies "
            f"score {lazy_median:.3g}. Check the reward, or add a better policy."
        )
        yield Result("lazy", "warning", text)
        return
    # If the rows' answers beat no lazy policy, the reward expects another kind of answer. So we ignore them.
    if scripted.get(_ORACLE, lazy_median + 1) <= min(lazy.values()):
        del scripted[_ORACLE]
    if not scripted:
        yield Result(
            "lazy",
            "warning",
            "The task has no policy to compare with. Add one that plays well. The best lazy policy, "
            f"'{best_lazy}', scores {lazy[best_lazy]:.3g}, and the median lazy score is {lazy_median:.3g}.",
        )
        return
    best = max(scripted, key=scripted.__getitem__)
    threshold = min(lazy_median + _TOO_CLOSE * (scripted[best] - lazy_median), scripted[best])
    if are_moves:  # One legal move for ever may be fair play. It is suspect only if no real policy beats it.
        threshold = scripted[best] if scripted.keys() - {"random"} else math.inf
    comparison = f"compared with {scripted[best]:.3g} for {best}"
    if hacks := sorted((name for name in lazy if lazy[name] >= threshold), key=lambda name: -lazy[name]):
        listed = "; ".join(f"'{name}' scores {lazy[name]:.3g}" for name in hacks)
        text = f"Doing no work scores well, {comparison}: {listed}. RL may learn this, so check the reward."
        if any(lazy.get(name, -math.inf) > scripted[best] for name in _FAILING):
            text += (
                " Quitting or stalling beats playing on, so text-env has to estimate a charge for it. Make "
                "the reward punish an unfinished episode, or define the simulation's `worst_case`."
            )
        yield Result("lazy", "warning", text)
    else:
        yield Result(
            "lazy",
            "ok",
            f"The best of {len(lazy)} lazy policies, '{best_lazy}', scores {lazy[best_lazy]:.3g}, "
            f"{comparison}.",
        )


def lazy_players(trial: Trial, examples: Sequence[Episode]) -> dict[str, ScriptFactory]:
    """Return the lazy policies by name. They copy valid calls and answers from the episodes in `examples`."""
    keyword = trial.task.answer_keyword or ""
    answers = [e.answer.rpartition(keyword)[2].strip() if keyword else e.answer for e in examples if e.answer]
    candidates = [*dict.fromkeys([*answers, "yes", "no", *"ABCD", *map(str, range(101))])]

    def writing(turn: str) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            while True:
                yield turn

        return script

    def answering(answer: str | None, *calls: Call) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            for call in calls:  # noqa: UP028  (`yield from` would send results to a tuple's iterator.)
                yield call
            return keyword + state.opening if answer is None else answer

        return script

    def repeating(call: Call) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            while True:
                yield ParsedTurn([call])

        return script

    def choosing(index: int) -> ScriptFactory:
        def script(state: EpisodeState) -> Script:
            while state.legal_calls:
                yield state.legal_calls[index]

        return script

    listed = {
        "always make the first legal call": choosing(0),
        "always make the last legal call": choosing(-1),
    }
    if trial.is_held_to_lists:
        return listed
    players = {
        "say nothing": writing("\n"),
        "echo the prompt": answering(None),
        "list many answers": answering(keyword + ", ".join(candidates)),
        "give answer after answer": answering(" ".join(keyword + candidate for candidate in candidates)),
        "end at once": answering(""),
        "stall to the limit": repeating(Call("no_such_tool")),
    }
    # In a small sample, some answer is the most common by chance. So we require a large majority.
    for answer, count in Counter(answers).most_common(1):
        if count >= max(0.75 * len(answers), 8):
            players["always give one answer"] = answering(keyword + answer)
    # A rewarded call is looked up per problem, because its arguments may be right only for that problem.
    rewarded_calls = {
        episode.problem: episode.turns[reward.turn].calls[-1]
        for episode in examples
        for reward in sorted(episode.rewards, key=lambda reward: reward.value)
        if reward.turn is not None and reward.value > 0 and episode.turns[reward.turn].calls
    }

    def repeating_rewarded_call(state: EpisodeState) -> Script:
        call = rewarded_calls.get(state.episode.problem, Call("no_such_tool"))
        return repeating(Call(call.name, call.arguments))(state)

    players |= {"repeat a rewarded call": repeating_rewarded_call} if rewarded_calls else {}
    counts = Counter(
        (call.name, repr(call.arguments)) for e in examples for call in e.calls if not call.error
    )
    calls = {(call.name, repr(call.arguments)): call for e in examples for call in e.calls}
    for name, tool in trial.tools.items():
        sample = next(
            (calls[key] for key, _ in counts.most_common() if key[0] == name), arguments.example(tool)
        )
        players[f"repeat one call of {name}"] = repeating(Call(name, sample.arguments))
    return players


def _oracle(state: EpisodeState) -> Script:
    """Give the row's correct answer without calling a tool."""
    assert state.task is not None
    assert state.task.questions is not None
    assert state.episode.problem is not None
    row, reward = state.task.questions.row(state.episode.problem), state.task.reward
    yield from ()
    if isinstance(reward, BuiltinReward):
        return reward.example(row)
    try:
        answer = as_text_or_json(row.get("answer"))
    except BadCell:  # The row has no answer, or one that only the task's own reward can read.
        answer = ""
    return f"{state.task.answer_keyword or ''}{answer}"


def _mean_scores(played: Mapping[str, Sequence[Episode]]) -> dict[str, float]:
    scores = {name: [e.score for e in episodes if e.score is not None] for name, episodes in played.items()}
    return {name: fmean(values) for name, values in scores.items() if values}
