"""Every setting, declared once, in the group of the component that uses it.

Users see one flat list of names, the same for flags, YAML keys and the arguments of `train`. That name is
the field's name, unless the field gives another as its `flag`.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

DialectName = Literal["request_call", "chat", "line"]
ConstraintMode = Literal["off", "legal", "calls", "required"]
Schedule = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
CUSTOM = "custom:"
"""A run stores an algorithm of the user's own as this prefix and the name of its class."""
_MAX_EPISODES = 10**7
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)([dhms])"


def setting(
    default: Any,
    text: str,
    placeholder: str = "",
    flag: str | None = None,
    fitted: bool = False,
    **limits: Any,
) -> Any:
    """Declare a setting. `--help` shows its `text`, and the `placeholder` in place of its value.

    A `fitted` setting that nobody has set gets its value from the model, in `rollout/fitting.py`. Its
    `default` applies where there is no model.
    """
    extra: dict[str, Any] = {"placeholder": placeholder, "fitted": fitted}
    return Field(default, description=text, alias=flag, json_schema_extra=extra, **limits)


class Group(BaseModel):
    """A frozen group of settings. `title` is its heading in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    title: ClassVar[str]

    @field_validator("*", mode="before")
    @classmethod
    def _accept_paths_and_refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "resume_from_checkpoint" and value is not None:
            return str(getattr(value, "path", value))  # It also accepts a Run, and true for auto.
        # YAML reads `no` and `off` as false, which pydantic would accept as the number 0.
        if info.field_name == "constrain" and (value is False or value is None):
            return "off"
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("Input should not be true or false")
        return str(value) if isinstance(value, Path) else value


class ModelSettings(Group):
    title = "Model and hardware"

    name_or_path: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A model on the Hugging Face hub, or a folder.",
        "MODEL",
        flag="model_name_or_path",
        min_length=1,
    )
    base_model: str | None = setting(
        None, "The new place of an adapter's base model, if that has moved.", "MODEL", min_length=1
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "auto uses CUDA if present, else the CPU."
    )
    dtype: Literal["float32", "bfloat16", "auto"] = setting(
        "auto", "The type of the weights. auto is bfloat16 with LoRA on a GPU that has it, else float32."
    )
    load_in_4bit: bool = setting(False, "Quantise the linear layers to NF4. With LoRA, this is QLoRA.")
    trust_remote_code: bool = setting(False, "Let a model run the Python code that comes with it.")
    num_threads: int | None = setting(
        None, "The number of CPU threads. By default, this process's share of the cores.", ge=1, le=4096
    )
    fast_path: bool = setting(True, "Compute shared prefixes once, if the model allows it.")
    cache_tokens: int | None = setting(
        None,
        "The size of the KV cache in tokens. By default, what fits in 1 GB, or in a share of a GPU.",
        ge=1,
    )


class DialectSettings(Group):
    title = "Tool-call format and thinking"

    name: DialectName = setting(
        "request_call",
        "How tool calls are written. By default the task's choice, or else chat if the model has a template.",
        flag="dialect",
        fitted=True,
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Options for the chat template, such as enable_thinking=false."
    )
    picture_size: int | None = setting(
        None,
        "The longest side of a picture, as the model sees it. By default, no tile is spent on enlarging one.",
        ge=1,
    )
    thinking_token_budget: int | None = setting(
        None, "The maximum number of thinking tokens in a turn.", ge=0
    )
    thinking_start: str = setting("<think>", "The text that opens a thinking block.", min_length=1)
    thinking_end: str = setting("</think>", "The text that closes a thinking block.", min_length=1)
    thinking_forced_end: str | None = setting(
        None, "The text inserted when the budget is used up. By default, thinking_end on a separate line."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.thinking_forced_end is not None and self.thinking_end not in self.thinking_forced_end:
            raise ValueError(f"thinking_forced_end must contain {self.thinking_end}, to close the block")
        return self


class SamplingSettings(Group):
    title = "Sampling"

    max_new_tokens: int = setting(
        8192,
        "The maximum number of tokens in a turn. By default, a quarter of the context, up to 8192.",
        fitted=True,
        ge=1,
    )
    temperature: float = setting(1.0, "The sampling temperature. 0 is greedy, and is for eval only.", ge=0)
    top_k: int = setting(0, "Sample from this many of the likeliest tokens. 0 keeps all of them.", ge=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens with this total probability.", gt=0, le=1)
    constrain: ConstraintMode = setting(
        "legal",
        "legal follows a simulation's legal_calls. calls also holds any call to its tool's schema, and "
        "required makes each turn such a call.",
    )


class RolloutSettings(Group):
    title = "Episodes and tools"

    max_turns: int = setting(8, "The maximum number of turns in an episode, over all its contexts.", ge=1)
    max_length: int | None = setting(
        None, "The maximum number of tokens in a context. The model's context window also applies.", ge=2
    )
    history: int | None = setting(
        None,
        "Keep only this many earlier turns in the context. At 0, the latest result opens a new one.",
        ge=0,
    )
    max_tool_response: int = setting(
        2**18,
        "Tool results are cut to this many characters. By default, twice the context's tokens.",
        fitted=True,
        ge=1,
    )
    tool_timeout: float | None = setting(
        60.0, "The time limit of a call. With none, tools run on the main thread.", "SECONDS", gt=0, le=1e6
    )
    tool_mode: Literal["thread", "process"] = setting(
        "thread", "Where task code runs. Use process if it computes, may crash or needs the main thread."
    )
    tool_concurrency: int = setting(
        64,
        "How many episodes may run task code at once. Use 1 if that code is not thread-safe.",
        ge=1,
        le=4096,
    )
    overlap_tools: bool = setting(
        False, "Keep decoding while other episodes wait for tools. Results then repeat only up to rounding."
    )
    rollout_batch_size: int = setting(
        32, "The maximum number of episodes in progress at once. Training on a GPU derives it.", ge=1
    )
    max_failures: int = setting(
        32,
        "Stop after this many time-outs, crashes or failures of a tool, a judge or an endpoint in a row.",
        ge=1,
    )


class HeldOutSettings(Group):
    title = "Held-out evaluation"

    episodes: int = setting(
        200,
        "The number of episodes before and after training. 0 skips both.",
        flag="eval_episodes",
        ge=0,
        le=_MAX_EPISODES,
    )
    split: Literal["test", "validation", "train"] = setting(
        "test",
        "Use validation while you tune settings. With eval, train collects episodes for a warm start.",
        flag="eval_split",
    )


class JudgeSettings(Group):
    title = "LLM judge"

    model: str | None = setting(
        None,
        "Turns the judge on. It names a model at judge_endpoint, on the hub or in a folder.",
        "MODEL",
        flag="judge_model",
        min_length=1,
    )
    endpoint: str | None = setting(
        None, "An OpenAI-compatible address, such as http://host:8000/v1.", "URL", flag="judge_endpoint"
    )
    key_variable: str | None = setting(
        None, "The environment variable that holds its API key.", "VARIABLE", flag="judge_key_variable"
    )
    rubric: dict[str, str] = setting(
        {}, 'The criteria, such as clarity="0-5 The answer is clear."', "NAME=CRITERION", flag="judge_rubric"
    )
    weight: float = setting(1.0, "The reward for a perfect score from the judge.", flag="judge_weight", gt=0)
    max_tokens: int = setting(1024, "The maximum number of tokens in a reply.", flag="judge_max_tokens", ge=1)
    attempts: int = setting(
        3, "How many times the judge is asked until its reply can be used.", flag="judge_attempts", ge=1
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.endpoint and not self.model:
            raise ValueError("judge_endpoint needs judge_model, the name that the server knows the model by")
        return self


class CharacterSettings(Group):
    title = "Characters"

    players: dict[str, str] = setting(
        {},
        "Who plays a character: policy, start, random, a model or a run.",
        "NAME=PLAYER",
        flag="characters",
    )
    eval_players: dict[str, str] = setting(
        {}, "Who plays it on held-out problems.", "NAME=PLAYER", flag="eval_characters"
    )
    endpoint: str | None = setting(
        None,
        "The models that those two settings name are served at this address.",
        "URL",
        flag="character_endpoint",
    )
    key_variable: str | None = setting(
        None, "The environment variable that holds its API key.", "VARIABLE", flag="character_key_variable"
    )
    temperature: float = setting(
        1.0, "The characters' sampling temperature.", flag="character_temperature", ge=0
    )
    max_tokens: int = setting(
        256, "The maximum number of tokens in a reply.", flag="character_max_tokens", ge=1
    )


class TeacherSettings(Group):
    title = "On-policy distillation"

    model: str | None = setting(
        None,
        "A model or a run to imitate on the student's own episodes. It replaces the reward, unless an "
        "algorithm is named too.",
        "MODEL",
        flag="teacher_model",
        min_length=1,
    )
    coef: float = setting(
        1.0, "The weight of the mean reverse KL per token in the loss.", flag="teacher_coef", gt=0
    )


class RequestSettings(Group):
    title = "Requests to endpoints, for judges and served models"

    timeout: float = setting(
        120.0, "How long a server may stay silent.", "SECONDS", flag="endpoint_timeout", gt=0, le=1e6
    )
    retries: int = setting(
        3, "The number of retries after a time-out, a 429 or a server error.", flag="endpoint_retries", ge=0
    )
    concurrency: int = setting(
        8, "The maximum number of open requests to one endpoint.", flag="endpoint_concurrency", ge=1, le=1024
    )


class EndpointSettings(Group):
    title = "Evaluating a served model"

    url: str | None = setting(
        None, "Evaluate the model at this OpenAI-compatible address.", "URL", flag="endpoint"
    )
    model: str | None = setting(
        None, "The model's name, if the server has several.", "NAME", flag="endpoint_model", min_length=1
    )
    key_variable: str | None = setting(
        None, "The environment variable that holds the API key.", "VARIABLE", flag="endpoint_key_variable"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url is None and self.model is not None:
            raise ValueError("endpoint_model needs endpoint, the address of its server")
        return self


class RunSettings(Group):
    title = "The run and its logs"

    output_dir: str | None = setting(
        None, "The run folder. By default, a new one in runs/.", "DIR", min_length=1
    )
    resume_from_checkpoint: str | None = setting(
        None,
        "The run to resume. auto starts output_dir, or resumes it if it exists.",
        "DIR|auto",
        min_length=1,
    )
    max_time: str | None = setting(
        None, "Stop early enough to evaluate and save within this time, such as 8h or 1h30m.", "DURATION"
    )
    dry_run: bool = setting(False, "Take two steps, report their time and memory, and store nothing.")
    report_to: list[Literal["tensorboard", "wandb", "trackio"]] | None = setting(
        None, "Send metrics and transcripts to tensorboard, wandb or trackio.", "TRACKER"
    )
    max_transcript_mb: float = setting(
        2000.0, "Past this size, each step stores only its best and worst episodes and a sample.", "MB", ge=0
    )

    @field_validator("report_to", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        return _as_list(value)

    @field_validator("max_time")
    @classmethod
    def _check_duration(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(f"(?:{_DURATION_PART} ?)+", value):
            raise ValueError("It must be numbers with d, h, m or s after them, as in 8h or 1h30m")
        return value

    @property
    def max_seconds(self) -> float | None:
        parts = re.findall(_DURATION_PART, self.max_time or "")
        return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts) if parts else None


class CheckpointSettings(Group):
    title = "Checkpoints"

    save_steps: int = setting(0, "Keep a checkpoint every this many steps. 0 keeps no extra ones.", ge=0)
    save_minutes: float = setting(10.0, "Replace the latest checkpoint this often.", "MINUTES", gt=0)
    save_total_limit: int | None = setting(
        None, "The maximum number of checkpoints. The latest and the best are always kept.", ge=1
    )


class ValidationSettings(Group):
    title = "Validation during training"

    steps: int = setting(
        0, "Validate every this many steps, and at the last step. 0 turns it off.", flag="eval_steps", ge=0
    )
    episodes: int = setting(
        64, "The number of episodes in each validation.", flag="validation_episodes", ge=2, le=_MAX_EPISODES
    )
    early_stopping_patience: int | None = setting(
        None, "Stop after this many validations in a row that do not beat the best score.", ge=1
    )
    load_best_model_at_end: bool = setting(
        False, "Make the checkpoint with the best validation score the final model, and evaluate that."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in "early_stopping_patience", "load_best_model_at_end":
            if getattr(self, name) and not self.steps:
                raise ValueError(f"{name} uses the validation score, so it needs eval_steps")
        return self


class StepSettings(Group):
    title = "Steps and the optimiser"

    max_steps: int = setting(50, "The number of RL steps. 0 runs only the warm start.", ge=0)
    batch_size: int = setting(16, "The number of episodes that each step plays.", ge=1, le=2**16)
    mini_batch_size: int = setting(8, "The number of episodes in each optimiser step.", ge=1)
    batch_turns: int | None = setting(
        None,
        "Play about this many turns in each step. batch_size then sizes only the first step.",
        ge=1,
        le=2**20,
    )
    mini_batch_turns: int | None = setting(
        None, "The number of turns in each optimiser step, in place of mini_batch_size.", ge=1
    )
    ppo_epochs: int = setting(1, "The number of passes over each batch.", ge=1)
    learning_rate: float | None = setting(
        None, "AdamW's peak rate in RL. By default, 3e-4 with LoRA and 1.5e-5 without.", "RATE", gt=0
    )
    lr_scheduler_type: Schedule = setting(
        "constant", f"One of transformers' schedules: {', '.join(get_args(Schedule))}.", "NAME"
    )
    lr_scheduler_kwargs: dict[str, Any] = setting({}, "The schedule's options, such as min_lr_rate=0.1.")
    warmup_steps: float = setting(
        0,
        "The learning rate rises from 0 over this many steps. Below 1, it is a share of max_steps.",
        "N",
        ge=0,
    )
    weight_decay: float = setting(0.0, "AdamW's weight decay. Biases and norms do not decay.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Gradients are clipped to this norm.", gt=0)
    pack_tokens: int = setting(
        1024,
        "The maximum number of tokens in a backward pass. It changes memory use, not results. Training on a "
        "GPU derives it.",
        ge=1,
    )
    gradient_checkpointing: bool = setting(
        False, "Recompute activations, which saves memory and costs time. Training on a GPU derives it."
    )
    torch_compile: bool = setting(
        False, "Compile the decoding passes on a GPU. By default, a run does so if it is long enough to gain."
    )
    bf16_gradients: bool = setting(
        True, "On a CPU that has bfloat16, the backward pass of a float32 model multiplies in bfloat16."
    )


class VLLMSettings(Group):
    title = "Rollouts on vLLM servers"

    enabled: bool = setting(False, "Generate on vLLM servers, and not in this process.", flag="use_vllm")
    urls: list[str] | None = setting(
        None, "The address of each server, such as http://host:8000.", "URL", flag="vllm_server_base_url"
    )
    timeout: float = setting(
        240.0,
        "How long a server may stay silent or away.",
        "SECONDS",
        flag="vllm_server_timeout",
        gt=0,
        le=1e6,
    )

    @field_validator("urls", mode="before")
    @classmethod
    def _accept_one_text(cls, value: Any) -> Any:
        texts = _as_list(value)
        if not isinstance(texts, list | tuple):
            return texts
        urls = [
            url.rstrip("/").removesuffix("/v1")
            for text in texts
            for url in str(text).replace(",", " ").split()
        ]
        for url in urls:
            address = urlsplit(url)
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError("An address must look like http://host:8000")
        return list(dict.fromkeys(urls))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and not self.urls:
            raise ValueError("use_vllm needs vllm_server_base_url. A run's stored address is never contacted")
        return self


class OffPolicySettings(Group):
    title = "Training with vLLM"

    weights_dir: str | None = setting(
        None,
        "A folder that the servers can read, for passing weights to them. By default, the run folder.",
        "DIR",
        flag="vllm_weights_dir",
        min_length=1,
    )
    overlap: bool = setting(
        False,
        "Play the next step's episodes during the update. Their weights are then one step old.",
        flag="overlap_rollouts",
    )
    correction: bool = setting(
        True,
        "Weight each action by the ratio of the trainer's probability to vLLM's.",
        flag="vllm_importance_sampling_correction",
    )
    mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = setting(
        "token_truncate",
        "Take that ratio for each token or episode. Outside its bounds, truncate it or set it to 0.",
        flag="vllm_importance_sampling_mode",
    )
    clip_max: float | None = setting(
        3.0, "Its upper bound.", "RATIO", "vllm_importance_sampling_clip_max", ge=1
    )
    clip_min: float | None = setting(
        None, "Its lower bound.", "RATIO", "vllm_importance_sampling_clip_min", ge=0, le=1
    )


class ShardingSettings(Group):
    title = "Sharding"

    enabled: bool = setting(
        False, "Shard the weights, gradients and optimiser state over the processes, with FSDP2.", flag="fsdp"
    )


class AlgorithmSettings(Group):
    title = "PPO and GRPO"

    name: str = setting(
        "ppo", "The RL algorithm. distill follows only a teacher.", "ppo|grpo|distill", flag="algorithm"
    )
    num_generations: int = setting(4, "GRPO's group size: the number of episodes for each problem.", ge=2)
    kl_on_equal_groups: bool = setting(
        True, "Apply GRPO's KL penalty to groups with equal scores too. false is faster."
    )
    cliprange: float = setting(0.2, "The clip range of the probability ratio.", gt=0)
    epsilon_high: float | None = setting(
        None,
        "The clip range above 1. By default, cliprange. For cispo, the largest ratio: by default, 5.",
        gt=0,
    )
    entropy_coef: float = setting(0.0, "The weight of a bonus for the mean entropy per token.", ge=0)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = setting(
        "dapo", "GRPO's loss. dapo averages over tokens, and grpo over each episode first."
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group",
        "GRPO divides scores by the standard deviation of their group or of the batch, or not at all.",
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "GRPO clips each token's ratio, or their geometric mean in a sequence, as GSPO does."
    )
    mask_truncated_completions: bool = setting(
        False, "GRPO does not train on episodes that max_new_tokens or max_length cut off."
    )
    dynamic_sampling: bool = setting(
        False, "GRPO replaces groups with equal scores by playing further problems, as DAPO does."
    )
    dynamic_sampling_rounds: int = setting(4, "The maximum number of rollouts in such a step.", ge=2)
    gamma: float = setting(1.0, "PPO's discount factor, for each token that the model writes.", gt=0, le=1)
    lam: float = setting(1.0, "GAE's lambda. Below 1, distant rewards depend on the critic.", ge=0, le=1)
    turn_gamma: float | None = setting(
        None, "The discount factor for each turn. It turns on credit by turn, in PPO or GRPO.", gt=0, le=1
    )
    turn_lam: float | None = setting(
        None, "GAE's lambda for each turn. It also turns on credit by turn.", ge=0, le=1
    )
    episodes_per_problem: int = setting(
        1, "PPO by turn plays each problem this often, and compares the episodes with each other.", ge=1
    )
    critic_hidden_size: int = setting(
        0, "The size of the critic's hidden layer. 0 makes it linear.", ge=0, le=2**14
    )
    cliprange_value: float = setting(0.2, "PPO's clip range for the change in value.", gt=0)
    vf_coef: float = setting(0.1, "The weight of PPO's value loss.", ge=0)

    @model_validator(mode="before")
    @classmethod
    def _cap_cispo_as_trl_does(cls, values: Any) -> Any:
        given = values if isinstance(values, dict) else {}
        return (
            given | {"epsilon_high": 5.0} if is_cispo(given) and given.get("epsilon_high") is None else values
        )

    @property
    def is_by_turn(self) -> bool:
        return self.turn_gamma is not None or self.turn_lam is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_by_turn and (self.gamma, self.lam) != (1, 1):
            raise ValueError(
                "gamma and lam count tokens, and turn_gamma and turn_lam count turns, so choose one pair"
            )
        if self.name == "ppo" and self.episodes_per_problem > 1 and not self.is_by_turn:
            raise ValueError("episodes_per_problem needs credit by turn, so set turn_gamma or turn_lam too")
        return self

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in ("ppo", "grpo", "distill") and not name.startswith(CUSTOM):
            raise ValueError("Input should be 'ppo', 'grpo' or 'distill'")
        return name

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _accept_booleans(cls, value: Any) -> Any:
        return {"true": "group", "false": "none", "none": "none"}.get(str(value).lower(), value)


class KLSettings(Group):
    title = "KL penalty"

    coef: float = setting(
        0.0, "The weight of the KL penalty. At 0, no reference model is run.", flag="kl_coef", ge=0
    )
    target: float | None = setting(
        None, "Adapt kl_coef so that the KL per episode approaches this.", "NATS", flag="kl_target", gt=0
    )
    horizon: int = setting(
        10_000, "kl_coef changes by at most about a fifth over this many episodes.", flag="kl_horizon", ge=1
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.target is not None and self.coef == 0:
            raise ValueError("kl_target adapts kl_coef, so kl_coef must start above 0")
        return self


class LoraSettings(Group):
    title = "LoRA"

    enabled: bool = setting(True, "Train a LoRA adapter. false trains every weight.", flag="use_peft")
    rank: int = setting(8, "The rank of the adapter.", flag="lora_r", ge=1, le=2**14)
    alpha: int = setting(16, "The adapter is scaled by lora_alpha / lora_r.", flag="lora_alpha", ge=1)
    target_modules: list[str] | None = setting(
        None,
        "The layers to adapt. By default, the text model's linear layers, except routers and routed experts.",
        "LAYER",
        flag="lora_target_modules",
    )


class WarmStartSettings(Group):
    title = "Warm start: supervised fine-tuning (SFT) before RL"

    source: str | None = setting(
        None,
        "The source of demonstrations: a scripted policy, a run folder, or a file of episodes or chat logs.",
        "POLICY|DIR|FILE",
        flag="warm_start",
        min_length=1,
    )
    episodes: int = setting(
        256,
        "The number of demonstrations. Stored episodes are taken best first. Chat logs default to all.",
        flag="warm_start_episodes",
        ge=1,
        le=_MAX_EPISODES,
    )
    min_score: float | None = setting(
        None, "Use only demonstrations with at least this score.", "SCORE", flag="warm_start_min_score"
    )
    epochs: int = setting(1, "The number of passes over the demonstrations.", flag="warm_start_epochs", ge=1)
    batch_size: int = setting(
        8, "The number of demonstrations in each optimiser step.", flag="warm_start_batch_size", ge=1
    )
    learning_rate: float | None = setting(
        None,
        "The peak rate in SFT. By default, learning_rate.",
        "RATE",
        flag="warm_start_learning_rate",
        gt=0,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.source is None and self.min_score is not None:
            raise ValueError("warm_start_min_score filters demonstrations, so it needs warm_start")
        return self


class CurriculumSettings(Group):
    title = "Curriculum"

    phases: list[str] | None = setting(
        None,
        "Each phase's levels, and the mean score that ends it, as in: easy:0.6 medium,hard:0.8 expert",
        "PHASE",
        flag="curriculum",
    )
    window: int = setting(200, "That mean covers this many recent episodes.", flag="curriculum_window", ge=1)
    min_episodes: int = setting(
        500, "The minimum number of episodes in a phase.", flag="curriculum_min_episodes", ge=1
    )
    review: float = setting(
        0.2, "The share of problems from the levels of earlier phases.", flag="curriculum_review", ge=0, lt=1
    )

    @field_validator("phases", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        return _as_list(value)


def _as_list(value: Any) -> Any:
    """A single name stands for a list of one, and `none` stands for no list."""
    names = [value] if isinstance(value, str) else value
    return None if names == ["none"] else names


def is_cispo(layer: Mapping[str, Any]) -> bool:
    return layer.get("algorithm") == "grpo" and layer.get("loss_type") == "cispo"
