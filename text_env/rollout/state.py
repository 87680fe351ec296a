"""An episode in progress: its record, and how the results of the task's code enter it."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from ..config.secrets import without_secrets
from ..dialects.stopping import TurnOptions
from ..engines.engine import GenerationRequest
from ..records.episode import Call, CallError, CharacterReply, End, Episode, Reward, Turn
from ..records.history import TextHistory
from ..records.segment import Segment
from ..tasks.characters import Ask
from ..tasks.simulation import Outcome, Unscored
from ..tasks.task import Task
from ..tasks.tools.tool import Tool
from .execution.results import keyless
from .execution.task_code import CharacterFailed, CharacterOverflowed, Lost, TaskCode, ThreadCode
from .execution.threads import awaiting
from .execution.tool_errors import ToolError
from .execution.workers.thread import ThreadWorker
from .scoring.reward_dicts import read_reward

TRUNCATIONS = ("max_turns", "max_length")


class NextTurn(NamedTuple):
    """All that a model needs to write a turn."""

    token_ids: list[int]
    tools: Mapping[str, Tool]
    options: TurnOptions
    sampling_key: tuple[int, ...] | None
    legal_calls: list[Call] | None = None


@dataclass(eq=False)
class EpisodeState:
    """Everything that changes while one episode is played. The methods that use `code` are blocking."""

    episode: Episode
    task: Task | None = None
    """The episode's own task, which is never a mix."""
    seed: int | None = None
    """The sampling seed. With None, each turn draws a seed from torch's global generator."""
    code: TaskCode = field(default_factory=lambda: ThreadCode(ThreadWorker(threaded=False)))
    turn_options: TurnOptions = field(default_factory=TurnOptions)
    request: GenerationRequest | None = None
    """The engine's request for the next turn, if it has been made ahead of the turn."""
    reference_for_judge: str = ""
    tool_errors: dict[int, ToolError] = field(default_factory=dict)
    """The exceptions of tools, by the index of the call in `episode.calls`."""
    legal_calls: list[Call] | None = None
    """The calls that the next turn chooses from, if the simulation lists them."""
    resets: int = 0
    """How often the simulation has reset the context."""
    prompt: Segment | None = None
    """The prompt since the last reset. Under a `history` limit, `recent_turns` follow it in the context."""
    recent_turns: list[Segment] = field(default_factory=list)
    first_visible_turn: int = 0
    asks_anew: ClassVar[bool] = False
    """Whether a turn that follows the player's final answer belongs to a new question, as in a program."""

    @property
    def context(self) -> int:
        """The index of the current context."""
        return len(self.episode.histories) - 1

    @property
    def history(self) -> TextHistory:
        return self.episode.histories[self.context]

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self.code.tools

    @property
    def waits_only_for_a_thread(self) -> bool:
        """Whether the task's code runs on a thread, and no program or worker process has to be waited for."""
        return isinstance(self.code, ThreadCode) and not (self.task and self.task.program)

    @property
    def sampling_key(self) -> tuple[int, ...] | None:
        """The key of the next turn's draws. It names the context, as token positions start again in each."""
        return None if self.seed is None else (self.seed, self.context + 1)

    @property
    def next_turn(self) -> NextTurn:
        return NextTurn(
            self.history.token_ids, self.tools, self.turn_options, self.sampling_key, self.legal_calls
        )

    @property
    def opening(self) -> str:
        """The initial observation in the current context."""
        return (self.episode.openings or [""])[-1]

    @property
    def visible(self) -> tuple[str, list[int]]:
        """What the next turn responds to: a text or a conversation, and the numbers of the turns after it."""
        return self.opening, list(range(self.first_visible_turn, len(self.episode.turns)))

    @property
    def follows_a_turn(self) -> bool:
        """Whether the player has had a part in what the next turn responds to."""
        return len(self.episode.turns) > self.first_visible_turn

    @property
    def has_characters(self) -> bool:
        return self.code.answer is not None

    def let_characters_speak(self, reply: Callable[["EpisodeState", Ask], Coroutine[Any, Any, str]]) -> None:
        def answer(ask: Ask) -> str | int:
            text, turns = keyless(awaiting(reply(self, ask))), len(self.episode.turns)
            if ask.legal_calls is not None and text not in ask.moves:
                raise CharacterFailed(f"{ask.name} made a move that is not legal: {text:.80}")
            self.episode.replies.append(CharacterReply(ask.name, text, turns - 1 if turns else None))
            return text if ask.legal_calls is None else ask.moves.index(text)

        self.code.answer = answer

    def lose_character(self, failure: CharacterFailed) -> None:
        """End the episode. It stays scored if the model's own turns may have overflowed the character."""
        episode = self.episode
        if not episode.histories:
            episode.histories, episode.openings = (
                [TextHistory.from_segments([Segment("prompt", "", [])])],
                [""],
            )
        if isinstance(failure, CharacterOverflowed) and episode.turns:
            episode.notes["cutoff"] = str(failure)
            self.end(episode.end or "max_length")
        else:
            episode.unscored = without_secrets(str(failure))
            self.end(episode.end or "stopped")

    def start(self) -> None:
        assert self.task is not None
        assert self.episode.problem is not None
        self.episode.openings = [self.code.start(self.task, self.episode.problem)]

    def call_tool(self, name: str, function: Callable[[], Any]) -> tuple[Outcome, CallError | None]:
        """Run a tool, and record any reward that it gives."""
        result = self.code.call_tool(name, function)
        if result.exception:
            self.tool_errors[len(self.episode.calls)] = result.exception
        if result.lost:
            self.episode.notes["cutoff"] = result.lost
        if result.ends_episode:
            self.end("timeout" if result.error == "timeout" else "crash")
        return self._apply(result.outcome, f"tool '{name}'"), result.error

    def after_turn(self, turn: Turn) -> Outcome | None:
        """Return the simulation's response to a turn, if it has one."""
        try:
            outcome, source = self.code.after_turn(turn)
        except Lost as lost:
            self.episode.notes["cutoff"] = str(lost)
            self.end("crash")
            return Outcome()
        return None if outcome is None else self._apply(outcome, source)

    def ask_legal_calls(self) -> None:
        try:
            self.legal_calls = self.code.legal_calls()
        except Lost as lost:
            self.episode.notes["cutoff"] = str(lost)
            self.end("crash")

    def end(self, reason: End, truncated: bool = False) -> None:
        self.episode.end = reason
        self.history.complete(truncated=truncated or reason in TRUNCATIONS)

    def score(self, judged: bool) -> None:
        """Record the final reward. An episode whose simulation is lost goes without, but stays scored."""
        episode = self.episode
        try:
            final = self.code.finish(episode, judged) if episode.unscored is None else None
        except CharacterFailed as failure:
            return self.lose_character(failure)
        except Lost as lost:
            episode.notes["cutoff"], episode.end = str(lost), "crash" if lost.has_crashed else episode.end
            return
        if final and isinstance(final.reward, Unscored):
            episode.unscored = without_secrets(str(final.reward.reason))
        elif final and episode.unscored is None:
            self.reference_for_judge = final.reference_for_judge
            self._add_rewards(final.reward, final.source, None)

    def close(self) -> None:
        self.code.close()

    def _apply(self, outcome: Outcome | Unscored, source: str) -> Outcome:
        if isinstance(outcome, Unscored):
            self.episode.unscored = outcome.reason
            self.end("stopped")
            return Outcome()
        if outcome.reward is not None:
            self._add_rewards(outcome.reward, source, len(self.episode.turns) - 1)
        if outcome.done:
            self.end("done", bool(outcome.truncated))
        return replace(outcome, new_context=keyless(outcome.new_context))

    def _add_rewards(self, reward: Any, source: str, turn: int | None) -> None:
        adds_totals = self.task is not None and self.task.rules.adds_totals_to_parts
        episode, read = self.episode, read_reward(reward, source, adds_totals)
        episode.rewards += [Reward(name, value, turn) for name, value in read.parts.items()]
        episode.metrics |= {
            name: episode.metrics.get(name, 0) + value for name, value in read.metrics.items()
        }
        episode.notes |= read.notes
