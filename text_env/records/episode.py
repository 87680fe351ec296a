"""The record of one episode: its contexts, turns and rewards, and why it ended."""

from dataclasses import dataclass, field
from typing import Any, Literal

import rich

from .history import TextHistory
from .segment import Segment
from .transcript import Transcript

Split = Literal["train", "validation", "test"]
CallError = Literal["malformed", "unknown_tool", "bad_arguments", "exception", "timeout", "crash", "not_run"]
End = Literal[
    "answer",  # the model submitted an answer
    "done",  # a tool ended the episode
    "eos",  # the model sampled an end-of-sequence token
    "no_call",  # a turn contained neither a call nor an answer
    "max_new_tokens",  # a turn was cut off before a call or an answer
    "max_turns",
    "max_length",  # the context reached its limit or the model's context window
    "timeout",  # a simulation's tool or a program ran out of time, so its state is unknown
    "crash",  # the worker process that held the simulation died
    "stopped",  # a subclass, a person, a failed endpoint or a finished script ended it
]


@dataclass(frozen=True)
class Problem:
    """Everything that a task needs to start the same episode again."""

    split: Split
    seed: int
    level: str | None = None
    text: str | None = None
    """The problem's text, if the task's `writer` generated it. The seed alone cannot reproduce that."""
    task: str | None = None
    """In a `TaskMix`, the name of the task that this problem belongs to."""
    identity: str | None = field(default=None, compare=False)
    """A hash of what the problem asks, which its copies share. A simulation's seed alone has none."""

    @property
    def key(self) -> tuple[Any, ...]:
        """What is equal for two problems that a statistic must count as one."""
        return self.task, self.identity or (self.split, self.seed, self.level, self.text)

    @property
    def extras(self) -> dict[str, str]:
        """The keyword arguments that `Simulation.start` receives in addition to the seed."""
        extras = {"level": self.level, "text": self.text}
        return {name: value for name, value in extras.items() if value is not None}


@dataclass
class Call:
    """A tool call. A scripted policy sets `name` and `arguments`, and the environment fills in the rest."""

    name: str
    arguments: str | dict[str, Any] = ""
    """The arguments by name, once a task's tool has accepted them. Before that, it may be the raw query."""
    result: str | None = None
    """The result as the model saw it."""
    error: CallError | None = None


@dataclass
class Turn:
    """One message from the model, and the tool calls in it."""

    context: int
    segment: int
    """These two are indices. The turn's last segment is `episode.histories[context].segments[segment]`."""
    text: str
    calls: list[Call] = field(default_factory=list)
    said: str = ""
    """The text before the calls, without any thinking. If the turn is an answer, this is the answer."""
    thought: str = ""
    note: str = ""
    """The text that the simulation's `after_turn` returned."""
    ending: str = field(default="", compare=False)
    """The end of `text` that only closes the turn, such as an end-of-sequence token."""
    request: str = ""
    """For a `rollout` program: a name for the request that this turn answered."""
    finish_reason: str = ""
    """For a `rollout` program: why the reply ended, as the API reports it."""
    cut: int = 0
    """How many of its results, and its note, were longer than `max_tool_response` and lost their end."""


@dataclass(frozen=True)
class Reward:
    """One named component of an episode's score."""

    name: str
    value: float
    turn: int | None = None
    """The index of the turn that earned it. It is None for a final reward."""


@dataclass(frozen=True)
class CharacterReply:
    """What a character said, or the move that it chose. It is never trained on."""

    name: str
    text: str
    turn: int | None = None
    """The index of the turn that it followed. It is None before the first turn."""


@dataclass
class Episode:
    """One attempt at a problem, from its prompt to its final reward."""

    histories: list[TextHistory]
    """One history per context, in order. There are several if the simulation reset the context."""
    problem: Problem | None = None
    turns: list[Turn] = field(default_factory=list)
    rewards: list[Reward] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """Numbers that are logged but never trained on. A simulation may add to them in `finish`."""
    end: End | None = None
    answer: str | None = None
    """The answer that the model submitted, if the episode ended with one."""
    unscored: str | None = None
    """The reason that there is no score. Such an episode is counted, but left out of means and updates."""
    notes: dict[str, str] = field(default_factory=dict)
    """Texts for the reader, such as a judge's justification. A simulation may add them in `finish`."""
    openings: list[str] = field(default_factory=list)
    """The simulation's initial observation in each context, without the task's prompt."""
    policy_version: int | None = field(default=None, compare=False)
    """In a training run, the number of RL steps that the weights which sampled this episode had taken."""
    replies: list[CharacterReply] = field(default_factory=list)
    """The characters' replies, in order."""

    @property
    def score(self) -> float | None:
        return None if self.unscored is not None else float(sum(reward.value for reward in self.rewards))

    @property
    def components(self) -> dict[str, float]:
        """The score, split by the rewards' names."""
        totals: dict[str, float] = {}
        for reward in self.rewards:
            totals[reward.name] = totals.get(reward.name, 0.0) + reward.value
        return totals

    @property
    def score_text(self) -> str:
        """The score with its components, or why there is none."""
        text = f"unscored: {self.unscored}" if self.score is None else f"{self.score:.4g}"
        parts = [f"{name} {value:.3g}" for name, value in self.components.items()]
        return f"{text} ({', '.join(parts)})" if len(parts) > 1 else text

    @property
    def calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def model_segments(self) -> list[Segment]:
        return [s for history in self.histories for s in history.segments if s.source == "model"]

    def replies_after(self, turn: int | None) -> list[str]:
        """Return the characters' replies after a turn, each with its speaker's name."""
        return [f"{reply.name}: {reply.text}" for reply in self.replies if reply.turn == turn]

    def share_score(self) -> None:
        """Set each history's `reward` to the score."""
        for history in self.histories:
            history.reward = self.score

    def transcript(self) -> Transcript:
        """Return a table of every context, the rewards, and why the episode ended."""
        transcript = Transcript(self.histories[0].colours)
        turns = {(turn.context, turn.segment): number for number, turn in enumerate(self.turns)}
        transcript.add_replies(self.replies_after(None))
        for context, history in enumerate(self.histories):
            if len(self.histories) > 1:
                transcript.add_row("", f"context {context + 1} of {len(self.histories)}", "italic")
            for index, segment in enumerate(history.segments):
                transcript.add_text(
                    [segment], self.histories[0].segments[0].text if context and not index else ""
                )
                transcript.add_replies(self.replies_after(turns.get((context, index), -1)))
        transcript.add_row("reward", self.score_text, transcript.colours["reward"], f"  ended: {self.end}")
        for name, note in self.notes.items():
            transcript.add_row("note", f"{name}: {note}")
        return transcript

    def show(self) -> None:
        """Print the transcript."""
        rich.print(self.transcript())

    def _repr_html_(self) -> str:
        return self.transcript().html()
