"""Scores finished episodes with an LLM judge.

If the model's own turns keep the judge from scoring an episode, it gets the lowest marks. If anything else
does, such as an outage, the episode becomes unscored.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ....config.groups import JudgeSettings
from ....config.settings import PlaySettings
from ....dialects.selection import thinking_for
from ....dialects.thinking import Thinking
from ....endpoints.endpoint import Endpoint, endpoint_for
from ....endpoints.replies import MalformedCall, NoReply, Refused
from ....errors import TextEnvError
from ....records.episode import Episode, Reward, Turn
from ....records.picture import without_pictures
from ....tasks.task import Task
from ...execution.threads import ThreadPool
from ...failures import FailureLimit
from ...state import EpisodeState
from .rubric import PREFIX, InvalidReply, NoVerdict, Rubric, Verdict

Scorer = Callable[[Sequence[str]], Sequence[Verdict | NoVerdict]]
"""Takes the JSON records of episodes. For each, it returns a verdict or the reason why there is none."""
# The start of a control token, such as <|im_end|> or [INST]. In JSON, this can match only inside a string.
_CONTROL = re.compile(r"<(?=[^\s\d=])|\[(?=/?[A-Z_]+\])")


class Judge:
    def __init__(self, rubric: Rubric, scorer: Scorer, weight: float, max_failures: int) -> None:
        self._rubric, self._scorer, self._weight = rubric, scorer, weight
        self._failures = FailureLimit("The judge", max_failures)

    def __call__(self, states: Sequence[EpisodeState]) -> None:
        states = [state for state in states if state.episode.unscored is None]
        verdicts = dict(zip(states, self._scorer([record_of(state) for state in states]), strict=True))
        to_blame = self._readable_without_turns([state for state in states if _was_rejected(verdicts[state])])
        # The judge may have failed by chance, and recovered since.
        verdicts |= zip(to_blame, self._scorer([record_of(state) for state in to_blame]), strict=True)
        for state, verdict in verdicts.items():
            if isinstance(verdict, Verdict):
                self._add_marks(state.episode, verdict)
                self._failures.record(None)
                continue
            failure = f"The judge gave no marks: {verdict.reason}"
            if state in to_blame and _was_rejected(verdict):
                lowest = {name: criterion.low for name, criterion in self._rubric.criteria.items()}
                why = f"The model's turns could not be judged, so they get the lowest marks: {verdict.reason}"
                self._add_marks(state.episode, Verdict(lowest, why))
            else:
                state.episode.unscored = failure
            self._failures.record(failure)

    def _readable_without_turns(self, states: Sequence[EpisodeState]) -> list[EpisodeState]:
        """Return the episodes whose problem the judge can score, once the model's turns are left out."""
        controls = self._scorer([record_of(state, with_turns=False) for state in states])
        return [
            state for state, control in zip(states, controls, strict=True) if isinstance(control, Verdict)
        ]

    def _add_marks(self, episode: Episode, verdict: Verdict) -> None:
        scaled = self._rubric.scaled_scores(verdict).items()
        episode.rewards += [Reward(PREFIX + name, self._weight * value) for name, value in scaled]
        scores = (f"{n} {verdict.scores[n]:g} of {c.high}" for n, c in self._rubric.criteria.items())
        episode.notes["judge"] = f"{', '.join(scores)}. {verdict.justification}"


def _was_rejected(verdict: Verdict | NoVerdict) -> bool:
    return isinstance(verdict, NoVerdict) and not verdict.is_outage


def judge_for(task: Task, settings: PlaySettings) -> Judge | None:
    judge = settings.judge
    if judge.model is None:
        if task.needs_judge:
            reason = f", as {task.needs_judge}" if isinstance(task.needs_judge, str) else ""
            raise TextEnvError(
                f"This task needs a judge{reason}. Pass --judge_model. If that model runs on a server, also "
                "pass --judge_endpoint."
            )
        return None
    if not judge.rubric:
        raise TextEnvError(
            'A judge needs criteria, such as: --judge_rubric clarity="0-5 The answer is clear."'
        )
    rubric = Rubric(judge.rubric)
    scorer: Scorer
    if judge.endpoint is None:
        from .local import LocalScorer

        scorer = LocalScorer(rubric, judge, settings.model)
    else:
        endpoint = endpoint_for(settings.requests, judge.endpoint, judge.model, judge.key_variable)
        scorer = _EndpointScorer(rubric, endpoint, judge, thinking_for(settings.dialect))
    return Judge(rubric, scorer, judge.weight, settings.rollout.max_failures)


def record_of(state: EpisodeState, with_turns: bool = True) -> str:
    """Return an episode as JSON, in which the model's text cannot escape its quotes or be a control token."""
    assert state.task is not None
    events: list[dict[str, Any]] = []
    openings, turns = state.episode.openings, state.episode.turns if with_turns else []
    for context, opening in enumerate(openings if with_turns else openings[:1]):
        events += [{"problem": opening}, *(_event(turn) for turn in turns if turn.context == context)]
    record = {
        "instructions": state.task.instructions or state.task.prompt_for("chat"),
        "reference": state.reference_for_judge,
        "tools": list(state.tools),
        "transcript": events,
        "ended_by": state.episode.end,
    }
    text = json.dumps({key: value for key, value in record.items() if value}, ensure_ascii=False)
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", without_pictures(text))


def _event(turn: Turn) -> dict[str, Any]:
    calls = [{"tool": call.name, "arguments": call.arguments, "result": call.result} for call in turn.calls]
    parts = {"thought": turn.thought, "calls": calls, "task_replied": None if calls else turn.note}
    return {"model_said": turn.said.strip()} | {key: value for key, value in parts.items() if value}


@dataclass(frozen=True)
class _EndpointScorer:
    rubric: Rubric
    endpoint: Endpoint
    settings: JudgeSettings
    thinking: Thinking
    """The markers of the model that plays. The judge may use these or the default ones."""

    def __call__(self, records: Sequence[str]) -> list[Verdict | NoVerdict]:
        return ThreadPool(self.endpoint.concurrency).map(self._score, records)

    def _score(self, record: str) -> Verdict | NoVerdict:
        rubric = self.rubric
        response_format = {
            "type": "json_schema",
            "json_schema": {"name": "marks", "strict": True, "schema": rubric.schema},
        }
        messages = [
            {"role": "system", "content": f"{rubric.instructions}\n\n{rubric.reply_format}"},
            {"role": "user", "content": record},
        ]
        for _ in range(self.settings.attempts):
            try:
                reply = self.endpoint.chat(
                    messages,
                    response_format=response_format,
                    temperature=0,
                    _optional=["temperature"],  # OpenAI's reasoning models accept only their default.
                    max_completion_tokens=self.settings.max_tokens,
                )
            except MalformedCall as error:
                reply = error.reply
            except NoReply as error:  # The client has already retried.
                return NoVerdict(str(error), is_outage=not isinstance(error, Refused))
            try:
                return rubric.parse(self._without_thinking(reply.text))
            except InvalidReply as error:
                reason = "it was cut off at --judge_max_tokens" if reply.cut_off else str(error)
            # We tell the judge what was wrong. At temperature 0, it would otherwise repeat its reply.
            messages[2:] = [
                {"role": "assistant", "content": reply.text or "(nothing)"},
                {"role": "user", "content": f"That reply cannot be used: {reason}. {rubric.reply_format}"},
            ]
        return NoVerdict(f"its last reply could not be used, as {reason}: {reply.text!r:.200}")

    def _without_thinking(self, text: str) -> str:
        """Remove the thinking that a server with no reasoning parser leaves in a reply."""
        if (text := text.lstrip()).startswith(("{", "```")):
            return text
        thinking = max(Thinking(), self.thinking, key=lambda t: (text.startswith(t.start), t.end in text))
        return thinking.split_reply(text)[1]
