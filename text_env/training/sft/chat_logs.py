"""Chat logs as the demonstrations of a warm start. Their tools are not run, and they have no score."""

import json
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...config.groups import RolloutSettings, WarmStartSettings
from ...dialects.chat_log import ThinkingIsOff, Unwritable, write_log
from ...dialects.codec import Codec
from ...dialects.dialect import Dialect, Tools
from ...dialects.selection import select_dialect
from ...errors import TextEnvError, warn
from ...records.episode import Episode, Split
from ...rollout.players.player import Player
from ...rollout.runner import started
from ...rollout.state import EpisodeState
from ...tasks.data.chats.logs import LOG_COLUMNS, Log, read_log
from ...tasks.data.tables import read_files, table_suffix
from ...tasks.problems.splits import mark_of, named_split
from ...tasks.task import Task
from .demonstrations import DemonstrationSource, Student
from .held_out_texts import HeldOutTexts


def has_chat_logs(path: Path) -> bool:
    """Return whether a path is a data file, and not one of a run's episodes."""
    if not (path.is_file() and table_suffix(path)):
        return False
    with path.open("rb") as file:
        first = next(filter(bytes.strip, file), b"")
    return not all(key in first for key in (b'"problem":', b'"turns":', b'"contexts":'))


class ChatLogs(DemonstrationSource):
    def __init__(
        self, task: Task, settings: WarmStartSettings, seed: int, path: Path, evaluated: Mapping[Split, int]
    ) -> None:
        """`evaluated` has the number of problems that the run plays of each held-out split."""
        super().__init__(str(settings.source))
        if settings.min_score is not None:
            raise TextEnvError("Chat logs have no scores, so warm_start_min_score cannot filter them.")
        self._task, self._evaluated = task, evaluated
        rows = read_files([path], LOG_COLUMNS)
        logs = [read_log(row, task.members) for row in rows]
        self._marked = {row.place for row in rows if named_split(mark_of(row)) in ("validation", "test")}
        if not logs:
            raise TextEnvError(f"{path} contains no chat log and no episode.")
        is_limited = "episodes" in settings.model_fields_set
        self.limit = settings.episodes if is_limited else len(logs)
        self._logs = logs if self.limit >= len(logs) else random.Random(seed).sample(logs, self.limit)

    def __len__(self) -> int:
        return len(self._logs)

    def play(self, student: Student) -> Iterator[Episode | None]:
        runner, members = student.runner_for(_no_script), self._task.members
        player, formats = runner.player, dict[str, tuple[Dialect, Codec]]()
        limit = runner.loop.max_length
        tools = {name: _tools_of(member, runner.settings) for name, member in members.items()}
        held_out = HeldOutTexts(self._task, runner.settings, self._evaluated)
        undeclared, longest = set[str](), 0
        for log in self._logs:
            task, offered = members[log.task], tools[log.task] if log.tools is None else log.tools
            if (key := json.dumps(log.options, sort_keys=True, default=str)) not in formats:
                dialect = self._dialect_for(log, student, runner.player) if log.options else runner.dialect
                formats[key] = dialect, Codec(player.tokenizer, dialect.markers)
            dialect, codec = formats[key]
            try:
                histories = write_log(log.messages, dialect.for_task(task), codec, task, offered)
                episode, reason = Episode(histories, end="answer", unscored="It is a chat log."), None
            except ThinkingIsOff:
                raise TextEnvError(
                    f"{log.place} has thinking, but the chat template closes the thinking block before the "
                    "model writes. Turn thinking on, as in --chat_template_kwargs enable_thinking=true, or "
                    "remove it from the logs."
                ) from None
            except Unwritable as error:
                episode, reason = Episode([]), str(error)
            if not reason and not episode.model_segments:
                reason = "have no assistant's turn to train on"
            if limit and any(history.token_count > limit for history in episode.histories):
                reason = "do not fit the context (see --max_length)"
            if log.place in self._marked:
                reason = "are held out by their `split` column"
            elif held_out.asked_in(log.messages):
                reason = "ask a held-out question"
            self._rejections.update([reason] if reason else [])
            if not reason:
                undeclared |= {
                    c["function"]["name"] for m in log.messages for c in m.get("tool_calls", ())
                } - {*offered}
                longest = max(longest, *(len(segment.token_ids) for segment in episode.model_segments))
            yield None if reason else episode
        self._warn(undeclared, longest, student.max_new_tokens)

    def _dialect_for(self, log: Log, student: Student, player: Player) -> Dialect:
        options = student.dialect.chat_template_kwargs | log.options
        settings = student.dialect.model_copy(update={"chat_template_kwargs": options})
        try:
            return select_dialect(
                settings, self._task, player.tokenizer, player.eos_ids, student.max_new_tokens
            )
        except TextEnvError as error:
            raise TextEnvError(f"{log.place} has options for the chat template. {error}") from None

    def _warn(self, undeclared: set[str], longest_turn: int, limit: int) -> None:
        messages = []
        if 0 < self._rejections.total() < len(self):
            messages.append(f"Some chat logs are left out: {self._reasons}.")
        if undeclared:
            messages.append(
                f"The chat logs call tools that the prompt does not offer: {', '.join(sorted(undeclared))}."
            )
        if longest_turn > limit:
            messages.append(
                f"A chat log has a turn of {longest_turn} tokens, but max_new_tokens is only {limit}."
            )
        for message in messages:
            warn(message)


def _tools_of(task: Task, settings: RolloutSettings) -> Tools:
    with started(task, task.longest_problems(1)[0], settings) as state:
        return state.tools


def _no_script(state: EpisodeState) -> Any:
    raise NotImplementedError("A chat log is written, and never played.")
