"""Playing the calls of stored episodes against fresh simulations, to find out whether a task has changed."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from ..config.settings import PlaySettings
from ..errors import TextEnvError, warn
from ..records.episode import Episode, Reward
from ..rollout.characters.cast import StoredCast
from ..rollout.players.replay import ReplayPlayer
from ..rollout.runner import Runner
from ..rollout.scoring.failure_charge import CHARGE, own_rewards
from ..tasks.rewards.reward_funcs import TrainerState
from ..tasks.task import Task

_BY_CHANCE = "timeout", "crash"


def first_differences(
    task: Task, settings: PlaySettings, stored: Iterable[Episode], progress: TrainerState | None = None
) -> Iterator[str | None]:
    """Replay a step's episodes, and yield each one's first difference from its record.

    `reward_funcs` get them as a batch again. The judge is not asked again.
    """
    is_batched = any(member.reward_funcs for member in task.members.values())
    for batch in [list(stored)] if is_batched else ([episode] for episode in stored):
        for old, fresh in zip(batch, _replay(task, settings, batch, progress), strict=True):
            yield next(_differences(old, fresh), None)


def scores_have_changed(
    task: Task, settings: PlaySettings, episodes: Sequence[Episode], progress: TrainerState | None = None
) -> bool | None:
    """Return whether the same turns now meet other problems, or get other results or rewards.

    The result is None if that cannot be known, because the task fails or does not repeat its own results.
    """
    stored = [
        episode
        for episode in episodes
        if episode.score is not None
        and {episode.end, *(c.error for c in episode.calls)}.isdisjoint(_BY_CHANCE)
    ]
    if not all(task.find(episode) for episode in stored if episode.problem):
        return True
    try:
        first = _replay(task, settings, stored, progress)
        # Scores without a charge for failing cannot be compared with charged ones.
        if not task.rules.charged_failures and _has_charge(first) and not _has_charge(stored):
            return True
        differs = not all(map(_same_result, stored, first))
        second = _replay(task, settings, stored, progress) if differs else first
    except TextEnvError as error:
        warn(f"The stored episodes could not be replayed: {error}")
        return None
    return differs if all(map(_same_result, first, second)) else None


def _has_charge(episodes: Sequence[Episode]) -> bool:
    return any(CHARGE in episode.components for episode in episodes)


def _replay(
    task: Task, settings: PlaySettings, stored: Sequence[Episode], progress: TrainerState | None
) -> list[Episode]:
    runner = Runner.from_settings(task, settings, player := ReplayPlayer())
    player.stored = {runner.sampling_seed(0, index): episode for index, episode in enumerate(stored)}
    runner.cast = StoredCast(player.stored)
    # The stored turns decide the end.
    runner.settings = runner.settings.model_copy(update={"max_turns": sys.maxsize, "max_length": None})
    problems = [task.find(episode) or episode.problem for episode in stored if episode.problem]
    return list(runner.play(task, problems, 0, progress=progress))


def _same_result(first: Episode, second: Episode) -> bool:
    old, new = (sum(r.value for r in own_rewards(e)) for e in (first, second))
    seen = [
        (e.openings, [(turn.note, [call.result for call in turn.calls]) for turn in e.turns])
        for e in (first, second)
    ]
    return seen[0] == seen[1] and math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-9)


def _differences(stored: Episode, fresh: Episode) -> Iterator[str]:
    if stored.openings[:1] != fresh.openings[:1]:
        yield contrast("the text that opens context 1", stored.openings[0], fresh.openings[0])
    for index, (old_turn, new_turn) in enumerate(zip(stored.turns, fresh.turns, strict=False)):
        for old_call, new_call in zip(old_turn.calls, new_turn.calls, strict=False):
            if (old_call.result, old_call.error) != (new_call.result, new_call.error):
                yield contrast(
                    f"turn {index + 1}, the result of {old_call.name}({old_call.arguments!r:.200})",
                    old_call.result,
                    new_call.result,
                )
        if old_turn.note != new_turn.note:
            yield contrast(f"turn {index + 1}, what the simulation added", old_turn.note, new_turn.note)
        old_opening, new_opening = (e.openings[old_turn.context + 1 :][:1] for e in (stored, fresh))
        ends_context = all(turn.context != old_turn.context for turn in stored.turns[index + 1 :][:1])
        if ends_context and old_opening != new_opening:
            yield contrast(f"the text that opens context {old_turn.context + 2}", old_opening, new_opening)
        yield from _reward_differences(f"turn {index + 1}, the reward", stored, fresh, index)
    if (len(stored.turns), stored.end) != (len(fresh.turns), fresh.end):
        yield contrast("the end", *(f"{e.end} after {len(e.turns)} turns" for e in (stored, fresh)))
    yield from _reward_differences("the final reward", stored, fresh, None)


def _reward_differences(what: str, stored: Episode, fresh: Episode, turn: int | None) -> Iterator[str]:
    old_rewards, new_rewards = ([r for r in own_rewards(e) if r.turn == turn] for e in (stored, fresh))
    for old, new in zip_longest(old_rewards, new_rewards, fillvalue=Reward("", math.nan)):
        if old.name != new.name or not math.isclose(old.value, new.value, abs_tol=1e-12):
            yield contrast(what, *({r.name: r.value for r in side} for side in (old_rewards, new_rewards)))


def contrast(what: str, first: object, second: object, *, labels: tuple[str, str] = ("stored", "now")) -> str:
    """Show two values on labelled lines. Long values are shown from just before their first difference."""
    texts = repr(first), repr(second)
    index = next((index for index, pair in enumerate(zip_longest(*texts)) if pair[0] != pair[1]), 0)
    start, width = max(index - 60, 0), max(map(len, labels))
    excerpts = ("…" * bool(start) + text[start:][:200] + "…" * (len(text) > start + 200) for text in texts)
    lines = (f"  {label:>{width}}: {excerpt}" for label, excerpt in zip(labels, excerpts, strict=True))
    return "\n".join([f"{what}:", *lines])
