"""Playing scripted turns through the real episode loop."""

from text_env import Task
from text_env.config.groups import RolloutSettings
from text_env.config.seeds import HELD_OUT_KEY
from text_env.config.settings import PlaySettings
from text_env.dialects.codec import Codec
from text_env.dialects.request_call import RequestCall
from text_env.evaluation.replay import first_differences
from text_env.records.episode import Problem
from text_env.rollout.players.player import Player, WrittenTurn
from text_env.rollout.players.scripted import ScriptedPlayer
from text_env.rollout.runner import Runner
from text_env.tasks.rewards.reward_funcs import TrainerState
from text_env.tasks.task import held_out_problems


def scripted(policy, tokenizer=None, **options):
    return ScriptedPlayer(lambda state: policy(state.opening), tokenizer, **options)


def saying(*turns):
    """Return a player that writes these turns literally, and then an empty answer."""

    def policy(_question):
        for turn in turns:  # noqa: UP028  (a tuple's iterator cannot be sent results)
            yield turn

    return scripted(policy)


class Reciting(Player):
    """Like `saying`, for the lock-step `run`. That shows a player only tokens, from which it counts turns."""

    def __init__(self, *turns):
        self._turns, self._turns_taken = [*turns, "<submit>"], {(): 0}

    async def take_turn(self, state, dialect, codec, max_length):
        ids = tuple(state.history.token_ids)
        number = max(count for seen, count in self._turns_taken.items() if ids[: len(seen)] == seen)
        segment = codec.segment("model", self._turns[min(number, len(self._turns) - 1)])
        self._turns_taken[(*ids, *segment.token_ids)] = number + 1
        return WrittenTurn([segment])


def play_seeded(task, player, problems, seeds, dialect=None, **limits):
    """Play one batch with these sampling seeds, on the main thread unless a `tool_timeout` is given."""
    small = {"max_turns": 4, "max_tool_response": 100, "tool_timeout": None, "tool_concurrency": 1}
    dialect, settings = dialect or RequestCall(), RolloutSettings(**small | limits)
    runner = Runner(player, dialect, Codec(player.tokenizer, dialect.markers), settings)
    return list(runner.score(task, iter(runner.play_batch(task, problems, seeds)), progress=TrainerState()))


def play(task, *turns, timeout=None, tokenizer=None, **limits):
    player = saying(*turns)
    player.tokenizer = tokenizer
    (episode,) = play_seeded(task, player, [Problem("train", 0)], [0], tool_timeout=timeout, **limits)
    return episode


def first_difference(task, settings, episode):
    return next(first_differences(task, settings, [episode]))


def play_problems(task, player, problems, settings=None, judge=None, **changes):
    """Play as training does. `changes` are settings by flat name."""
    settings = (settings or PlaySettings.from_flat({})).replace(**changes)
    runner = Runner.from_settings(task, settings, player, judge)
    return list(runner.play(task, problems, HELD_OUT_KEY))


def evaluate_policy(task, name, settings=None, **changes):
    """Play one of a task's scripted policies on its test split."""
    settings = (settings or PlaySettings.from_flat({})).replace(**changes)
    problems = held_out_problems(task, "test", settings.held_out.episodes, settings.seed)
    return play_problems(task, ScriptedPlayer.of_task(task, name), problems, settings)


def with_tools(*tools, question="Go.", **options):
    rows = [{"question": question, "answer": "1"}, {"question": "Other.", "answer": "2"}]
    return Task(tools=list(tools), data=rows, prompt="", **options)


def questions_of(task):
    return [row["question"] for row in task.questions.rows]


def call(name, query=""):
    return f"<request><{name}>{query}<call>"
