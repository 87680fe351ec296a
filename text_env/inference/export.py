"""Exports a run's model as its base model's folder with new weights, and a model card."""

import json
import math
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..config.layers import is_task_file
from ..config.secrets import without_secrets
from ..errors import TextEnvError
from ..models.loading.source import ModelSource, eos_ids, without_progress_bars
from ..models.policy import window_of
from ..runs import atomic
from ..runs.base_model import base_of
from ..runs.entries import step_of
from ..runs.folder import Run, run_around, saved_model
from ..runs.readers import holding_checkpoints
from ..runs.stored_settings import portable
from ..runs.trained import BASE_TEMPLATE_FILE, SETTINGS_FILE, SPLITS_FILE
from ..runs.writer import check_free
from .exporting import hub
from .exporting.chat_template import TrainedFormat
from .exporting.generation_config import write_generation_config
from .exporting.model_card import model_card
from .exporting.ollama import modelfile
from .exporting.published import copy_files, editing, published_folder, write_picture_options
from .exporting.weights import write_weights


@holding_checkpoints()
def export(
    run: Run | str | Path,
    out: str | Path,
    dtype: str = "auto",
    *,
    base_model: str | None = None,
    trust_remote_code: bool = False,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool = True,
) -> Path:
    """Write a standalone model folder, as `text-env export` does, and return its path.

    Args:
        run: A `Run`, or the folder of a run or a checkpoint.
        out: The new folder. It is written atomically.
        dtype: `float32`, `bfloat16`, or `auto` for the base model's type. An adapter is merged first.
        base_model: The new place of an adapter's base model, if that has moved.
        trust_remote_code: Whether the model may run the Python code that comes with it.
        push_to_hub: Whether to upload the folder to the Hugging Face hub.
        hub_model_id: The repository's name. By default, it is the folder's.
        hub_private_repo: Whether the repository must be private.
    """
    if dtype not in ("auto", "float32", "bfloat16"):
        raise TextEnvError(f"dtype must be 'auto', 'float32' or 'bfloat16', but is {dtype!r}.")
    if hub_model_id and not push_to_hub:
        raise TextEnvError("hub_model_id has no effect without push_to_hub. Pass both, or neither.")
    folder, config = saved_model(Path(run.path if isinstance(run, Run) else run))
    check_free(str(out := Path(out).expanduser()), "folder")
    if (out := out.resolve()) == Path.cwd():
        raise TextEnvError(
            "An export replaces its folder, so it cannot be the working directory. Choose another."
        )
    source = ModelSource.open(
        str(folder), trust_remote_code, base_of(str(folder), base_model and str(base_model))
    )
    repository = push_to_hub and hub.create_repository(hub_model_id or out.name, hub_private_repo)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic.writing(out) as partial, without_progress_bars():
            partial.mkdir()
            _write(partial, out.name, source, folder, config, dtype)
            check_free(str(out), "folder")  # Something may have been put there since the export began.
    except OSError as error:
        raise TextEnvError(f"Cannot write {out}: {error.strerror}.") from None
    if repository:
        hub.upload(out, repository)
    return out


def _write(
    out: Path, name: str, source: ModelSource, folder: Path, config: Mapping[str, Any], dtype: str
) -> None:
    # If the run stored `auto`, the type that it chose is unknown, and float32 loses nothing.
    trained_in = "bfloat16" if config.get("dtype") == "bfloat16" else "float32"
    model, published = source.load_merged(trained_in, config["load_in_4bit"]), published_folder(source)
    ends = eos_ids(model, source.tokenizer)
    trained, processor = TrainedFormat.of(config, source.tokenizer, ends), source.tower.processor
    processor.size, picture_text, picture_options = config.get("picture_size"), "", {}
    with suppress(TextEnvError):  # A model that cannot be shown pictures needs neither.
        picture_text, picture_options = processor.form, processor.options
    template, ends = trained.template(picture_text), ends | trained.dialect.end_ids
    copy_files(published, source, out)
    write_picture_options(out, picture_options)
    weights_dtype = write_weights(model, published, out, dtype)
    (out / BASE_TEMPLATE_FILE).write_text(json.dumps(source.tokenizer.chat_template), "utf-8")
    shutil.rmtree(out / "additional_chat_templates", ignore_errors=True)
    (out / "chat_template.jinja").write_text(template, "utf-8")
    with editing(out / "tokenizer_config.json") as fields:
        fields["chat_template"] = template
    write_generation_config(out, config, ends)
    (out / "Modelfile").write_text(modelfile(config, trained, ends, window_of(source.config)), "utf-8")
    public = _public_settings(config) | {"dtype": trained_in if dtype == "auto" else dtype}
    (out / SETTINGS_FILE).write_text(yaml.safe_dump(public, sort_keys=False), "utf-8")
    if (splits := run_around(folder) / SPLITS_FILE).is_file():
        shutil.copyfile(splits, out / SPLITS_FILE)
    facts = (
        bool(public["task"]),
        trained.is_reproduced_by(template),
        weights_dtype,
        trained.dialect.stop_strings,
    )
    (out / "README.md").write_text(model_card(name, config, _summary(folder), *facts), "utf-8")


def _summary(folder: Path) -> Mapping[str, Any]:
    if folder.parent.name == "checkpoints" and math.isfinite(step := step_of(folder.name)):
        return {"steps": int(step)}
    run = Run(folder.parent)
    return run.summary if folder == run.final and run.finished else {}


def _public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without the paths and addresses of the machine that trained the model."""
    settings: dict[str, Any] = without_secrets(portable(config)) | {
        "warm_start": None,
        "judge_model": None,
        "teacher_model": config.get("teacher_model") and Path(config["teacher_model"]).name,
        **{
            key: {
                name: player for name, player in config.get(key, {}).items() if not Path(player).is_absolute()
            }
            for key in ("characters", "eval_characters")
        },
        "load_in_4bit": False,
        "base_fingerprint": None,
        "base_revision": None,
    }
    settings["model_name_or_path"] = Path(settings["model_name_or_path"]).name
    # An option that names a file has a separator or a suffix.
    has_path = any(re.search(r"[/\\]|\.[A-Za-z]\w*$", str(value)) for value in settings["task_args"].values())
    if settings["task"] is None or is_task_file(settings["task"]) or has_path:
        settings |= {"task": None, "task_args": {}}
    return settings
