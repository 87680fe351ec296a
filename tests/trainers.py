"""Trainers on the toy task, and what their episodes record."""

from tests import tiny
from text_env import WorstCase
from text_env.algorithms.actions import contexts_of
from text_env.config.settings import TrainSettings
from text_env.models.policy import Policy
from text_env.tasks.defaults import resolve
from text_env.training.run.setup import build_trainer


def trainer_of(model, task=tiny.task, **settings):
    layer = {"task": task, "model_name_or_path": model, **settings}
    return build_trainer(*resolve(TrainSettings, layer))[0]


def scored_by(finish):
    """`finish` alone gives the score, because no episode is charged for failing."""
    methods = {"finish": finish, "worst_case": classmethod(lambda cls: WorstCase())}
    return tiny.toy_task(type("Guess", (tiny.Guess,), methods))


def logprobs_under(model, episode, temperature=1):
    return Policy(model, fast_path=False)(contexts_of(episode), temperature).logprobs.tolist()


def sampled(episode, name="logprobs"):
    return [number for segment in episode.model_segments for number in getattr(segment, name)]
