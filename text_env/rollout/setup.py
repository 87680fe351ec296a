"""Loading a model to play a task, and checking first that the task's prompts fit it."""

from dataclasses import replace
from typing import Any

from ..config.groups import SamplingSettings
from ..config.settings import EvalSettings, PlaySettings, TrainSettings
from ..dialects.codec import Codec
from ..dialects.selection import select_dialect
from ..engines.engine import Engine, SamplingParams
from ..engines.local import LocalEngine
from ..models import machine
from ..models.loading.source import ModelSource, eos_ids
from ..models.policy import Policy, window_of
from ..records.picture import pictures_in
from ..runs.base_model import base_of
from ..tasks.defaults import AnySettings
from ..tasks.task import Task
from .contexts import check_prompt_fits, open_context
from .fitting import fit_to_model
from .players.model import ModelPlayer
from .programs.state import ProgramState
from .runner import started
from .vllm_setup import evaluation_engine

_PROMPTS_CHECKED = 16


def model_player(policy: Policy, tokenizer: Any, sampling: SamplingSettings, engine: Engine) -> ModelPlayer:
    params = SamplingParams(sampling.temperature, sampling.top_k, sampling.top_p)
    ends = eos_ids(policy.model, tokenizer)
    return ModelPlayer(engine, tokenizer, params, sampling.max_new_tokens, ends, constrain=sampling.constrain)


def load_model_player(name: str, task: Task, settings: PlaySettings) -> tuple[ModelPlayer, Policy]:
    """Load a model that will play but not be trained."""
    model = settings.model
    device = machine.set_up(model.device, model.num_threads).device
    source = open_model(name, task, settings)
    settings = fitted(settings, task, source)
    vllm = settings.vllm if isinstance(settings, EvalSettings) and settings.vllm.enabled else None
    policy = Policy(source.load(model.dtype, device, model.load_in_4bit, bool(vllm)), model.fast_path)
    engine = (
        evaluation_engine(policy, source, vllm, settings.rollout.max_length)
        if vllm
        else LocalEngine(policy, model.cache_tokens)
    )
    return model_player(policy, source.tokenizer, settings.sampling, engine), policy


def open_model(name: str, task: Task, settings: PlaySettings, tokenizer: Any = None) -> ModelSource:
    """Find a model, and refuse a task that cannot be played with it, before any weights are loaded."""
    source = ModelSource.open(
        name, settings.model.trust_remote_code, base_of(name, settings.model.base_model)
    )
    return checked_source(
        source if tokenizer is None else replace(source, tokenizer=tokenizer), task, settings
    )


def checked_source(source: ModelSource, task: Task, settings: PlaySettings) -> ModelSource:
    check_prompts(source, task, settings)
    if settings.held_out.episodes:
        next(task.problems(settings.held_out.split))  # This raises if the split is empty.
    return source


def fitted(settings: AnySettings, task: Task, source: ModelSource) -> AnySettings:
    if size := source.tower.processor.size:
        settings = settings.replace(picture_size=size)
    return fit_to_model(settings, task, source.tokenizer, window_of(source.config))


def check_prompts(source: ModelSource, task: Task, settings: PlaySettings) -> int:
    """Raise if a prompt leaves the model no room to write. Return the length of the longest one tried."""
    processor, chosen_size = source.tower.processor, settings.dialect.picture_size
    processor.size, processor.obstacle = chosen_size, _obstacle_to_pictures(settings)
    tokenizer, lengths, settings = source.tokenizer, [], fitted(settings, task, source)
    dialect = select_dialect(settings.dialect, task, tokenizer, frozenset(), settings.sampling.max_new_tokens)
    limits = filter(None, [window_of(source.config), settings.rollout.max_length])
    codec = Codec(tokenizer, dialect.markers, min(limits, default=None))
    for problem in task.longest_problems(1 if task.has_program else _PROMPTS_CHECKED):
        with started(task, problem, settings.rollout) as state:
            if isinstance(state, ProgramState) and state.job is None:
                continue
            processor.cover(() if chosen_size else pictures_in(state.opening))
            open_context(state, dialect, codec)
        check_prompt_fits(state.history, window_of(source.config), "the model's context window")
        check_prompt_fits(state.history, settings.rollout.max_length, "a --max_length")
        lengths.append(state.history.token_count)
    return max(lengths, default=0)


def _obstacle_to_pictures(settings: PlaySettings) -> str | None:
    if isinstance(settings, EvalSettings | TrainSettings) and settings.vllm.enabled:
        return "vLLM. Remove --use_vllm"
    if isinstance(settings, TrainSettings) and settings.sharding.enabled:
        return "sharding. Remove --fsdp"
    return None if settings.model.fast_path else "the padded path. Remove --fast_path false"
