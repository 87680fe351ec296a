"""Train language models to use tools and simulations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .algorithms.algorithm import Advantages as Advantages, Algorithm as Algorithm, Loss as Loss
    from .endpoints.endpoint import Endpoint as Endpoint
    from .environment import TextEnvironment as TextEnvironment
    from .errors import TextEnvError as TextEnvError
    from .evaluation.checks.check import check as check
    from .evaluation.evaluate import evaluate as evaluate
    from .formatting import printable as printable
    from .inference.agent import Agent as Agent, load_agent as load_agent
    from .inference.export import export as export
    from .legacy.config import PPOConfig as PPOConfig
    from .legacy.randomness import LengthSampler as LengthSampler, set_seed as set_seed
    from .legacy.trainer import PPOTrainer as PPOTrainer
    from .legacy.value_head import (
        AutoModelForCausalLMWithValueHead as AutoModelForCausalLMWithValueHead,
        AutoModelForSeq2SeqLMWithValueHead as AutoModelForSeq2SeqLMWithValueHead,
        create_reference_model as create_reference_model,
    )
    from .records.episode import (
        Call as Call,
        Episode as Episode,
        Problem as Problem,
        Reward as Reward,
        Turn as Turn,
    )
    from .records.history import TextHistory as TextHistory
    from .records.segment import Segment as Segment
    from .runs.entries import Entry as Entry
    from .runs.folder import Run as Run
    from .runs.gains import Gain as Gain
    from .tasks.data.tables import read_table as read_table
    from .tasks.mix import TaskMix as TaskMix
    from .tasks.simulated_user import Say as Say, SimulatedUser as SimulatedUser
    from .tasks.simulation import (
        Outcome as Outcome,
        Simulation as Simulation,
        Unscored as Unscored,
        WorstCase as WorstCase,
        tool as tool,
    )
    from .tasks.task import Task as Task
    from .tasks.tools.tool import BadArguments as BadArguments
    from .training.callbacks.callback import Callback as Callback
    from .training.run.train import train as train

# Each name is imported on first use, so that `--help` and reading stored episodes do not import torch.
_NAMES_BY_MODULE = {
    "algorithms.algorithm": ["Advantages", "Algorithm", "Loss"],
    "endpoints.endpoint": ["Endpoint"],
    "environment": ["TextEnvironment"],
    "errors": ["TextEnvError"],
    "evaluation.checks.check": ["check"],
    "evaluation.evaluate": ["evaluate"],
    "formatting": ["printable"],
    "inference.agent": ["Agent", "load_agent"],
    "inference.export": ["export"],
    "legacy.config": ["PPOConfig"],
    "legacy.randomness": ["LengthSampler", "set_seed"],
    "legacy.trainer": ["PPOTrainer"],
    "legacy.value_head": [
        "AutoModelForCausalLMWithValueHead",
        "AutoModelForSeq2SeqLMWithValueHead",
        "create_reference_model",
    ],
    "records.episode": ["Call", "Episode", "Problem", "Reward", "Turn"],
    "records.history": ["TextHistory"],
    "records.segment": ["Segment"],
    "runs.entries": ["Entry"],
    "runs.folder": ["Run"],
    "runs.gains": ["Gain"],
    "tasks.data.tables": ["read_table"],
    "tasks.mix": ["TaskMix"],
    "tasks.simulated_user": ["Say", "SimulatedUser"],
    "tasks.simulation": ["Outcome", "Simulation", "Unscored", "WorstCase", "tool"],
    "tasks.task": ["Task"],
    "tasks.tools.tool": ["BadArguments"],
    "training.callbacks.callback": ["Callback"],
    "training.run.train": ["train"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("train", "evaluate", "check", "load_agent"):
        import_module(".models.threads", __name__).choose_wait_policy()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
