"""The `delegation` task: its options, policies and default settings."""

import logging
from functools import partial
from pathlib import Path

from text_env import Endpoint, Task, TextEnvError

from . import policies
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
) -> Task:
    """Get a job done by the right specialists, in the right order, with a curriculum of five levels.

    Args:
        sector: software, events, or a folder with catalog.yaml and config.yaml.
        catalog: In place of the sector's catalog.yaml.
        config: In place of its config.yaml.
        endpoint: The address of a model that is to word the training problems.
        endpoint_model: Its name; by default the config's llm_task_model.
        endpoint_key_variable: The environment variable that holds its key.
    """
    shipped = sorted(path.name for path in SHIPPED.iterdir())
    folder = SHIPPED / sector if sector in shipped else Path(sector)
    if not folder.is_dir():
        raise TextEnvError(f"sector must be {', '.join(shipped)} or a folder, and {sector} is no folder.")
    own = load_sector(catalog or folder / "catalog.yaml", config or folder / "config.yaml")
    writer = None
    if endpoint is not None:
        if not (model := endpoint_model or own.options.llm_task_model):
            raise TextEnvError(
                "An endpoint needs a model: endpoint_model=NAME, or llm_task_model in the config."
            )
        writer = partial(write, own, Endpoint(endpoint, model, key_variable=endpoint_key_variable))
    elif own.options.use_llm_task_generation:
        logging.getLogger(__name__).warning(
            "Problems are worded from the catalog, as no endpoint= was given."
        )
    return Task(
        simulation=partial(Delegation, own),
        levels=LEVELS,
        instructions=INSTRUCTIONS,
        policies={name: getattr(policies, name) for name in ("idle", "everyone", "novice", "expert")},
        writer=writer,
        bank_size=own.options.task_cache_size,
        defaults={
            "dialect": "chat",
            "max_turns": 24,
            "max_new_tokens": 1024,
            "max_tool_response": 8000,
            **own.settings,
        },
    )
