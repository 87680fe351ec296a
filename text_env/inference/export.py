"""Exports a run's model as a standalone folder with a model card."""

import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..config.layers import is_task_file
from ..config.secrets import without_secrets
from ..errors import TextEnvError
from ..models.loading.parts import is_multimodal
from ..models.loading.precision import round_to_bfloat16
from ..models.loading.source import BASE_TEMPLATE_FILE, ModelSource, without_progress_bars
from ..runs import atomic
from ..runs.base_model import base_of
from ..runs.entries import step_of
from ..runs.folder import Run, run_around, saved_model
from ..runs.readers import holding_checkpoints
from ..runs.stored_settings import portable
from ..runs.trained import SETTINGS_FILE, SPLITS_FILE, file_of
from ..runs.writer import check_free
from .chat_template import REFUSING_TEMPLATE, training_template
from .model_card import model_card

_PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


@holding_checkpoints()
def export(
    run: Run | str | Path,
    out: str | Path,
    dtype: str = "float32",
    *,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a standalone model folder, as `text-env export` does, and return its path.

    Args:
        run: A `Run`, or the folder of a run or a checkpoint.
        out: The new folder. It is written atomically.
        dtype: `float32` or `bfloat16`. An adapter is merged in float32, before any rounding.
        base_model: The new place of an adapter's base model, if that has moved.
        trust_remote_code: Whether the model may run the Python code that comes with it.
    """
    if dtype not in ("float32", "bfloat16"):
        raise TextEnvError(f"dtype must be 'float32' or 'bfloat16', but is {dtype!r}.")
    folder, config = saved_model(Path(run.path if isinstance(run, Run) else run))
    check_free(str(out := Path(out).expanduser()), "folder")
    if (out := out.resolve()) == Path.cwd():
        raise TextEnvError(
            "An export replaces its folder, so it cannot be the working directory. Choose another."
        )
    source = ModelSource.open(
        str(folder), trust_remote_code, base_of(str(folder), base_model and str(base_model))
    )
    # If the run stored `auto`, the type that it chose is unknown, and float32 loses nothing.
    trained_in = "bfloat16" if config.get("dtype") == "bfloat16" else "float32"
    model = source.load_merged(trained_in, config["load_in_4bit"])
    if dtype == "bfloat16":
        round_to_bfloat16(model)
    run = Run(folder.parent)
    summary = run.summary if folder == run.final and run.finished else {}
    if folder.parent.name == "checkpoints" and math.isfinite(step := step_of(folder.name)):
        summary = {"steps": int(step)}
    tokenizer, public = source.tokenizer, _public_settings(config) | {"dtype": dtype}
    base_template, template = tokenizer.chat_template, training_template(tokenizer, config)
    tokenizer.chat_template = template or REFUSING_TEMPLATE
    card = model_card(out.name, config, summary, bool(public["task"]), has_template=bool(template))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic.writing(out) as partial, without_progress_bars():
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            (partial / BASE_TEMPLATE_FILE).write_text(json.dumps(base_template), "utf-8")
            if is_multimodal(model):
                first = config["model_name_or_path"], config.get("base_revision")
                _copy_processor([(source.base, source.revision), first], partial)
            (partial / SETTINGS_FILE).write_text(yaml.safe_dump(public, sort_keys=False), "utf-8")
            if (splits := run_around(folder) / SPLITS_FILE).is_file():
                shutil.copyfile(splits, partial / SPLITS_FILE)
            (partial / "README.md").write_text(card, encoding="utf-8")
            check_free(str(out), "folder")  # Something may have been put there since the export began.
    except OSError as error:
        raise TextEnvError(f"Cannot write {out}: {error.strerror}.") from None
    return out


def _copy_processor(models: list[tuple[str, str | None]], out: Path) -> None:
    """Copy the settings for images and audio, without which other programs refuse a multimodal model."""
    for name in _PROCESSOR_FILES:
        files = (file_of(model, name, revision) for model, revision in models)
        if file := next(filter(None, files), None):
            shutil.copyfile(file, out / name)


def _public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without the paths and addresses of the machine that trained the model."""
    settings: dict[str, Any] = without_secrets(portable(config)) | {
        "warm_start": None,
        "judge_model": None,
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
