"""The groups of settings that each command needs, and their conversion from and to flat names."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationError, model_validator
from pydantic.fields import FieldInfo

from ..errors import TextEnvError
from . import groups
from .groups import Group, setting
from .secrets import without_secrets

DEFAULT_LEARNING_RATES: dict[Any, float] = {True: 3e-4, False: 1.5e-5}
"""With LoRA and without it."""


class PlaySettings(Group):
    """Everything that is needed to play episodes. Build it with `from_flat`."""

    title = "Task"

    task: str | None = setting("calculator", "A registered task, or a .py file that defines `task`.", "TASK")
    task_args: dict[str, Any] = setting({}, "The task's options. `text-env tasks` lists them.")
    seed: int = setting(0, "Seeds the training problems, the sampling and new weights.", ge=0, lt=2**32)
    model: groups.ModelSettings
    rollout: groups.RolloutSettings
    sampling: groups.SamplingSettings
    dialect: groups.DialectSettings
    held_out: groups.HeldOutSettings
    judge: groups.JudgeSettings
    characters: groups.CharacterSettings
    requests: groups.RequestSettings

    @classmethod
    def group_classes(cls) -> dict[str, type[Group]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {
            name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Group)
        }

    @classmethod
    def sections(cls) -> dict[str, dict[str, FieldInfo]]:
        """For the title of each group, its settings by flat name."""
        classes = cls.group_classes()
        ungrouped = {name: field for name, field in cls.model_fields.items() if name not in classes}
        return {cls.title: ungrouped} | {group.title: _fields_by_flag(group) for group in classes.values()}

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        return {name: field for section in cls.sections().values() for name, field in section.items()}

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Sort settings into their groups and validate them. Missing ones get their defaults."""
        rest = dict(values)
        grouped = {
            name: {flag: rest.pop(flag) for flag in _fields_by_flag(group) if flag in rest}
            for name, group in cls.group_classes().items()
        }
        try:
            return cls.model_validate(grouped | rest)
        except ValidationError as error:
            raise TextEnvError(" ".join(_describe(fault, grouped) for fault in error.errors())) from None

    def to_flat(self, **dump_options: Any) -> dict[str, Any]:
        """Return the settings by flat name. The options are those of pydantic's `model_dump`."""
        values = self.model_dump(by_alias=True, **dump_options)
        grouped = [values.pop(name) for name in self.group_classes()]
        return values | {flag: value for group in grouped for flag, value in group.items()}

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which some settings, given by flat name, have other values."""
        return self.from_flat(self.to_flat(exclude_unset=True) | changes)

    @model_validator(mode="after")
    def _check_thinking_budget(self) -> Self:
        budget = self.dialect.thinking_token_budget or 0
        is_chosen = "max_new_tokens" in self.sampling.model_fields_set
        if is_chosen and budget >= self.sampling.max_new_tokens:
            raise ValueError(
                f"A thinking_token_budget of {budget} leaves no room for an answer, because max_new_tokens "
                f"is {self.sampling.max_new_tokens}"
            )
        return self


class EvalSettings(PlaySettings):
    """The settings of `text-env eval`."""

    output_dir: str | None = setting(
        None,
        "Store the episodes in this folder, to view them or use them for a warm start.",
        "DIR",
        min_length=1,
    )
    trials: int = setting(
        1, "Play each problem this often, and report pass@k and pass^k.", "K", ge=1, le=1024
    )
    pass_score: float = setting(1.0, "An episode passes with at least this score.", "SCORE")
    endpoint: groups.EndpointSettings
    vllm: groups.VLLMSettings

    @model_validator(mode="after")
    def _check_across_groups(self) -> Self:
        _check_vllm_has_the_weights(self.vllm, self.model)
        return self


class TrainSettings(PlaySettings):
    """The settings of `text-env train`."""

    steps: groups.StepSettings
    algorithm: groups.AlgorithmSettings
    kl: groups.KLSettings
    teacher: groups.TeacherSettings
    lora: groups.LoraSettings
    sharding: groups.ShardingSettings
    vllm: groups.VLLMSettings
    off_policy: groups.OffPolicySettings
    warm_start: groups.WarmStartSettings
    curriculum: groups.CurriculumSettings
    validation: groups.ValidationSettings
    checkpoints: groups.CheckpointSettings
    run: groups.RunSettings

    @model_validator(mode="after")
    def _check_across_groups(self) -> Self:
        if self.held_out.split == "train":
            raise ValueError("A run is evaluated on held-out problems, so eval_split cannot be train")
        if self.sampling.temperature == 0:
            raise ValueError("RL learns from sampled tokens, so temperature must be above 0")
        if self.model.dtype == "bfloat16" and not self.lora.enabled:
            raise ValueError("bfloat16 weights would lose most updates to rounding, so use LoRA or float32")
        if self.model.load_in_4bit and not self.lora.enabled:
            raise ValueError("4-bit weights cannot be trained, so load_in_4bit needs use_peft")
        if self.model.load_in_4bit and self.sharding.enabled:
            raise ValueError("4-bit weights cannot be sharded, so choose either load_in_4bit or fsdp")
        if self.algorithm.name == "distill" and (self.teacher.model is None or self.kl.coef):
            raise ValueError("The algorithm distill needs a teacher_model, and takes no kl_coef")
        if self.teacher.model and self.sharding.enabled:
            raise ValueError("A teacher cannot be used with fsdp")
        if self.off_policy.overlap and not self.vllm.enabled:
            raise ValueError(
                "overlap_rollouts needs use_vllm, as the local engine uses the weights in training"
            )
        _check_vllm_has_the_weights(self.vllm, self.model)
        sampling = self.sampling
        if self.vllm.enabled and sampling.temperature != 1 and (sampling.top_k or sampling.top_p < 1):
            raise ValueError(
                "vLLM cannot report log-probabilities after temperature but before top_k and top_p. With "
                "use_vllm, either set temperature to 1, or top_k to 0 and top_p to 1"
            )
        if self.steps.max_steps == 0 and self.warm_start.source is None:
            raise ValueError("With max_steps 0 and no warm_start there is nothing to train")
        return self

    @property
    def learning_rate(self) -> float:
        return self.steps.learning_rate or DEFAULT_LEARNING_RATES[self.lora.enabled]

    @property
    def evaluated(self) -> dict[Any, int]:
        """How many problems the run plays of each held-out split."""
        split, counts = self.held_out.split, {"validation": self.validation.episodes}
        return counts | {split: max(self.held_out.episodes, counts.get(split, 0))}

    def to_stored(self) -> dict[str, Any]:
        """Return the settings as a run's config.yaml stores them.

        That file can also start a new run through --config, so it must not ask to resume one.
        """
        values = self.to_flat(mode="json") | {"learning_rate": self.learning_rate}
        return {
            key: value
            for key, value in values.items()
            if key not in ("resume_from_checkpoint", "dry_run", "base_model")
        }


def _check_vllm_has_the_weights(vllm: groups.VLLMSettings, model: groups.ModelSettings) -> None:
    if vllm.enabled and model.load_in_4bit:
        raise ValueError(
            "vLLM would not have the same 4-bit weights, so use_vllm cannot go with load_in_4bit"
        )


def _fields_by_flag(group: type[Group]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in group.model_fields.items()}


def _describe(fault: Any, group_names: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence that uses the setting's flat name."""
    message, location = fault["msg"].removeprefix("Value error, "), fault["loc"]
    if location and location[0] in group_names:
        location = location[1:]
    if not location:
        return f"{message}."
    value = without_secrets(fault["input"], str(location[0]))
    return f"Wrong value {value!r} for {location[0]}: {message[0].lower()}{message[1:]}."
