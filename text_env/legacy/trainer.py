"""trl's `PPOTrainer`. The user's script plays the episodes, and passes each batch to `step`."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.utils.data import DataLoader

from ..algorithms.advantages import RunningMoments
from ..algorithms.algorithm import Targets
from ..algorithms.kl import KLController
from ..algorithms.ppo import PPO
from ..errors import TextEnvError
from ..models import machine, threads, versions
from ..models.distributed.processes import current_processes, launched
from ..models.policy import Context, Policy
from ..training.update.kl_penalty import Reference
from ..training.update.minibatches import examples_of
from ..training.update.update import Update, UpdateOptions
from . import advantages, batch, stats
from .config import PPOConfig, warn_ignored
from .generation_kwargs import player_from_kwargs
from .randomness import set_seed
from .seq2seq import decoder_start, policy_of
from .stats import for_wandb
from .value_head import ModelWithValueHead, ValueHead, create_reference_model

_PACK_TOKENS = 1024
_GENERATE_BATCH_SIZE = 4
_LOGGED_COLUMNS = ("query", "response")
_USED_COLUMNS = ("input_ids", "attention_mask", "label", "query", "response")
_PHASES = ("forward_pass", "compute_rewards", "compute_advantages", "optimize_step", "calc_stats")
_NEVER_CALLED = (
    "_early_stop",
    "_generate_batched",
    "_kl_penalty",
    "_remove_unused_columns",
    "_save_pretrained",
    "_set_signature_columns_if_needed",
    "_step_safety_checker",
    "batched_forward_pass",
    "compute_advantages",
    "compute_rewards",
    "create_model_card",
    "gather_stats",
    "loss",
    "prepare_model_inputs",
    "record_step_stats",
    "train_minibatch",
)


class PPOTrainer:
    """PPO on queries, responses and scores, as in trl 0.11.4.

    Without `ref_model`, the reference model is a frozen copy of `model`. For a LoRA model, it is `model` with
    its adapter disabled.
    """

    def __init__(
        self,
        config: PPOConfig | None = None,
        model: ModelWithValueHead | None = None,
        ref_model: ModelWithValueHead | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        data_collator: Callable[..., Any] | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: Any = None,
        training_data_collator: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(config, PPOConfig):
            raise TextEnvError(f"`config` must be a text_env.PPOConfig, not {type(config).__name__}.")
        if not isinstance(model, ModelWithValueHead) or not isinstance(ref_model, ModelWithValueHead | None):
            raise TextEnvError(
                "Load `model` and `ref_model` with AutoModelForCausalLMWithValueHead or "
                "AutoModelForSeq2SeqLMWithValueHead."
            )
        if not hasattr(tokenizer, "decode"):
            raise TextEnvError(f"`tokenizer` must be the model's tokenizer, not {type(tokenizer).__name__}.")
        _check_trainable(model)
        if overridden := [name for name in _NEVER_CALLED if hasattr(self, name)]:
            names = ", ".join(overridden)
            warnings.warn(f"{type(self).__name__} defines {names}, which text-env never calls.", stacklevel=2)
        if type(model).forward is not ModelWithValueHead.forward or type(model.v_head) is not ValueHead:
            uses = "`pretrained_model` and `v_head.summary`"
            warnings.warn(f"text-env never calls a custom `forward` or `v_head`, only {uses}.", stacklevel=2)
        if training_data_collator is not None:
            warn_ignored("`training_data_collator`", "batches are packed")
        if data_collator is not None and dataset is None:
            warn_ignored("`data_collator`", "there is no `dataset`")
        if optimizer is not None:
            rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
            if config.learning_rate not in (PPOConfig.learning_rate, *rates):
                warn_ignored("PPOConfig.learning_rate", "`optimizer` has a learning rate of its own")
        self._warned: set[str] = set()

        set_seed(config.seed)
        self.config, self.tokenizer, self.dataset = config, tokenizer, dataset
        self.accelerator = _accelerator(config)
        self.current_device, self.current_step = self.accelerator.device, 0
        self.is_peft_model, self.is_encoder_decoder = model.is_peft_model, model.config.is_encoder_decoder
        self._processes = current_processes()
        count = self._processes.count
        config._set_derived(
            is_peft_model=self.is_peft_model,
            is_encoder_decoder=self.is_encoder_decoder,
            world_size=count,
            global_batch_size=count * config.batch_size,
            global_backward_batch_size=count * config.mini_batch_size * config.gradient_accumulation_steps,
        )
        labels = {
            key: str(value) if not isinstance(value, int | float) else value
            for key, value in config.to_dict().items()
        }
        self.accelerator.init_trackers(config.tracker_project_name, labels, config.tracker_kwargs)

        if ref_model is None and not self.is_peft_model:
            ref_model = create_reference_model(model, num_shared_layers)
        elif num_shared_layers is not None:
            warn_ignored("`num_shared_layers`", "no copy of the model is made with `ref_model` or LoRA")
        if config.gradient_checkpointing:
            versions.activation_checkpointing_enable(model.pretrained_model)
        self._to_device(model)
        if optimizer is None:
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            optimizer = torch.optim.Adam(trainable, lr=config.learning_rate, fused=True)
        self.dataloader = None if dataset is None else self.prepare_dataloader(dataset, data_collator)
        self._processes.copy_from_main(p for p in model.parameters() if p.requires_grad)
        self.model = self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        self.optimizer, self.dataloader, self.lr_scheduler = self.accelerator.prepare(
            optimizer, self.dataloader, lr_scheduler
        )
        self.is_distributed = count > 1
        self.kl_ctl = KLController(
            config.init_kl_coef, config.target if config.adap_kl_ctrl else None, config.horizon
        )
        self.running = RunningMoments()
        self._policy = policy_of(model, model.v_head.summary)
        self.ref_model = ref_model

    @property
    def ref_model(self) -> ModelWithValueHead | None:
        """The reference model. A script may replace it between steps."""
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: ModelWithValueHead | None) -> None:
        self._ref_model = model
        # peft adds an adapter in place, so a wrapper of the same base model contains the adapter too.
        if self.is_peft_model and (model is None or _shares_trained_weights(model, self._policy)):
            self._reference = Reference(self._policy, adapter_off=True)
        elif model is None:
            raise TextEnvError("A model without an adapter needs a `ref_model`.")
        else:
            self._reference = Reference(policy_of(self._to_device(model)), adapter_off=False)

    def prepare_dataloader(
        self, dataset: Any, data_collator: Callable[..., Any] | None = None
    ) -> DataLoader[Any]:
        """Return a loader of shuffled batches of `batch_size`. It drops the last batch if that is short."""
        if self.config.remove_unused_columns and hasattr(dataset, "remove_columns"):
            dataset = dataset.remove_columns(
                [name for name in dataset.column_names if name not in _USED_COLUMNS]
            )
        return DataLoader(
            dataset, self.config.batch_size, shuffle=True, collate_fn=data_collator, drop_last=True
        )

    def generate(
        self,
        query_tensor: Tensor | Sequence[Tensor],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int = _GENERATE_BATCH_SIZE,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Any:
        """Return a list of responses for a list of queries, or a batch of one response for a single query.

        `length_sampler` draws one `max_new_tokens` for every `batch_size` queries. With
        `generate_ref_response`, the result is a pair: the policy's responses, then the reference model's.
        """
        single = isinstance(query_tensor, Tensor)
        queries = [query_tensor] if isinstance(query_tensor, Tensor) else list(query_tensor)
        if any(query.ndim != 1 for query in queries):
            raise TextEnvError("`query_tensor` must be a tensor with one dimension, or a list of them.")
        cut_at_eos = generation_kwargs.pop("remove_padding", not single)
        if generation_kwargs.pop("pad_to_multiple_of", None):
            self._warn_once("`pad_to_multiple_of`", "responses are never padded")
        if length_sampler is None and batch_size != _GENERATE_BATCH_SIZE:
            self._warn_once("`batch_size`", "`generate` sizes its batches by their token count")
        lengths = []
        if length_sampler is not None:
            for name in ("max_new_tokens", "max_length"):
                if generation_kwargs.get(name) is not None:
                    self._warn_once(f"`{name}`", "`length_sampler` sets the length")
            lengths = [int(length_sampler()) for _ in range(0, len(queries), batch_size)]
            generation_kwargs["max_new_tokens"] = max(lengths, default=1)

        def respond(policy: Policy) -> Any:
            player = player_from_kwargs(policy, self.tokenizer, generation_kwargs)
            end_ids = [self.tokenizer.eos_token_id] if cut_at_eos else []
            requests = [player.request(query.tolist(), end_ids=end_ids) for query in queries]
            for index, request in enumerate(requests if lengths else ()):
                limit = min(request.max_new_tokens, lengths[index // batch_size])
                requests[index] = replace(request, max_new_tokens=limit)
            start = [decoder_start(policy.model)] if self.is_encoder_decoder else None
            generations = player.engine.generate(requests)
            rows = [
                (start or (g.request.prompt_ids if return_prompt else [])) + g.token_ids for g in generations
            ]
            responses = [torch.tensor(row, device=self.current_device) for row in rows]
            return responses[0][None] if single else responses

        responses = respond(self._policy)
        if not generate_ref_response:
            return responses
        with self._reference.active():
            return responses, respond(self._reference.policy)

    def step(
        self,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        scores: Sequence[Tensor | float],
        response_masks: Sequence[Tensor] | None = None,
    ) -> dict[str, Any]:
        """Run PPO's epochs on one batch, and return its statistics. Tokens with mask 0 are not trained."""
        config, times = self.config, [time.perf_counter()]
        processes, size = self._processes, config.batch_size
        # From here on, every process has the whole batch, as in a run with one process.
        episodes = processes.gather(
            lambda: batch.episode_contexts(self._policy, queries, responses, response_masks, size)
        )
        if not any(episodes):
            raise TextEnvError("There is no token to train on: every response is empty or wholly masked.")
        raw_scores_B = torch.cat(processes.gather(lambda: [batch.checked_scores(scores, size)]))
        scores_B = advantages.scaled_scores(raw_scores_B, self.running, config)
        contexts = [context for episode in episodes for context in episode]
        scored = processes.gather(
            lambda: [self._score_actions(share)] if (share := processes.share(contexts)) else []
        )
        logprobs_T, values_T, reference_T, kls_T = (
            torch.cat(column).to(self.current_device) for column in zip(*scored, strict=True)
        )
        times.append(time.perf_counter())
        penalties_T = -self.kl_ctl.value * kls_T
        times.append(time.perf_counter())

        sizes = [sum(len(context.actions) for context in episode) for episode in episodes]
        advantages_T, returns_T = advantages.advantages_and_returns(
            scores_B, penalties_T, values_T, sizes, config
        )
        examples = iter(examples_of(contexts, Targets(logprobs_T, values_T, advantages_T, returns_T)))
        trained = [list(islice(examples, len(episode))) for episode in episodes if episode]
        times.append(time.perf_counter())

        update = Update(
            self._policy,
            self.optimizer,
            self.accelerator,
            _update_options(config, processes.count),
            processes,
        )
        seed = int(torch.randint(2**62, ()))
        objective = PPO(
            cliprange=config.cliprange, cliprange_value=config.cliprange_value, vf_coef=config.vf_coef
        )
        reports = update(objective, trained, seed=processes.on_main(lambda: seed))
        if skipped := sum(not report.applied for report in reports):
            cause = "Their mean ratio exceeded `ratio_threshold`, or their gradient was not finite."
            warnings.warn(f"{skipped} of {len(reports)} minibatches were skipped. {cause}", stacklevel=2)
        times.append(time.perf_counter())

        result = stats.rollout_stats(episodes, scores_B, logprobs_T, reference_T, kls_T, self.kl_ctl.value)
        result |= stats.length_stats("queries", queries) | stats.length_stats("responses", responses)
        result |= stats.update_stats(reports, config.vf_coef)
        result["ppo/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        times.append(time.perf_counter())
        result |= {f"time/ppo/{name}": b - a for name, (a, b) in zip(_PHASES, pairwise(times), strict=True)}
        result["time/ppo/total"] = times[-1] - times[0]

        if result["objective/kl"] < -1:
            warnings.warn(
                f"The KL is negative ({result['objective/kl']:.2f}). This happens when responses are not "
                "plain samples at temperature 1. Check `top_k` and `min_length`.",
                stacklevel=2,
            )
        self.kl_ctl.update(result["objective/kl"], len(episodes))
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
        if config.optimize_device_cache or config.optimize_cuda_cache:
            clear_device_cache(garbage_collection=True)
        return result

    def log_stats(
        self,
        stats: Mapping[str, Any],
        batch: Mapping[str, Any],
        rewards: Sequence[Tensor | float],
        columns_to_log: Iterable[str] = _LOGGED_COLUMNS,
    ) -> None:
        """Send a step's statistics to the tracker that `log_with` names. wandb also gets the texts."""
        rewards_B = torch.tensor(self._processes.gather(lambda: map(float, rewards)))
        logs = {
            **stats,
            "env/reward_mean": rewards_B.mean().item(),
            "env/reward_std": advantages.variance(rewards_B).sqrt().item(),
            "env/reward_dist": rewards_B.numpy(),
        }
        if self.config.log_with == "wandb":
            import wandb

            columns = list(columns_to_log)
            if missing := [column for column in columns if column not in batch]:
                raise TextEnvError(f"`batch` has no {missing[0]!r} to log. Its keys are: {', '.join(batch)}.")
            rows = self._processes.gather(
                lambda: zip(*(batch[column] for column in columns), map(float, rewards), strict=True)
            )
            logs = {key: for_wandb(value) for key, value in logs.items()}
            logs["game_log"] = wandb.Table(columns=[*columns, "reward"], data=list(map(list, rows)))
        elif tuple(columns_to_log) != _LOGGED_COLUMNS:
            self._warn_once("`columns_to_log`", "only wandb gets the texts")
        self.current_step += 1
        self.accelerator.log(logs, step=None if self.config.log_with == "wandb" else self.current_step)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the model or its adapter, the value head and the tokenizer."""
        if self._processes.is_main:
            self.accelerator.unwrap_model(self.model).save_pretrained(save_directory)
            self.tokenizer.save_pretrained(save_directory)

    def _warn_once(self, argument: str, reason: str) -> None:
        """Warn about an argument of a method that a script calls at every step."""
        if argument not in self._warned:
            self._warned.add(argument)
            warn_ignored(argument, reason)

    def _to_device(self, model: ModelWithValueHead) -> ModelWithValueHead:
        """Move `model` to the trainer's device, unless it was loaded with a device map."""
        return (
            model if getattr(model.pretrained_model, "hf_device_map", None) else model.to(self.current_device)
        )

    def _score_actions(self, contexts: Sequence[Context]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each action's log-probability, value, reference log-probability and KL divergence."""
        self._policy.eval()
        self._reference.policy.eval()
        with self.accelerator.autocast():
            outputs = self._policy.evaluate(contexts, 1, _PACK_TOKENS)
            logprobs_T, values_T, _ = map(torch.cat, zip(*outputs, strict=True))
            reference_T = torch.cat(self._reference.logprobs(contexts, 1, _PACK_TOKENS)).to(logprobs_T)
            if self.config.kl_penalty == "full":
                kls_T = torch.cat(self._reference.exact_kl(self._policy, contexts, _PACK_TOKENS))
            else:
                kls_T = advantages.sampled_kl(logprobs_T - reference_T, self.config.kl_penalty)
        return logprobs_T.cpu(), values_T.to(logprobs_T).cpu(), reference_T.cpu(), kls_T.cpu()


def _check_trainable(model: ModelWithValueHead) -> None:
    trainable = [parameter for parameter in model.pretrained_model.parameters() if parameter.requires_grad]
    if any(parameter.dtype == torch.float16 for parameter in trainable):
        raise TextEnvError(
            "Adam turns float16 weights into NaN. Load the model in float32, or train a LoRA adapter."
        )
    if not trainable:
        warnings.warn(
            "Only the value head is trainable. Load a saved adapter with is_trainable=True.", stacklevel=3
        )


def _shares_trained_weights(model: ModelWithValueHead, policy: Policy) -> bool:
    trained = {id(parameter) for parameter in policy.model.parameters() if parameter.requires_grad}
    return model.pretrained_model is policy.model or not trained.isdisjoint(map(id, model.parameters()))


def _accelerator(config: PPOConfig) -> Accelerator:
    if ("ACCELERATE_MIXED_PRECISION" in os.environ or launched() > 1) and torch.get_num_threads() == 1:
        torch.set_num_threads(threads.cores_per_process())  # `accelerate launch` exports OMP_NUM_THREADS=1.
    project = ProjectConfiguration(**config.project_kwargs)
    accelerator = machine.accelerator(
        log_with=config.log_with, project_config=project, **config.accelerator_kwargs
    )
    if config.log_with and not accelerator.log_with:
        raise TextEnvError(f"log_with='{config.log_with}' needs that package: pip install {config.log_with}")
    return accelerator


def _update_options(config: PPOConfig, processes: int) -> UpdateOptions:
    return UpdateOptions(
        # Packing bounds the memory, so gradient accumulation becomes one larger minibatch.
        mini_batch_size=config.mini_batch_size * config.gradient_accumulation_steps * processes,
        epochs=config.ppo_epochs,
        temperature=1.0,
        max_grad_norm=config.max_grad_norm,
        pack_tokens=_PACK_TOKENS,
        max_ratio=config.ratio_threshold,
        stop_kl=1.5 * config.target_kl if config.early_stopping else math.inf,
    )
