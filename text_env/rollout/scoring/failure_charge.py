"""Charges an episode that the model failed to finish, so that failing never scores better than playing on.

An episode that stops early escapes the negative rewards that were still to come. It is charged the task's
worst case instead: the worst reward of a turn for each turn that it did not play, and the worst reward of an
ending. A task without negative rewards has no worst case, so its scores do not change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from ...errors import TextEnvError, users_code
from ...records.episode import Episode, Problem, Reward
from ...tasks.rewards.answers import BuiltinReward
from ...tasks.simulation import WorstCase, tool_names
from ...tasks.task import Task
from .judges.rubric import PREFIX

CHARGE = "unfinished"
"""The name of the reward component."""
_POLICY_PROBLEMS, _SHARE_WITH_COST = 4, 1 / 3
_CUT_OFF = "max_turns", "max_length", "timeout", "crash"

PolicyPlayer = Callable[[Task, list[Problem]], list[Episode]]
"""Plays every scripted policy of a task on some problems."""


class FailureCharge:
    """Charges the episodes of one task, in one training step or one evaluation.

    Unless the simulation declares its worst case, that is the worst that these episodes have met. If none of
    them was finished, `play_policies` shows what playing on costs. Nothing is kept from one step to the next,
    so a resumed run gives the same charges.
    """

    def __init__(self, task: Task, max_turns: int, play_policies: PolicyPlayer | None = None) -> None:
        self._task, self._max_turns, self._play_policies = task, max_turns, play_policies
        self._worst = WorstCase()
        self._best_done: float | None = None
        """The best final reward of an episode that the simulation itself has ended, if it has ended one."""
        self._turns_until_done = self._turns_with_cost = 0
        self._has_final_rewards = False
        self._cheapest_ending = -math.inf
        """The part of an ending's cost that even the best episode pays, and that no failure can save."""
        self.is_informed = False
        """Whether the worst case is declared, or rests on an episode that was finished."""

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Learn from episodes that have no charge yet what playing on costs."""
        episodes = [episode for episode in episodes if episode.score is not None]
        self._note(episodes)
        if not episodes or not self._play_policies:
            return
        play, self._play_policies = self._play_policies, None
        is_doubtful = all(self._may_have_failed(episode) for episode in episodes)
        # Reward functions may keep state from batch to batch, so they get no batch but the player's.
        if is_doubtful and self._task.policies and not self._task.reward_funcs and not self._declared:
            problems = list(dict.fromkeys(episode.problem for episode in episodes if episode.problem))
            self._note([e for e in play(self._task, problems[:_POLICY_PROBLEMS]) if e.score is not None])

    def apply(self, episodes: Sequence[Episode]) -> None:
        """Charge those of the observed episodes that failed."""
        episodes = [episode for episode in episodes if episode.score is not None]
        failed = list(filter(self._has_failed, episodes))
        worst = self._worst
        if not self.is_informed:  # The bills of the failures are then the only sign of what an ending costs.
            worst = _worse(worst, WorstCase(ending=min(map(_final_reward, failed), default=0.0)))
        for episode in failed:
            self._charge(episode, _worse(self._declared, WorstCase()) if self._declared else worst)

    @cached_property
    def _declared(self) -> WorstCase | None:
        """It is asked for only when it may be needed, because a simulation may have to work it out."""
        return declared_worst_case(self._task)

    def _note(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._has_final_rewards |= bool(_final_reward(episode))
            self._cheapest_ending = max(self._cheapest_ending, min(_ending_reward(episode), 0.0))
            if episode.end == "done":
                self._best_done = max(_final_reward(episode), self._best_done or 0.0)
                self._turns_until_done += len(episode.turns)
                self._turns_with_cost += sum(value < 0 for value in _turn_rewards(episode).values())
        for episode in episodes:
            has_failed = self._has_failed(episode)
            self.is_informed |= not has_failed or self._declared is not None
            ending = 0.0 if has_failed else _ending_reward(episode)
            self._worst = _worse(self._worst, WorstCase(_worst_turn(episode), ending))

    def _may_have_failed(self, episode: Episode) -> bool:
        """Whether an episode has failed, or would count as failed once more is known of the simulation."""
        return self._has_failed(episode) or (self._has_state and episode.end in ("answer", "max_turns"))

    @property
    def _has_state(self) -> bool:
        return self._task.simulation is not None and self._task.program is None

    def _has_failed(self, episode: Episode) -> bool:
        task = self._task
        if episode.end in ("done", "stopped"):
            return False
        if task.program:  # It has seen every reply, and has scored them unless a limit stopped it.
            return episode.end in _CUT_OFF
        if task.simulation is None:
            # A built-in reward is 0 without an answer, and `reward_funcs` score the text of any completion.
            is_priced = bool(task.reward_funcs) or isinstance(task.reward, BuiltinReward)
            return episode.end != "answer" and not (is_priced and not _worst_turn(episode))
        if episode.end == "answer":
            return self._gave_up(episode)
        if episode.end == "max_turns":  # The limit is the natural end of a simulation that has no other.
            return bool(self._wasted_turns(episode)) or _asks_for_answer(task)
        return True

    def _gave_up(self, episode: Episode) -> bool:
        """Whether an answer earned nothing, and only left the simulation. In a chat, any text can do so."""
        final, is_wanted = _final_reward(episode), _asks_for_answer(self._task)
        if final > 0 and (is_wanted or final > (self._best_done or 0.0)):
            return False
        if self._best_done is not None or (self._declared and not is_wanted):
            return True
        # Nothing else is known to end an episode, so an answer is the way to say that the work is done.
        if is_wanted or (episode.score or 0.0) > 0:
            return False
        return not self._has_final_rewards or len(self._wasted_turns(episode)) == len(episode.turns)

    def _wasted_turns(self, episode: Episode) -> list[int]:
        """Return the turns that neither ran a tool nor got a reward. Without tools, to speak is to play."""
        kind = self._task.simulation_class
        has_tools = bool(self._task.shared_tools or (tool_names(kind) if kind else self._task.tool_names))
        rewarded = _turn_rewards(episode)
        # Where the way to the goal costs at many steps, free calls are a way never to get there.
        has_step_costs = self._turns_with_cost > _SHARE_WITH_COST * self._turns_until_done
        has_stalled = episode.end == "max_turns" and has_step_costs
        return [
            index
            for index, turn in enumerate(episode.turns)
            if index not in rewarded
            and (has_stalled or ((turn.calls or has_tools) and all(call.error for call in turn.calls)))
        ]

    def _charge(self, episode: Episode, worst: WorstCase) -> None:
        wasted, left = self._wasted_turns(episode), max(self._max_turns - len(episode.turns), 0)
        rest, final = left * worst.turn, _final_reward(episode)
        # Only a simulation's final reward may be a bill for the turns so far, which grows by playing on.
        if self._has_state or final > worst.ending:
            # An episode that played to the limit has had its ending, if the simulation has no other.
            has_other_ending = self._best_done is not None or self._declared or _asks_for_answer(self._task)
            if not self._has_state or episode.end != "max_turns" or has_other_ending:
                rest += min(worst.ending - min(final, 0.0), 0.0)
            # The earlier an episode fails, the more it pays, so that even a failure gains by playing longer.
            at_stake = worst.ending if self._declared else min(worst.ending - self._cheapest_ending, 0.0)
            rest += at_stake * (left + len(wasted)) / max(self._max_turns, 1)
        # A wasted turn is charged where it happened, or a discount would make stalling cheap again.
        episode.rewards += [Reward(CHARGE, worst.turn, index) for index in wasted if worst.turn]
        episode.rewards += [Reward(CHARGE, rest)] if rest else []
        episode.share_score()


def declared_worst_case(task: Task) -> WorstCase | None:
    if (kind := task.simulation_class) is None:
        return None
    with users_code(f"{kind.__name__}.worst_case"):
        declared = kind.worst_case()
    if not isinstance(declared, WorstCase | None):
        raise TextEnvError(
            f"{kind.__name__}.worst_case must return a text_env.WorstCase or None, but gave {declared!r:.80}."
        )
    return declared


def own_rewards(episode: Episode) -> list[Reward]:
    """Return the rewards that the task's code gave. They depend on no judge and on no other episode."""
    return [r for r in episode.rewards if r.name != CHARGE and not r.name.startswith(PREFIX)]


def _worse(first: WorstCase, second: WorstCase) -> WorstCase:
    return WorstCase(min(first.turn, second.turn, 0.0), min(first.ending, second.ending, 0.0))


def _turn_rewards(episode: Episode) -> dict[int, float]:
    totals = defaultdict[int, float](float)
    for reward in own_rewards(episode):
        if reward.turn is not None:
            totals[reward.turn] += reward.value
    return dict(totals)


def _worst_turn(episode: Episode) -> float:
    """A turn that ends the episode is left out. It can happen only once, so it belongs to the ending."""
    last = len(episode.turns) - 1 if episode.end == "done" else None
    return min([0.0, *(value for turn, value in _turn_rewards(episode).items() if turn != last)])


def _final_reward(episode: Episode) -> float:
    """Components that cancel leave a rounding error, which must not count as a cost."""
    return round(sum(reward.value for reward in own_rewards(episode) if reward.turn is None), 12)


def _ending_reward(episode: Episode) -> float:
    last_turn = _turn_rewards(episode).get(len(episode.turns) - 1, 0.0) if episode.end == "done" else 0.0
    return last_turn + _final_reward(episode)


def _asks_for_answer(task: Task) -> bool:
    """Whether the task says that it scores an answer, or its `finish` reads `episode.answer`."""
    kind = task.simulation_class
    code = getattr(kind and kind.finish, "__code__", None)
    reads_answer = code is not None and "answer" in code.co_names
    return bool(task.answer_keyword or task.reward_funcs or task.needs_judge or reads_answer)
