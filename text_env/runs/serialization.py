"""Episodes as JSON, complete enough to be viewed with no model or tokenizer.

Reading ignores unknown fields, so that a later release or another program may add some.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter

from ..records.episode import Call, CharacterReply, Episode, Problem, Reward, Turn
from ..records.history import TextHistory
from ..records.segment import Segment

Record = TypeVar("Record", Call, CharacterReply, Problem, Segment, Turn)
# These two are validated, because a warm start computes with them and its file may have been edited.
_PROBLEM: TypeAdapter[Problem | None] = TypeAdapter(Problem | None)
_REWARDS = TypeAdapter(list[Reward])
_OPTIONAL = "ending", "request", "finish_reason", "cut"


def to_record(episode: Episode) -> dict[str, Any]:
    return {
        "problem": episode.problem and _without_none(episode.problem),
        "score": episode.score,
        "end": episode.end,
        "answer": episode.answer,
        "unscored": episode.unscored,
        "rewards": [vars(reward) for reward in episode.rewards],
        "metrics": episode.metrics,
        "notes": episode.notes,
        "openings": episode.openings,
        **({} if episode.policy_version is None else {"policy_version": episode.policy_version}),
        **({"replies": list(map(vars, episode.replies))} if episode.replies else {}),
        "turns": list(map(_turn_record, episode.turns)),
        # The contexts come last, so that a listing can stop parsing before them.
        "contexts": [
            {
                "truncated": history.truncated,
                "segments": [_without_none(segment) for segment in history.segments],
            }
            for history in episode.histories
        ],
    }


def from_record(record: dict[str, Any]) -> Episode:
    histories = []
    for context in record["contexts"]:
        history = TextHistory.from_segments(from_fields(Segment, fields) for fields in context["segments"])
        history.complete(context["truncated"])
        history.reward = record["score"]
        histories.append(history)
    return Episode(
        histories,
        _PROBLEM.validate_python(record["problem"]),
        list(map(_turn, record["turns"])),
        _REWARDS.validate_python(record["rewards"]),
        record["metrics"],
        record["end"],
        record["answer"],
        record["unscored"],
        record.get("notes", {}),
        record.get("openings", []),
        record.get("policy_version"),
        [from_fields(CharacterReply, reply) for reply in record.get("replies", ())],
    )


def from_fields(kind: type[Record], fields: Mapping[str, Any]) -> Record:
    """Build a dataclass from the fields that it has, and ignore the others."""
    return kind(**{name: value for name, value in fields.items() if name in kind.__dataclass_fields__})


def _turn_record(turn: Turn) -> dict[str, Any]:
    fields = vars(turn) | {"calls": [vars(call) for call in turn.calls]}
    return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}


def _turn(fields: dict[str, Any]) -> Turn:
    return from_fields(Turn, fields | {"calls": [from_fields(Call, call) for call in fields["calls"]]})


def _without_none(record: Segment | Problem) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value is not None and name != "allowed"}
