"""A sector's catalog of specialists and its config, from YAML."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from text_env import TextEnvError

Level = Literal["atomic", "simple", "moderate", "complex", "enterprise"]
LEVELS: tuple[Level, ...] = get_args(Level)
SHIPPED = Path(__file__).with_name("sectors")
Value = TypeVar("Value")
_WORDING = {
    "atomic": "One piece of work.",
    "simple": "A small job.",
    "moderate": "A job in several parts.",
    "complex": "A large job whose parts depend on each other.",
    "enterprise": "A programme of work across the whole organisation.",
}


def _listed(value: Any) -> Any:
    """`simple, Moderate` is a list too."""
    words = value.split(",") if isinstance(value, str) else value
    return [str(word).strip().lower() for word in words] if isinstance(words, list) else words


Levels = Annotated[list[Level], BeforeValidator(_listed), Field(min_length=1)]


class _Section(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, given: Any) -> Any:
        return (
            {key: own for key, own in given.items() if own is not None} if isinstance(given, dict) else given
        )


class Specialist(_Section):
    id: str = Field(min_length=1)
    role: str = Field(min_length=1)
    description: str = Field(min_length=1)
    complexity_affinity: Levels = list(LEVELS)
    avg_latency_ms: float = Field(default=3000, gt=0)


class _Metadata(_Section):
    sector_name: str = ""
    sector_description: str = ""
    contradiction_pairs: list[tuple[str, str]] = []


class _Catalog(_Section):
    metadata: _Metadata = _Metadata()
    specialists: list[Specialist] = Field(min_length=2)


class Options(_Section):
    name: str = ""
    description: str = ""
    use_llm_task_generation: bool = False
    llm_task_model: str | None = None
    task_cache_size: int = Field(default=50, ge=1)


class _Curriculum(_Section):
    phase1_task_types: Levels = ["atomic", "simple"]
    phase2_task_types: Levels = ["moderate"]
    phase3_task_types: Levels = ["complex", "enterprise"]
    phase1_advance_threshold: float = 0.6
    phase2_advance_threshold: float = 0.8
    phase_advance_window: int = Field(default=200, ge=1)
    phase_min_episodes: int = Field(default=500, ge=1)


class _Config(_Section):
    sector: Options = Options()
    curriculum: _Curriculum = _Curriculum()


@dataclass(frozen=True)
class Sector:
    name: str
    description: str
    specialists: dict[str, Specialist]
    rivals: list[tuple[str, str]]
    """Pairs whose results may contradict each other."""
    wording: dict[str, str]
    """Of each level."""
    options: Options
    settings: dict[str, Any]
    """The curriculum, under the flags' names."""


def load_sector(catalog_file: Path, config_file: Path) -> Sector:
    catalog, config = _read(catalog_file, _Catalog), _read(config_file, _Config)
    if not config.model_fields_set:
        raise TextEnvError(f"{config_file} has neither a `sector` nor a `curriculum`. Is it the config?")
    for field in "id", "description":
        seen = [" ".join(getattr(own, field).casefold().split()) for own in catalog.specialists]
        if twice := next((own for own in seen if seen.count(own) > 1), None):
            raise TextEnvError(f"{catalog_file} has two specialists with the {field} '{twice}'.")
    specialists = {own.id: own for own in catalog.specialists}
    for pair in catalog.metadata.contradiction_pairs:
        if len(set(pair) & specialists.keys()) != 2:
            raise TextEnvError(
                f"{catalog_file}: the contradiction pair {list(pair)} must name two specialists' ids."
            )
    plan = config.curriculum
    phases = [
        f"{','.join(plan.phase1_task_types)}:{plan.phase1_advance_threshold}",
        f"{','.join(plan.phase2_task_types)}:{plan.phase2_advance_threshold}",
        ",".join(plan.phase3_task_types),
    ]
    settings = {
        "curriculum_window": plan.phase_advance_window,
        "curriculum_min_episodes": plan.phase_min_episodes,
    }
    return Sector(
        config.sector.name or catalog.metadata.sector_name or "Work",
        config.sector.description or catalog.metadata.sector_description,
        specialists,
        catalog.metadata.contradiction_pairs,
        _WORDING | _wording(config_file.with_name("complexity_descriptions.yaml")),
        config.sector,
        {"curriculum": phases, **settings},
    )


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _wording(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    given = _read(path, dict[str, Any])
    nested = (own for own in given.values() if isinstance(own, dict) and own.keys() & _WORDING.keys())
    texts = {level: text for level, text in next(nested, given).items() if level in _WORDING}
    if not texts or not all(isinstance(text, str) for text in texts.values()):
        raise TextEnvError(f"{path} must hold a line such as `atomic: One piece of work.` for each level.")
    return {level: " ".join(text.split()) for level, text in texts.items()}


def _read(path: Path, kind: type[Value]) -> Value:
    try:
        with path.open("rb") as file:
            return TypeAdapter(kind).validate_python(yaml.safe_load(file))
    except OSError as error:
        raise TextEnvError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise TextEnvError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(f"number {own + 1}," if isinstance(own, int) else own for own in fault["loc"])
        message = re.sub(r" or instance of \w+", "", fault["msg"])
        raise TextEnvError(f"{path}, at {place or 'the top'}: {message}.") from None
