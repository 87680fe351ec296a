"""The `delegation` task: its options, policies and default settings."""

import logging
from functools import partial
from pathlib import Path

from text_env import Endpoint, Task, TextEnvError

from . import policies
from .jobs import draw_job, job_text
from .phases import warn_of_unreachable_phases
from .sector import LEVELS, SHIPPED, load_sector
from .simulation import INSTRUCTIONS, Delegation
from .writer import write


def task(
    sector: str = "software",
    catalog: Path | None = None,
    config: Path | None = None,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    endpoint_key_variable: str | None = None,
    specialists: str | None = None,
) -> Task:
    """Delegate the parts of a job to the right specialists in the right order, at five curriculum levels.

    Args:
        sector: software, events, or a folder that contains catalog.yaml and config.yaml.
        catalog: A file to use instead of the sector's catalog.yaml.
        config: A file to use instead of the sector's config.yaml.
        endpoint: The URL of a served model that rewords the training problems.
        endpoint_model: The name of that model. The default is llm_task_model in the config.
        endpoint_key_variable: The environment variable that contains the endpoint's API key.
        specialists: A model, a run or start, which writes the specialists' reports.
    """
    shipped = sorted(path.name for path in SHIPPED.iterdir())
    folder = SHIPPED / sector if sector in shipped else Path(sector)
    if not folder.is_dir():
        raise TextEnvError(
            f"sector must be {', '.join(shipped)} or a folder, but there is no folder named {sector}."
        )
    loaded_sector = load_sector(catalog or folder / "catalog.yaml", config or folder / "config.yaml")
    warn_of_unreachable_phases(loaded_sector)
    writer = None
    if endpoint is not None:
        if not (model := endpoint_model or loaded_sector.options.llm_task_model):
            raise TextEnvError(
                "The endpoint needs a model name. Pass endpoint_model=NAME, or set llm_task_model in the "
                "config."
            )
        writer = partial(write, loaded_sector, Endpoint(endpoint, model, key_variable=endpoint_key_variable))
    elif loaded_sector.options.use_llm_task_generation:
        logging.getLogger(__name__).warning(
            "The config sets use_llm_task_generation, but there is no endpoint, so problems use the "
            "catalog's wording. Pass endpoint=URL to have a model reword them."
        )
    return Task(
        simulation=partial(Delegation, loaded_sector, bool(specialists)),
        characters={"specialist": specialists} if specialists else None,
        levels=LEVELS,
        identity=lambda seed, level: job_text(loaded_sector, draw_job(loaded_sector, seed, level)),
        instructions=INSTRUCTIONS,
        policies={name: getattr(policies, name) for name in ("idle", "everyone", "novice", "expert")},
        writer=writer,
        bank_size=loaded_sector.options.task_cache_size,
        defaults={
            "dialect": "chat",
            "max_turns": 24,
            "max_new_tokens": 1024,
            "max_tool_response": 8000,
            **loaded_sector.settings,
        },
    )
