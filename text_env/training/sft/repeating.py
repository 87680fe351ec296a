"""Repeats stored episodes in the run's dialect, as the demonstrations of a warm start."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...dialects.chat_log import Unwritable, append_turn
from ...dialects.dialect import ParsedTurn, Tools
from ...records.episode import Call, Episode, Reward, Turn
from ...records.history import TextHistory
from ...rollout.characters.cast import StoredCast
from ...rollout.players.player import Stop
from ...rollout.players.scripted import Script, ScriptFactory
from ...rollout.runner import Runner
from ...rollout.scoring.failure_charge import own_rewards
from ...rollout.scoring.judges.rubric import PREFIX
from ...rollout.state import EpisodeState
from ...tasks.task import Task

TOO_LONG = "do not fit the context (see --max_length)"
_SCORES_LOWER = "score lower than when they were stored (is this their task, with their options?)"
_OTHER_PROBLEM = "now begin with another problem (is this their task, with their options?)"
_OTHER_REQUESTS = "get other requests from the program than when they were stored"
_MISTAKES = ("malformed", "unknown_tool", "bad_arguments", "not_run")


class Repeater:
    """Plays each episode's turns again, which shows whether they still solve their problem.

    A turn is never paired with an observation that it did not respond to. If a task responds differently,
    as a simulated user does, the demonstration is written from the stored observations.
    """

    def __init__(self, task: Task, runner_for: Callable[[ScriptFactory], Runner]) -> None:
        self._task, self._runner = task, runner_for(self._script)
        self._dialect, self._codec = self._runner.dialect, self._runner.codec
        self._limit = self._runner.loop.max_length
        # Several stored episodes may share a problem, so an episode is recognised by its sampling seed.
        self._stored: dict[int | None, Episode] = {}
        self._runner.cast = StoredCast(self._stored)
        self._tools: dict[int, Tools] = {}
        self._random_tasks: set[Task] = set()

    def repeat(self, episodes: Sequence[Episode], key: str) -> Iterator[Episode | str]:
        """Yield each demonstration, or a clause that says why it cannot be used."""
        for stored, fresh in zip(episodes, self._play(episodes, key), strict=True):
            yield self._demonstration(stored, fresh)

    def _play(self, episodes: Sequence[Episode], key: str) -> Iterator[Episode]:
        self._stored |= {self._runner.sampling_seed(key, index): e for index, e in enumerate(episodes)}
        return self._runner.play(self._task, [e.problem for e in episodes if e.problem], key)

    def _script(self, state: EpisodeState) -> Script:
        stored = self._stored[state.seed]
        # A program's tools come with each request, and its episodes are never written from the record.
        self._tools[id(stored)] = {name: replace(tool, function=print) for name, tool in state.tools.items()}
        if not self._has_markers(stored):
            for _, move in _moves(stored):
                if move:
                    yield replace(move, calls=[Call(call.name, call.arguments) for call in move.calls])
        yield Stop()

    def _has_markers(self, episode: Episode) -> bool:
        texts = (str(call.arguments) for call in episode.calls if call.error not in _MISTAKES)
        return any(self._codec.quote(t) != t or any(m in t for m in self._dialect.reserved) for t in texts)

    def _demonstration(self, stored: Episode, fresh: Episode) -> Episode | str:
        assert stored.problem is not None
        if self._has_markers(stored):
            return str(Unwritable())
        if fresh.end == "max_length" and stored.end != "max_length":
            return TOO_LONG
        task, rewards = self._task.for_problem(stored.problem), _own_rewards(stored)
        # The charge for failing depends on the other episodes of a batch, so it is left out.
        old_score, new_score = (sum(reward.value for reward in own_rewards(e)) for e in (stored, fresh))
        is_lower = fresh.score is not None and new_score < old_score - 1e-9
        if all(old == new for old, new in zip(_observations(stored), _observations(fresh), strict=False)):
            return _SCORES_LOWER if is_lower else fresh
        if task.program is not None:
            return _OTHER_REQUESTS
        has_other_problem = stored.openings[:1] != fresh.openings[:1]
        if (is_lower or has_other_problem) and not self._is_random(task, stored, fresh):
            return _OTHER_PROBLEM if has_other_problem else _SCORES_LOWER
        try:
            histories = self._written(task, stored, fresh)
        except Unwritable as reason:
            return str(reason)
        if self._limit and any(history.token_count > self._limit for history in histories):
            return TOO_LONG
        demonstration = replace(stored, histories=histories, rewards=rewards)
        demonstration.share_score()
        return demonstration

    def _is_random(self, task: Task, stored: Episode, fresh: Episode) -> bool:
        """A task that repeats its new responses has changed. One that does not is random."""
        if task not in self._random_tasks:
            (again,) = self._play([stored], "again")
            if _observations(again) != _observations(fresh):
                self._random_tasks.add(task)
        return task in self._random_tasks

    def _written(self, task: Task, stored: Episode, fresh: Episode) -> list[TextHistory]:
        dialect, tools, histories = self._dialect.for_task(task), self._tools.get(id(stored), {}), []
        turns = list(_moves(stored))
        for context, opening in enumerate(stored.openings):
            # A stored opening is only a text, but a fresh one may be a conversation.
            opening = next((text for text in fresh.openings if text == opening), opening)
            history = TextHistory.from_segments([dialect.opening(self._codec, task, tools, opening)])
            for move, note in _with_responses([pair for pair in turns if pair[0].context == context]):
                append_turn(history, move, note or None, dialect, self._codec, tools)
            history.complete()
            histories.append(history)
        return histories


def _own_rewards(episode: Episode) -> list[Reward]:
    """A warm start asks no judge."""
    return [reward for reward in episode.rewards if not reward.name.startswith(PREFIX)]


def _moves(episode: Episode) -> Iterator[tuple[Turn, ParsedTurn | None]]:
    """Yield each turn with its move, which has no failed call. A turn that only failed has no move."""
    last_turn_is_complete = episode.end not in ("max_new_tokens", "max_length")
    for turn in episode.turns:
        said = turn.said.removesuffix(turn.ending) if turn.ending else turn.said
        is_answered = turn.note or (turn is episode.turns[-1] and last_turn_is_complete)
        if calls := [replace(call) for call in turn.calls if call.error not in _MISTAKES]:
            yield turn, ParsedTurn(calls, said=said, thought=turn.thought)
        elif turn.request or (not turn.calls and said and is_answered):  # A program needs each reply.
            yield turn, ParsedTurn(answer=said, thought=turn.thought)
        else:
            yield turn, None


def _with_responses(turns: Sequence[tuple[Turn, ParsedTurn | None]]) -> list[tuple[ParsedTurn, str]]:
    """Return the moves with their notes. A note that followed a failed call joins the response before it."""
    moves: list[tuple[ParsedTurn, str]] = []
    for turn, move in turns:
        if move is not None:
            moves.append((move, "" if move.calls else turn.note))
        if not turn.note or (move is not None and (not turn.calls or turn.calls[-1].error not in _MISTAKES)):
            continue
        if not moves:
            raise Unwritable("begin with a failed turn, to which the simulation responded")
        last, note = moves[-1]
        if last.calls:
            last.calls[-1].result = f"{last.calls[-1].result}\n{turn.note}"
        else:
            moves[-1] = last, f"{note}\n{turn.note}"
    return moves


def _observations(episode: Episode) -> list[str]:
    """Return what the episode's moves responded to, in order."""
    seen, context = [str(episode.openings[0])] if episode.openings else [], 0
    for turn in episode.turns:
        if turn.context > context:
            context = turn.context
            seen += map(str, episode.openings[context : context + 1])
        seen += [call.result or "" for call in turn.calls if call.error not in _MISTAKES]
        seen += [turn.note] * bool(turn.note)
    return seen
