"""Builds a trainer and its components from the settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ...algorithms.algorithm import Algorithm
from ...algorithms.by_turn import TurnGRPO, TurnPPO
from ...algorithms.distillation import OnlyDistillation
from ...algorithms.grpo import GRPO
from ...algorithms.ppo import PPO
from ...config.algorithm_options import algorithm_label
from ...config.settings import TrainSettings
from ...engines.engine import Engine
from ...engines.local import LocalEngine
from ...engines.vllm.weights import WeightFiles
from ...errors import TextEnvError
from ...models import machine, versions
from ...models.distributed.processes import Processes, current_processes
from ...models.distributed.sharded_loading import load_sharded
from ...models.forward.critic import ValueHead
from ...models.forward.passes import Model
from ...models.loading.loaded import LoadedModel, checked_tokenizer
from ...models.loading.lora import adapter_settings, add_adapter, add_lora
from ...models.loading.precision import resolve_dtype
from ...models.loading.source import ModelSource
from ...models.policy import Policy
from ...rollout.programs.loop import SAMPLING_OPTIONS
from ...rollout.runner import Runner
from ...rollout.scoring.judges.judge import judge_for
from ...rollout.setup import checked_source, fitted, model_player, open_model
from ...rollout.vllm_setup import training_engine, weight_files
from ...tasks.task import Task
from ..sampling.rollouts import OverlappedRollouts, ProblemSource, Rollouts
from ..trainer import Trainer
from ..update.correction import Correction, ImportanceSampling
from ..update.kl_penalty import KLPenalty
from ..update.optimiser import build_optimiser
from ..update.teacher import Teacher, open_teacher
from ..update.update import Update, UpdateOptions
from .gpu_defaults import with_gpu_defaults
from .sharding import check_can_shard, sharded_processes
from .supplied import Supplied


def _ppo(settings: TrainSettings) -> Algorithm:
    options = settings.algorithm
    shared = options.model_dump(
        include={"cliprange", "cliprange_value", "vf_coef", "epsilon_high", "entropy_coef"}
    )
    if options.is_by_turn:
        lam, size = 1.0 if options.turn_lam is None else options.turn_lam, options.episodes_per_problem
        return TurnPPO(options.turn_gamma or 1.0, lam, episodes_per_problem=size, **shared)
    return PPO(options.gamma, options.lam, **shared)


def _grpo(settings: TrainSettings) -> Algorithm:
    options, steps = settings.algorithm, settings.steps
    has_other_loss = (
        (settings.kl.coef and options.kl_on_equal_groups) or options.entropy_coef or settings.teacher.model
    )
    kind: Any = GRPO if options.turn_gamma is None else partial(TurnGRPO, gamma=options.turn_gamma)
    algorithm: GRPO = kind(
        options.num_generations,
        options.cliprange,
        keeps_equal_groups=bool(has_other_loss) and not options.dynamic_sampling,
        epsilon_high=options.epsilon_high or options.cliprange,
        entropy_coef=options.entropy_coef,
        loss_type=options.loss_type,
        scale_rewards=options.scale_rewards,
        importance_sampling_level=options.importance_sampling_level,
        mask_truncated_completions=options.mask_truncated_completions,
        max_rounds=options.dynamic_sampling_rounds if options.dynamic_sampling else 1,
        groups_per_step=steps.batch_size // options.num_generations,
        episodes_per_minibatch=min(steps.mini_batch_size, steps.batch_size),
        max_actions=settings.sampling.max_new_tokens * settings.rollout.max_turns,
    )
    return algorithm


ALGORITHMS: dict[str, Callable[[TrainSettings], Algorithm]] = {
    "ppo": _ppo,
    "grpo": _grpo,
    "distill": lambda settings: OnlyDistillation(settings.algorithm.entropy_coef),
}
_NOTHING = Supplied()


def build_trainer(
    task: Task,
    settings: TrainSettings,
    checkpoint: Path | None = None,
    supplied: Supplied = _NOTHING,
    files: WeightFiles | None = None,
) -> tuple[Trainer, TrainSettings]:
    """Load the model, from `checkpoint` if one is given, and build a trainer with no callbacks.

    The settings are returned too, because the model decides their dialect and limits, an existing adapter
    their LoRA rank and alpha, and the device a dtype of `auto`. A supplied model is used in place of the
    checkpoint's. `files` takes the weights for vLLM.
    """
    source = _open_source(task, settings, checkpoint, supplied)
    settings = fitted(settings, task, source)
    algorithm, teacher_source = build_algorithm(settings, supplied.algorithm), open_teacher(settings, source)
    accelerator = machine.set_up(settings.model.device, settings.model.num_threads)
    dtype = resolve_dtype(settings.model.dtype, accelerator.device) if settings.lora.enabled else "float32"
    settings = settings.replace(dtype=dtype)
    judge = judge_for(task, settings)
    processes = current_processes()
    if is_sharded := settings.sharding.enabled and processes.count > 1:
        check_can_shard(source, settings.lora.enabled, supplied, accelerator.mixed_precision)
    torch.manual_seed(settings.seed)
    model = _load_model(source, settings, accelerator, supplied.peft_config, is_sharded)
    processes.barrier()  # If another process failed to load its model, its closed socket shows here.
    policy = Policy(model, settings.model.fast_path, ValueHead(model, settings.algorithm.critic_hidden_size))
    if is_sharded:
        processes = sharded_processes(policy, processes, settings.rollout.max_length)
    if settings.lora.enabled and source.is_adapter:
        settings = settings.replace(
            **adapter_settings(
                policy.model, settings.lora, settings.model.name_or_path, is_resumed=bool(checkpoint)
            )
        )
    policy.value_head.requires_grad_(algorithm.needs_critic)
    if accelerator.device.type == "cuda":
        settings = with_gpu_defaults(settings, policy, processes)
        if settings.steps.gradient_checkpointing and not model.is_gradient_checkpointing:
            versions.activation_checkpointing_enable(model)
    engine: Engine | None = None
    if not settings.vllm.enabled:
        engine = LocalEngine(policy, settings.model.cache_tokens, settings.steps.torch_compile)
    update, correction = _build_update(policy, settings, accelerator, processes), Correction()
    if teacher_source:
        update = replace(update, teacher=Teacher.load(teacher_source, settings, accelerator.device))
    if engine is None:
        files = files or weight_files(settings.off_policy.weights_dir, settings.run.output_dir)
        options = settings.vllm, settings.sampling, settings.rollout.max_length
        engine = training_engine(policy, *options, files, processes)
        correction = ImportanceSampling(settings.off_policy, update, engine.is_exact)
    player = model_player(policy, source.tokenizer, settings.sampling, engine)
    overriding = () if task.rules.evaluates_with_programs_sampling else SAMPLING_OPTIONS
    runner = Runner.from_settings(task, settings, player, judge, overriding)
    # A peft_config may train more than the adapter, or start it away from zero.
    is_plain_lora = settings.lora.enabled and not source.is_adapter and supplied.peft_config is None
    adapter_is_new = is_plain_lora and settings.warm_start.source is None
    kl_penalty = KLPenalty(settings.kl, update, adapter_is_new)
    problems = ProblemSource(task, settings.curriculum, settings.seed, update.processes)
    kind = OverlappedRollouts if settings.off_policy.overlap else Rollouts
    rollouts = kind(task, runner, problems, update, settings.steps.max_steps)
    return Trainer(
        rollouts, algorithm, correction, kl_penalty, update, settings.steps, settings.seed
    ), settings


def build_algorithm(settings: TrainSettings, supplied: Algorithm | None = None) -> Algorithm:
    name, batch_size = settings.algorithm.name, settings.steps.batch_size
    label = algorithm_label(name)
    if supplied is None and name not in ALGORITHMS:
        raise TextEnvError(
            f"These settings are for the algorithm {label}. Pass algorithm={label}(...) to train."
        )
    algorithm = ALGORITHMS[name](settings) if supplied is None else supplied
    size = algorithm.episodes_per_problem
    size_name = "num_generations" if name == "grpo" and not supplied else "episodes_per_problem"
    if not isinstance(size, int) or size < 1 or batch_size % size:
        raise TextEnvError(
            f"{label} plays whole groups, so batch_size ({batch_size}) must be a multiple of "
            f"{size_name} ({size})."
        )
    return algorithm


def _open_source(
    task: Task, settings: TrainSettings, checkpoint: Path | None, supplied: Supplied
) -> ModelSource:
    if supplied.model is not None:
        loaded = LoadedModel.of(supplied.model, supplied.tokenizer, settings.model.trust_remote_code)
        return checked_source(loaded, task, settings)
    tokenizer = None if supplied.tokenizer is None else checked_tokenizer(supplied.tokenizer)
    source = open_model(str(checkpoint or settings.model.name_or_path), task, settings, tokenizer)
    if supplied.peft_config is not None and source.is_adapter and not checkpoint:
        raise TextEnvError(f"{source.name} is an adapter already, so it takes no peft_config.")
    return source


def _load_model(
    source: ModelSource, settings: TrainSettings, accelerator: Accelerator, peft_config: Any, is_sharded: bool
) -> Model:
    use_lora, dtype, device = settings.lora.enabled, settings.model.dtype, accelerator.device

    def prepare(model: Model) -> Model:
        if settings.steps.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise TextEnvError(f"{model.config.model_type} models do not support gradient checkpointing.")
            versions.activation_checkpointing_enable(model)
        if use_lora and not source.is_adapter:
            return add_lora(model, settings.lora) if peft_config is None else add_adapter(model, peft_config)
        return model

    if is_sharded:
        return load_sharded(source, dtype, device, accelerator.mixed_precision == "bf16", prepare)
    return prepare(source.load(dtype, device, settings.model.load_in_4bit, keep_adapter=use_lora))


def _build_update(
    policy: Policy, settings: TrainSettings, accelerator: Accelerator, processes: Processes
) -> Update:
    steps = settings.steps
    processes.barrier()  # After this, a sharded model's parameters are its shards again.
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    processes.copy_from_main(weights)
    optimizer = build_optimiser(weights, settings.learning_rate, steps.weight_decay)
    options = UpdateOptions(
        steps.mini_batch_size,
        steps.ppo_epochs,
        settings.sampling.temperature,
        steps.max_grad_norm,
        steps.pack_tokens,
        steps.mini_batch_turns,
        steps.bf16_gradients,
    )
    # In evaluation mode accelerate adds mixed precision but not DDP, which would need equal batches.
    prepared = accelerator.prepare_model(policy, device_placement=False, evaluation_mode=True)
    return Update(prepared, accelerator.prepare(optimizer), accelerator, options, processes)
